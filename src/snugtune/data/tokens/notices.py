"""Counting the rows that something happened to, and saying so once."""

from snugtune.data.records import Record
from snugtune.spec.findings import Finding, Severity

# For each code: its severity, what happened to the rows, and the fix.
_NOTICES: dict[str, tuple[Severity, str, str]] = {
    "end-marker-removed": (
        "note",
        "An end marker written at the end of an answer was removed, so that one real end token follows it",
        "",
    ),
    "end-token-in-answer": (
        "note",
        "The end token's text inside an answer is trained as ordinary characters, not as a place to stop",
        "",
    ),
    "special-token-text": (
        "note",
        "Text that spells a special token is read as that token, as it is at generation",
        "If the data is already formatted with a chat template, give the bare turns instead.",
    ),
    "system-as-user": (
        "note",
        "The chat template has no system role, so the system prompt opens the user's turn",
        "",
    ),
    "tools-as-text": (
        "warning",
        "The chat template has no place for tools, calls or results, so they go into the turns as JSON",
        "Give the tuned model its tools in the same form, or tune a model whose template has tools.",
    ),
    "turns-merged": (
        "warning",
        "The chat template refused the conversation, so it was merged into user and assistant turns",
        "",
    ),
    "one-example-per-turn": (
        "note",
        "The chat template writes earlier answers differently from the last, so each is its own example",
        "",
    ),
    "template-drops-text": (
        "warning",
        "The chat template leaves out part of a turn, such as its reasoning or the text beside a tool call",
        "See what remains with `snugtune data --show`, and move what matters into the turn's content.",
    ),
    "no-prompt": ("note", "An assistant turn with nothing before it is not trained", ""),
    "nothing-to-train": ("warning", "Rows with no token to train on were dropped", ""),
    "untokenizable-rows": (
        "warning",
        "Rows that the chat template or the tokenizer refused were skipped",
        "",
    ),
    "unknown-tokens": (
        "warning",
        "The tokenizer turns part of the text into its unknown token, which the model cannot read or write",
        "Use a model whose tokenizer covers this text.",
    ),
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def in_rows(count: int, first: Record) -> str:
    return f"{counted(count, 'row')}, {'' if count == 1 else 'first '}at {first.file} line {first.line}"


class Notices:
    def __init__(self) -> None:
        self._first: dict[str, Record] = {}
        self._latest: dict[str, Record] = {}
        self._counts: dict[str, int] = {}

    def add(self, code: str, record: Record) -> None:
        """Count the record, once however many of its turns are affected."""
        if self._latest.get(code) is not record:
            self._first.setdefault(code, record)
            self._latest[code] = record
            self._counts[code] = self._counts.get(code, 0) + 1

    def count(self, code: str) -> int:
        return self._counts.get(code, 0)

    def findings(self) -> list[Finding]:
        return [
            Finding(
                code=code,
                severity=severity,
                message=f"{message} ({in_rows(self._counts[code], self._first[code])}).",
                fix=fix,
                line=self._first[code].line,
            )
            for code, (severity, message, fix) in _NOTICES.items()
            if code in self._counts
        ]
