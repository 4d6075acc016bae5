"""Walk a JSON document one value at a time, in bounded memory, knowing the line."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any, NoReturn

from snugtune.data.reading.json_values import decode, explain
from snugtune.data.reading.limits import MAX_RECORD_CHARACTERS, TOO_LONG, BadRow
from snugtune.spec.errors import InputError

# Spaces, comments and the code fences of a file that was pasted from a page.
FILLER = re.compile(r"(?:[\s\ufeff]+|(?://|#|```)[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_SPACES = re.compile(r"\s*")
_MARGIN = 4096


class Cursor:
    def __init__(self, stream: IO[str], name: str, chunk_size: int = 2**18) -> None:
        self.line = 1
        self._stream, self._name, self._chunk_size = stream, name, chunk_size
        self._text, self._at = "", 0

    def peek(self) -> str:
        """The next character that matters, or "" at the end."""
        while True:
            # Spaces are let go at once. A comment is held until its end has been read.
            self._advance(_SPACES.match(self._text, self._at).end())  # type: ignore[union-attr]
            end = FILLER.match(self._text, self._at).end()  # type: ignore[union-attr]
            if len(self._text) - end > _MARGIN or not self._read_more():
                self._advance(end)
                return self._text[end : end + 1]

    def take(self, characters: str) -> bool:
        found = self.peek()
        if found and found in characters:
            self._at += 1
            return True
        return False

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if not (may_be_cut and self._read_more()):
                    self._advance(error.pos)
                    self.fail(explain(error))
            except BadRow as error:
                self.fail(str(error))
            else:
                if end - self._at > MAX_RECORD_CHARACTERS:
                    self.fail(TOO_LONG)
                self._advance(end)
                return value

    def items(self) -> Iterator[int]:
        """Stop at each item of the array here and give its line. The caller reads the item."""
        yield from self._members("[", "]")

    def entries(self) -> Iterator[str]:
        """Stop at each value of the object here and give its key. The caller reads the value."""
        for _ in self._members("{", "}"):
            key = self.value()
            if not isinstance(key, str) or not self.take(":"):
                self.fail("it is not valid JSON: a quoted key and a colon should come here")
            yield key

    def fail(self, reason: str) -> NoReturn:
        raise InputError(
            f"{self._name}, line {self.line}: {reason}.",
            "Mend the file there. A fault inside one JSON document hides where the next row starts, "
            "so --skip-bad-rows cannot pass over it, as it can in JSON Lines.",
        )

    def _members(self, opening: str, closing: str) -> Iterator[int]:
        self.take(opening)
        while not self.take(closing):
            yield self.line
            if not self.take(",") and self.peek() != closing:
                cause = f"a comma or {closing} should come here" if self.peek() else "it ends too soon"
                self.fail(f"it is not valid JSON: {cause}")

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_RECORD_CHARACTERS + _MARGIN:
            self.fail(TOO_LONG)
        # Doubling keeps the retries on a long record linear.
        more = self._stream.read(max(self._chunk_size, held))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
