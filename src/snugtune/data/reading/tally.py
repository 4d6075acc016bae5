"""One pass over the rows: check each text, and count what is skipped or worth telling."""

import math
import re
import unicodedata
from collections import Counter
from typing import Any

from snugtune.data.reading.container import Container
from snugtune.data.reading.json_values import Written, as_json
from snugtune.data.reading.limits import MAX_RECORD_CHARACTERS, TOO_LONG, BadRow
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding, Severity

_NOTES: dict[str, tuple[Severity, str, str]] = {
    "skipped-rows": ("warning", "Broken rows that were skipped", "Fix them if you want to train on them."),
    "null-rows": ("note", "Rows that hold only nulls, which were skipped", ""),
    "outer-spaces": ("note", "Texts that begin or end with a space, which is kept", ""),
    "no-break-spaces": ("note", "Texts with no-break spaces, which are kept", ""),
    "split-accents": ("note", "Texts whose separate accents were joined to their letters (NFC)", ""),
    "value-as-json": (
        "note",
        "Lists or objects that are used as text, which were written as JSON",
        "To use one item, index it in --prompt or --response, as in {answers[0]}.",
    ),
    "unanswered-turns": (
        "note",
        "Conversations that end in turns with no answer to train on, which were left off",
        "",
    ),
    "untrained-turns": (
        "note",
        "Assistant turns that are marked not to be trained, which serve only as context",
        "",
    ),
    "turn-weights": (
        "warning",
        "Turns with a weight other than 0 or 1 (which counts as 1) or with a mark on only a part (not trained)",
        "Mark whole turns, with 0 or 1.",
    ),
    "unused-fields": (
        "note",
        "Turns with fields that are not trained on",
        "Move what matters into the content.",
    ),
    "tree-deleted": (
        "note",
        "Messages that were deleted or failed review, which were left out with their replies",
        "",
    ),
    "tree-orphans": (
        "warning",
        "Messages that were left out because an earlier message in their tree is missing",
        "",
    ),
    "tree-unanswered": ("note", "Messages that were left out because no assistant answers them", ""),
}
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# Only what macOS takes apart. Full NFC would also swap look-alike symbols and ideographs.
_SPLIT_LETTER = re.compile(r"[\u1100-\u11ff]+|.[\u0300-\u036f\u3099\u309a]+")


class Tally:
    def __init__(self, container: Container, skip_bad_rows: bool) -> None:
        # The row that is being read.
        self.container, self.line = container, 0
        self.counts: Counter[str] = Counter()
        self._skip_bad_rows = skip_bad_rows
        self._may_be_split = True
        self._first: dict[str, tuple[str, int]] = {}

    @property
    def place(self) -> str:
        return f"{self.container.name}, {self.container.unit} {self.line}"

    def broken(self, reason: BadRow) -> None:
        if not self._skip_bad_rows:
            fix = "Mend that row, or pass --skip-bad-rows to leave out and count such rows."
            raise InputError(f"{self.place}: {reason}.", fix) from None
        self.count("skipped-rows", f": {reason}")

    def count(self, code: str, detail: str = "") -> None:
        self.counts[code] += 1
        if code not in self._first:
            self._first[code] = self.place + detail, self.line

    def findings(self) -> list[Finding]:
        found = []
        for code, (place, line) in self._first.items():
            severity, what, fix = _NOTES[code]
            message = f"{what}: {self.counts[code]:,}. The first is at {place}."
            found.append(Finding(code=code, severity=severity, message=message, fix=fix, line=line))
        return found

    def text(self, value: Any) -> str:
        """Any value as text that a tokenizer can take. A null is empty."""
        if not isinstance(value, str):
            value = self._as_text(value)
        check_text(value)
        if not value.isascii():
            # One whole accented letter shows that the file was not saved with its accents taken apart.
            self._may_be_split = self._may_be_split and unicodedata.is_normalized("NFD", value)
            if self._may_be_split:
                joined = _SPLIT_LETTER.sub(lambda match: unicodedata.normalize("NFC", match[0]), value)
                if joined != value:
                    self.count("split-accents")
                value = joined
            if "\xa0" in value:
                self.count("no-break-spaces")
        if value and (value[0] == " " or value[-1] == " "):
            self.count("outer-spaces")
        return value

    def _as_text(self, value: Any) -> str:
        if isinstance(value, BadRow):
            raise value
        if isinstance(value, Written):
            return value.text
        if value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value)):
            return ""
        if isinstance(value, dict | list):
            self.count("value-as-json")
        if isinstance(value, dict | list | bool):
            return as_json(value)
        if isinstance(value, bytes):
            return value.decode("utf-8", "surrogateescape")
        return str(value)


def check_text(text: str) -> None:
    if len(text) > MAX_RECORD_CHARACTERS:
        raise BadRow(TOO_LONG)
    if "\0" in text:
        raise BadRow("it holds a NUL character, which is not text")
    if not text.isascii() and (found := _SURROGATE.search(text)):
        near = text[max(0, found.start() - 20) : found.end()]
        raise BadRow(
            f"it holds a lone surrogate, or a byte that is not valid in the file's encoding: {near!a}"
        )
