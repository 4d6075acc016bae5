"""The templates of --prompt and --response: literal text with {fields} that may be nested."""

import re
from dataclasses import dataclass
from typing import Any

from snugtune.data.reading.container import Fields
from snugtune.data.reading.json_values import unpacked
from snugtune.data.reading.limits import BadRow
from snugtune.data.reading.names import MISSING, lookup
from snugtune.data.reading.tally import Tally, check_text
from snugtune.spec.errors import InputError

_PIECE = re.compile(r"\{\{|\}\}|\\[nt\\]|\{[^{}]*\}|[{}]|\\|[^{}\\]+")
_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\t": "\t", "\\\\": "\\"}


@dataclass(frozen=True)
class Field:
    """A column, or a path into one. Steps index lists and objects, and never reach attributes."""

    name: str
    steps: tuple[str, ...]

    @classmethod
    def parse(cls, name: str) -> "Field":
        steps = (step.strip(" \"'") for step in re.findall(r"[^.\[\]]+", name))
        return cls(name, tuple(steps) or (name,))

    @classmethod
    def column(cls, name: str) -> "Field":
        return cls(name, (name,))

    def find(self, row: Fields) -> Any:
        """Its value, or MISSING."""
        if self.name in row:
            return row[self.name]
        if re.fullmatch(r"#[1-9]\d{0,5}", self.name):
            return _step(list(row.values()), str(int(self.name[1:]) - 1))
        value: Any = row
        for step in self.steps:
            value = _step(unpacked(value), step)
        # A column may have dots or brackets in its own name.
        return lookup(row, self.name) if value is MISSING and len(self.steps) > 1 else value

    def get(self, row: Fields) -> Any:
        value = self.find(row)
        if value is MISSING:
            raise BadRow(f"the field {self.name!r} is missing")
        return value


def _step(value: Any, step: str) -> Any:
    if isinstance(value, dict):
        return lookup(value, step)
    if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value):
        return value[int(step)]
    return MISSING


class Template:
    def __init__(self, *pieces: str | Field) -> None:
        self.pieces = pieces
        self.fields = [piece for piece in pieces if isinstance(piece, Field)]
        # Alone, a field may hold messages and not text.
        self.only_field = self.fields[0] if len(pieces) == len(self.fields) == 1 else None

    @classmethod
    def parse(cls, text: str, flag: str) -> "Template":
        try:
            check_text(text)
        except BadRow as error:
            raise InputError(f"{flag} cannot be used: {error}.", "Type it again.") from None
        pieces: list[str | Field] = []
        for piece in _PIECE.findall(text):
            if piece in _ESCAPES:
                pieces.append(_ESCAPES[piece])
            elif piece[0] not in "{}":
                pieces.append(piece)
            elif piece[1:-1].strip():
                pieces.append(Field.parse(piece[1:-1].strip()))
            else:
                raise InputError(
                    f"{flag} {text!r} has a brace that encloses no field.",
                    "Write a field as {name}, and a literal brace twice: {{ or }}.",
                )
        return cls(*pieces)

    def render(self, row: Fields, tally: Tally) -> str:
        """The text, or nothing if every field is empty: literal text alone is no example."""
        texts, is_filled = [], not self.fields
        for piece in self.pieces:
            if isinstance(piece, Field):
                piece = tally.text(piece.get(row))
                is_filled = is_filled or bool(piece.strip())
            texts.append(piece)
        return "".join(texts) if is_filled else ""

    @property
    def text(self) -> str:
        """What `parse` reads back as this template."""
        escapes = str.maketrans({"{": "{{", "}": "}}", "\\": "\\\\"})
        return "".join(
            f"{{{piece.name}}}" if isinstance(piece, Field) else piece.translate(escapes)
            for piece in self.pieces
        )

    def __str__(self) -> str:
        if self.only_field:
            return repr(self.only_field.name)
        return repr(
            "".join(f"{{{piece.name}}}" if isinstance(piece, Field) else piece for piece in self.pieces)
        )
