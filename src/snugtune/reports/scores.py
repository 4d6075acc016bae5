"""An evaluation's scores as tables of text, for a terminal, a page or a notebook."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeGuard

from snugtune.reports.record import Comparison

# A score's name, and how it is written. One that is not here is shown under its key.
SCORES = {
    "loss": ("Loss", "{:.4f}"),
    "perplexity": ("Perplexity", "{:,.2f}"),
    "preference_accuracy": ("Preference accuracy", "{:.1%}"),
    "margin": ("Reward margin", "{:.3f}"),
    "chosen_likelier": ("Chosen answer likelier", "{:.1%}"),
    "reward": ("Mean reward", "{:.3f}"),
    "accuracy": ("Accuracy", "{:.1%}"),
    "macro_f1": ("Macro F1", "{:.3f}"),
    "exact_match": ("Exact match", "{:.1%}"),
    "rouge_l": ("ROUGE-L", "{:.3f}"),
    "bleu": ("Corpus BLEU", "{:.1f}"),
    "chrf": ("Corpus chrF", "{:.1f}"),
    "sql_parses": ("SQL that parses", "{:.1%}"),
    "sql_match": ("SQL that matches", "{:.1%}"),
    "json_valid": ("Valid JSON", "{:.1%}"),
    "json_match": ("JSON that matches", "{:.1%}"),
    "field_match": ("Fields that match", "{:.1%}"),
    "hit_limit": ("Answers cut off", "{:,}"),
    "answer_tokens": ("Tokens in an answer", "{:,.1f}"),
}
# Where the first score is present, the others say little, and are only in the JSON.
_OUTDONE = {
    "accuracy": ("exact_match", "rouge_l", "bleu", "chrf"),
    "field_match": ("rouge_l", "bleu", "chrf"),
}
_MOST_IN_A_GRID, _COMMONEST_MISTAKES = 12, 10
Row = tuple[str, ...]


class Table(NamedTuple):
    heads: Row
    rows: list[Row]


def score_rows(found: Comparison) -> Iterator[Row]:
    """Each score's name, with the base model's value and the tuned model's."""
    hidden = {key for better, keys in _OUTDONE.items() if better in found.tuned for key in keys}
    for key, tuned in found.tuned.items():
        name, style = SCORES.get(key, (key.replace("_", " ").capitalize(), "{:.4g}"))
        if is_number(tuned) and key not in hidden:
            yield _row(name, style, found.base.get(key), tuned)
    for name, tuned in _named(found.tuned, "metrics").items():
        yield _row(name, "{:.4g}", _named(found.base, "metrics").get(name), tuned)


def all_score_rows(found: Comparison) -> list[Row]:
    """Those of all the rows, and then each source's."""
    return [
        (f"{name}, {Path(part.name).name}" if part.name else name, *cells)
        for part in (found, *found.sources)
        for name, *cells in score_rows(part)
    ]


def details(found: Comparison) -> list[Table]:
    """Where the tuned model goes wrong: by field, or by label."""
    base, tuned = _named(found.base, "fields"), _named(found.tuned, "fields")
    fields = [_row(name, "{:.1%}", base.get(name), share) for name, share in tuned.items()]
    tables = Table(("Field", "Base", "Tuned"), fields), _confusion(found)
    return [table for table in tables if table.rows]


def by_label(found: Comparison) -> Table:
    """The weakest first."""
    rows: list[Row] = [
        (each.label, f"{each.examples:,}", f"{each.precision:.1%}", f"{each.recall:.1%}", f"{each.f1:.3f}")
        for each in sorted(found.labels, key=lambda each: each.f1)
    ]
    return Table(("Label", "Rows", "Precision", "Recall", "F1"), rows)


def _confusion(found: Comparison) -> Table:
    """A grid of many labels is unreadable, so those get a list of mistakes."""
    table = found.confusion
    labels = list(dict.fromkeys([*table, *(answer for row in table.values() for answer in row)]))
    if len(labels) <= _MOST_IN_A_GRID:
        rows: list[Row] = [
            (f"{number}. {label}", *(f"{table.get(label, {}).get(answer, 0):,}" for answer in labels))
            for number, label in enumerate(labels, 1)
        ]
        heads = (f"as {number}" for number in range(1, len(labels) + 1))
        return Table(("Expected, and how it was answered", *heads), rows)
    mistakes = [(count, right, answer) for right, row in table.items() for answer, count in row.items()]
    rows = [
        (f"{right} as {answer}", f"{count:,} of {sum(table[right].values()):,}")
        for count, right, answer in sorted(mistakes, key=lambda each: -each[0])
        if answer != right
    ]
    return Table(("Commonest mistakes", "Rows"), rows[:_COMMONEST_MISTAKES])


def _named(scores: dict[str, object], key: str) -> dict[str, object]:
    return named if isinstance(named := scores.get(key), dict) else {}


def _row(name: str, style: str, *values: object) -> Row:
    return name, *(style.format(value) if is_number(value) else "" for value in values)


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)
