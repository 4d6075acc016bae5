"""YAML, read one top-level key at a time, since it also comes among prose and as `accelerate env` prints it."""

import re
from contextlib import suppress
from itertools import accumulate
from typing import Any

import yaml

from snugtune.doctor.values import Options, Passage, Place, Thing, scalar_of

_KEY = re.compile(r"""(\s{0,40}(?:- )?)["']?([A-Za-z_][\w-]{0,80})["']?:(?=\s|$)""")
_MOST_DEPTH, _MOST_KEYS = 12, 2000


def read_entries(passage: Passage) -> Options:
    blocks: list[tuple[str, Place, list[str]]] = []
    margin = None
    for number, line in enumerate(passage.text.expandtabs(2).split("\n"), 1):
        key, text = _KEY.match(line), line.lstrip()
        indent = len(line) - len(text)
        is_inside = margin is not None and (indent > margin or (indent == margin and text.startswith("- ")))
        if is_inside or text[:1] in ("", "#", "]", "}"):
            if margin is not None:
                blocks[-1][2].append(line[min(margin, indent) :])
        elif key:
            blocks.append((key[2].replace("-", "_"), passage.at(number), [line[len(key[1]) :]]))
            margin = len(key[1])
        else:
            margin = None
    entries = Options()
    for name, place, lines in blocks[:_MOST_KEYS]:
        entries.put(name, Thing(), place)
        # Deep brackets take the parser very long. Composing makes no objects and expands no aliases.
        if max(accumulate((each in "[{") - (each in "]}") for each in "".join(lines))) <= _MOST_DEPTH:
            with suppress(yaml.YAMLError, RecursionError):
                block: Any = yaml.compose("\n".join(lines), yaml.BaseLoader)
                entries[name] = _value(block.value[0][1], place, set())
    return entries


def _value(node: yaml.Node, top: Place, seen: set[yaml.Node], depth: int = 0) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.value in ("", "~") else scalar_of(node.value)
    if depth > _MOST_DEPTH or node in seen:
        return Thing()
    seen.add(node)
    if isinstance(node, yaml.SequenceNode):
        return [_value(each, top, seen, depth + 1) for each in node.value]
    entries = Options()
    for key, value in (pair for pair in node.value if isinstance(pair[0], yaml.ScalarNode)):
        place = top._replace(line=top.line + key.start_mark.line)
        entries.put(key.value, _value(value, top, seen, depth + 1), place)
    return entries
