"""From what two models made of the same held-out rows to an `Evaluation`."""

import json
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugtune.data.held_out import HeldOut, Question
from snugtune.inference.evaluation.json_scores import are_json, field_match_of_each, json_scores
from snugtune.inference.evaluation.label_scores import confusion, label_scores, scores_by_label
from snugtune.inference.evaluation.metrics import means
from snugtune.inference.evaluation.preference_scores import answer_counts, chosen_likelier, preference
from snugtune.inference.evaluation.scores import answer_scores, chrf_of_each, exact_match_of_each
from snugtune.inference.evaluation.verdict import Comparison, judge
from snugtune.spec.results import Evaluation, Measure, Sample, Scores, SourceScores

SAMPLES = 3
_WINS, _MOST_CHARACTERS = 5, 4000


@dataclass(frozen=True)
class Performance:
    """One model's loss on each answer of each example, and its answer to each question."""

    losses: NDArray[np.float64]
    answers: list[str]
    hit_limit: list[bool]
    # What the user's metrics made of each answer, if there are any.
    metrics: Sequence[dict[str, float]] = ()
    # The tokens of each answer, and what the run's reward made of it, if it has one.
    ids: Sequence[list[int]] = ()
    rewards: Sequence[float] = ()

    def on(self, examples: NDArray[np.bool_], questions: list[int]) -> "Performance":
        of_answers: list[Any] = [self.answers, self.hit_limit, self.metrics, self.ids, self.rewards]
        return Performance(
            self.losses[examples], *([each[n] for n in questions if each] for each in of_answers)
        )


def compare(
    held_out: HeldOut,
    questions: Sequence[Question],
    base: Performance,
    tuned: Performance,
    repaired_ids: Collection[int],
    are_scored: bool,
    labels: Sequence[str] = (),
    beta: float = 0.1,
) -> Evaluation:
    """`questions` are those that were answered. Unless they `are_scored`, their answers are only shown."""
    corpus, counts = held_out.corpus, _imitated_counts(held_out)
    expected = [question.expected for question in questions]

    def samples(numbers: Sequence[int]) -> tuple[Sample, ...]:
        rows = ((questions[n].prompt, expected[n], base.answers[n], tuned.answers[n]) for n in numbers)
        return tuple(
            Sample(**dict(zip(Sample.model_fields, map(_clipped, row), strict=True))) for row in rows
        )

    is_fair = np.ones(len(corpus), bool)
    if repaired_ids:
        new = frozenset(repaired_ids)
        is_fair[:] = [new.isdisjoint(corpus.example(index)[0].tolist()) for index in range(len(corpus))]
    by_loss = by_answers = None
    if (rows := is_fair & (counts > 0)).any():
        by_loss = Comparison.of("loss", base.losses[rows, 0], tuned.losses[rows, 0], counts[rows])
    gains = np.zeros(0)
    if are_scored and tuned.rewards:
        by_answers, gains = (
            Comparison.of("reward", base.rewards, tuned.rewards),
            np.subtract(tuned.rewards, base.rewards),
        )
    elif are_scored and any(expected):
        by_answers, gains = _by_answers(base.answers, tuned.answers, expected, labels)
    ranking = preference(corpus, base.losses, tuned.losses, beta)

    def scores(model: Performance, which: str) -> Scores:
        ranked = {str(each.measure): getattr(each, which) for each in ranking}
        found = _scores(model, counts, expected * are_scored, labels)
        return found.model_copy(update={**ranked, "chosen_likelier": chosen_likelier(corpus, model.losses)})

    table = confusion(tuned.answers, expected, labels) if labels and are_scored else {}
    order = np.argsort(gains, kind="stable").tolist()
    return Evaluation(
        examples=len(corpus),
        answered=len(questions) * are_scored,
        base=scores(base, "base"),
        tuned=scores(tuned, "tuned"),
        confusion=table,
        labels=scores_by_label(table),
        samples=samples(range(len(questions))[:SAMPLES]),
        wins=samples([number for number in order[::-1][:_WINS] if gains[number] > 0]),
        losses=samples([number for number in order[:_WINS] if gains[number] < 0]),
        **judge(by_loss, ranking[0] if ranking else by_answers, is_repaired=not is_fair.all()),
    )


