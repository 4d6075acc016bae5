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
    "special-token-text": (
        "note",
        "The text of a special token inside a turn is read as ordinary characters, as it is when generating",
        "If the data is already formatted with a chat template, give the bare turns or one `text` column.",
    ),
    "prompt-differs": (
        "note",
        "The chat template begins these answers differently from its generation prompt, and they are trained that way",
        "If it has a switch for reasoning, set that to suit the data, as in --template-arg enable_thinking=false.",
    ),
    "system-as-user": (
        "note",
        "The chat template has no system role, so the system prompt is put at the start of the user's turn",
        "",
    ),
    "tools-as-text": (
        "warning",
        "The chat template has no place for tools, calls or results, so they go into the turns as JSON",
        "Give the tuned model its tools in the same form, or tune a model whose template has tools.",
    ),
    "turns-merged": (
        "warning",
        "The chat template refused the conversation, so its turns or their parts were merged",
        "",
    ),
    "one-example-per-turn": (
        "note",
        "The chat template writes earlier answers differently from the last, so each is its own example",
        "",
    ),
    "template-drops-text": (
        "warning",
        "The chat template leaves out {}",
        "See what remains with `snugtune data --show`, and move what matters into the turn's content.",
    ),
    "no-prompt": ("note", "An assistant turn with nothing before it is not trained", ""),
    "nothing-to-train": ("warning", "Rows with no token to train on were dropped", ""),
    "rejected-rows": (
        "warning",
        "Rows labelled false are bad answers, and were left out",
        "--objective kto learns from them.",
    ),
    "same-answers": ("warning", "Pairs whose two answers are the same teach nothing, and were left out", ""),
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
        # By code and subject: the count of rows, and the first and the latest of them.
        self._seen: dict[tuple[str, str], tuple[int, Record, Record | None]] = {}

    def add(self, record: Record, code: str, subject: str = "") -> None:
        """Count the record, once however many of its turns are affected."""
        count, first, latest = self._seen.get((code, subject), (0, record, None))
        self._seen[code, subject] = count + (latest is not record), first, record

    def count(self, code: str) -> int:
        return self._seen.get((code, ""), (0,))[0]

    def findings(self) -> list[Finding]:
        found = []
        for (code, subject), (count, first, _) in self._seen.items():
            severity, what, fix = _NOTICES[code]
            message = f"{what.format(subject)} ({in_rows(count, first)})."
            found.append(Finding(code=code, severity=severity, message=message, fix=fix, line=first.line))
        return found
