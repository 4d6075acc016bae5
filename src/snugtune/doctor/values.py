"""What the doctor knows of a script's values, and where each was written."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

SCALARS = (str, int, float, bool, type(None))
_NUMBER = re.compile(r"[-+]?(?:\d[\d_]{0,17}\.?\d{0,17}|\.\d{1,17})(?:[eE][-+]?\d{1,2})?")
_WORDS = {"true": True, "yes": True, "false": False, "none": None, "null": None}
_MOST_ANCESTORS = 60


class Place(NamedTuple):
    file: str
    line: int
    cell: int | None = None


@dataclass(frozen=True)
class Passage:
    """A file's text, or one cell of a notebook."""

    file: str
    text: str
    cell: int | None = None

    def at(self, line: int) -> Place:
        return Place(self.file, line, self.cell)

    def at_offset(self, offset: int) -> Place:
        return self.at(self.text.count("\n", 0, offset) + 1)


class Options(dict[Any, Any]):
    """A dict, or a call's keywords, that remembers where each entry was written."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[Any, Place | None] = {}

    def put(self, key: Any, value: Any, place: Place | None) -> None:
        self[key], self.places[key] = value, place

    def merge(self, other: Mapping[Any, Any], but: Container[Any] = (), prefix: str = "") -> "Options":
        places = getattr(other, "places", {})
        for key in [key for key in other if key not in but]:
            name = f"{prefix}.{key}" if prefix else key
            self.put(name, other[key], places.get(key) or self.places.get(name))
        return self


@dataclass(eq=False, repr=False)
class Thing:
    """A value that only running the script would give: a library's name, an attribute, or a call's result."""

    name: str = ""
    owner: "Thing | None" = None
    # None unless it is the result of calling `name`.
    arguments: list[Any] | None = None
    # The call's keywords, and any attribute that was set later.
    options: Options = field(default_factory=Options)
    place: Place | None = None
    _members: dict[str, "Thing"] = field(default_factory=dict)

    def member(self, name: str) -> Any:
        if name in self.options:
            return self.options[name]
        return self._members.setdefault(name, Thing(name, self))

    def given(self, position: int, *keywords: str) -> Any:
        """An argument of the call, however it was passed."""
        for keyword in keywords:
            if keyword in self.options:
                return self.options[keyword]
        return self.arguments[position] if self.arguments and position < len(self.arguments) else None

    def place_of(self, keyword: str) -> Place | None:
        return self.options.places.get(keyword) or self.place

    @property
    def owner_name(self) -> str:
        return self.owner.name if self.owner else ""

    def lineage(self) -> Iterator["Thing"]:
        """Itself and what it was made from, nearest first, as a wrapped model is made from a loaded one."""
        pending = [self]
        for _ in range(_MOST_ANCESTORS):
            if not pending:
                return
            yield (thing := pending.pop(0))
            sources = thing.given(0, "model"), thing.owner
            pending += [each for each in sources if isinstance(each, Thing)]


class Store(NamedTuple):
    """An assignment to an attribute or an item."""

    owner: Any
    name: Any
    value: Any
    place: Place


def table(name: str) -> Any:
    return yaml.safe_load((Path(__file__).parent / name).read_text(encoding="utf-8"))


def scalar_of(text: str) -> Any:
    """A word of a command line or of YAML."""
    if _NUMBER.fullmatch(text):
        digits = text.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else float(digits)
    return _WORDS.get(text.lower(), text)
