"""The `key: value` lines of accelerate's and TRL's YAML.

They are read line by line, since they also come pasted among prose, and as `accelerate env` prints them.
"""

import re
from typing import Any

from snugtune.doctor.values import Options, Passage, scalar_of

_ENTRY = re.compile(r"""\s{0,40}(?:- )?["']?([A-Za-z_][\w-]{0,80})["']?:(?:\s+(.{0,1000}))?""")
_ITEM = re.compile(r"\s{0,40}- (.{1,200})")


def read_entries(passage: Passage) -> Options:
    """Nested keys are taken by their last part."""
    entries, items = Options(), None
    for number, line in enumerate(passage.text.split("\n"), 1):
        line = line.partition(" #")[0].rstrip()
        if entry := _ENTRY.fullmatch(line):
            items = None if entry[2] else list[Any]()
            value = _value(entry[2]) if entry[2] else items
            entries.put(entry[1].replace("-", "_"), value, passage.at(number))
        elif items is not None and (item := _ITEM.fullmatch(line)):
            items.append(_value(item[1]))
    return entries


def _value(text: str) -> Any:
    if text.startswith("["):
        return [scalar_of(each.strip(" '\"")) for each in text.strip("[]").split(",") if each.strip()]
    return scalar_of(text.strip("'\""))