def _imitated_counts(held_out: HeldOut) -> NDArray[np.int64]:
    """The tokens that the loss is taken on. A bad answer has none, and nor has a prompt that came with no answer."""
    bare = [each.content for each in held_out.questions if each.record.row is not None and not each.expected]
    has_answer = ~np.isin(held_out.rows.column("content"), np.array(bare, np.int64))
    return answer_counts(held_out.corpus)[:, 0] * (has_answer & ~held_out.corpus.bad)


def _by_answers(
    base: list[str], tuned: list[str], expected: list[str], labels: Sequence[str]
) -> tuple[Comparison, NDArray[np.float64]]:
    """By the measure that suits this kind of answer, and each row's gain in it."""
    measure: Measure = "accuracy" if labels else "field_match" if are_json(expected) else "chrf"
    of_each: Any = {"accuracy": exact_match_of_each, "field_match": field_match_of_each, "chrf": chrf_of_each}
    # A row with no score becomes NaN.
    before, after = (np.array(of_each[measure](answers, expected), np.float64) for answers in (base, tuned))
    has_score = ~np.isnan(before)
    return Comparison.of(measure, before[has_score], after[has_score]), np.nan_to_num(after - before)


def by_source(
    held_out: HeldOut, questions: Sequence[Question], labels: Sequence[str], *models: Performance
) -> Iterator[SourceScores]:
    """`questions` are those whose answers are scored, and `models` the base and the tuned one."""
    for name, hashes in held_out.by_source.items():
        is_its = np.isin(held_out.rows.column("content"), hashes)
        asked = np.flatnonzero(np.isin([question.content for question in questions], hashes)).tolist()
        if is_its.any():
            counts, expected = _imitated_counts(held_out)[is_its], [questions[n].expected for n in asked]
            base, tuned = (_scores(each.on(is_its, asked), counts, expected, labels) for each in models)
            yield SourceScores(
                name=name, examples=int(is_its.sum()), answered=len(asked), base=base, tuned=tuned
            )


def _scores(
    model: Performance, counts: NDArray[np.int64], expected: list[str], labels: Sequence[str]
) -> Scores:
    answered: dict[str, Any] = {}
    if counts.any():
        loss = float(model.losses[counts > 0, 0].sum() / counts.sum())
        answered |= {"loss": loss, "perplexity": math.exp(min(loss, 700))}
    if expected:
        answered |= {"hit_limit": sum(model.hit_limit), "metrics": means(model.metrics) or None}
        answered |= {"answer_tokens": fmean(map(len, model.ids)) if model.ids else None}
        answered |= {"reward": fmean(model.rewards) if model.rewards else None}
    if any(expected):
        answered |= answer_scores(model.answers, expected)
        if labels:
            answered |= label_scores(model.answers, expected, labels)
        elif are_json(expected):
            answered |= json_scores(model.answers, expected)
    return Scores.model_validate(answered)


def prediction_lines(questions: Sequence[Question], base: Performance, tuned: Performance) -> Iterator[str]:
    for number, question in enumerate(questions):
        row = {
            "format_version": 1,
            "line": question.line,
            "prompt": question.prompt,
            "expected": question.expected,
            "base": base.answers[number],
            "tuned": tuned.answers[number],
            "hit_limit": [
                name for name, model in (("base", base), ("tuned", tuned)) if model.hit_limit[number]
            ],
        }
        if tuned.metrics:
            row["metrics"] = {"base": base.metrics[number], "tuned": tuned.metrics[number]}
        if tuned.rewards:
            row["reward"] = {"base": base.rewards[number], "tuned": tuned.rewards[number]}
        yield json.dumps(row) + "\n"


def _clipped(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
