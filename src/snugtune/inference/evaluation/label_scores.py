"""Scores of answers that are labels."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from snugtune.data.held_out import HeldOut, Question
from snugtune.data.labels import labels_among, trained_answers
from snugtune.data.tokens.notices import counted
from snugtune.inference.saved import Saved
from snugtune.spec.findings import Finding
from snugtune.spec.results import LabelScores

# Stands in the confusion table for every answer that is no label.
NO_LABEL = "(no label)"
# With fewer of the expected answers among a run's labels, the data is of another task.
_LEAST_KNOWN = 0.8


def labels_for(questions: Sequence[Question], of_run: tuple[str, ...]) -> tuple[str, ...]:
    """The run's labels if these rows have them, and else the rows' own, if they have any."""
    if questions and fmean(each.expected.strip() in of_run for each in questions) >= _LEAST_KNOWN:
        return of_run
    return labels_among((each.prompt, each.expected) for each in questions)


def can_be_held(labels: tuple[str, ...], saved: Saved, held_out: HeldOut) -> bool:
    """Whether decoding may be restricted to the labels. Not if the data has reasoning before each label."""
    return bool(labels) and (
        labels == saved.usage.labels or bool(labels_among(trained_answers(held_out.corpus, saved.prompter)))
    )


def label_findings(questions: Sequence[Question], labels: Sequence[str], are_held: bool) -> list[Finding]:
    findings = []
    if are_held:
        message = f"The answers are {len(labels):,} labels, so both models must answer with one of them."
        fix = "To see what they write freely, run `snugtune eval` with --no-hold-to-labels."
        findings.append(Finding(code="held-to-labels", severity="note", message=message, fix=fix))
    if unknown := [each for each in questions if each.expected.strip() not in labels]:
        message = (
            f"The run never saw the label of {counted(len(unknown), 'row')}, "
            f"such as {unknown[0].expected.strip()[:80]!r} on line {unknown[0].line}."
        )
        fix = "Check its spelling, or train on rows that have it."
        findings.append(Finding(code="label-unknown", severity="warning", message=message, fix=fix))
    return findings


def confusion(
    answers: Sequence[str], expected: Sequence[str], labels: Sequence[str]
) -> dict[str, dict[str, int]]:
    """For each expected label, how often each label was answered, the most frequent first."""
    rights = [each.strip() for each in expected]
    table: dict[str, Counter[str]] = {right: Counter() for right in sorted(set(rights))}
    known = {*labels, *table}
    for answer, right in zip(map(str.strip, answers), rights, strict=True):
        table[right][answer if answer in known else NO_LABEL] += 1
    return {right: dict(counts.most_common()) for right, counts in table.items()}


def scores_by_label(table: dict[str, dict[str, int]]) -> tuple[LabelScores, ...]:
    """Of each label that was expected or answered. As in scikit-learn, a share of nothing is 0."""
    answered = sum(map(Counter[str], table.values()), Counter[str]())

    def scores(label: str) -> LabelScores:
        row = table.get(label, {})
        right, expected = row.get(label, 0), sum(row.values())
        return LabelScores(
            label=label,
            examples=expected,
            precision=right / max(1, answered[label]),
            recall=right / max(1, expected),
            f1=2 * right / (expected + answered[label]),
        )

    return tuple(map(scores, sorted({*table, *answered.keys() - {NO_LABEL}})))


def label_scores(answers: Sequence[str], expected: Sequence[str], labels: Sequence[str]) -> dict[str, float]:
    """By the names of `Scores`."""
    table = confusion(answers, expected, labels)
    return {
        "accuracy": sum(row.get(label, 0) for label, row in table.items()) / len(expected),
        "macro_f1": fmean(each.f1 for each in scores_by_label(table)),
    }
