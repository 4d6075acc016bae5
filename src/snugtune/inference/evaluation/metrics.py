"""The user's own scores: functions of an answer and the expected answer."""

import inspect
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from snugtune.data.held_out import Question
from snugtune.spec.errors import InputError
from snugtune.spec.user_code import Function, failure_in, file_of, load_function, name_of

# A first parameter of such a name shows the order that scikit-learn's metrics have.
_EXPECTED_NAMES = ("expected", "reference", "ref", "target", "gold", "truth", "label", "y_true")
_FORM = "Write it as `def score(answer, expected)`, which gets two texts and returns a number or a dict of numbers."


@dataclass(frozen=True)
class Metric:
    name: str
    function: Function
    # For each positional argument: "answer", "expected" or "prompt".
    order: tuple[str, ...]
    takes_prompt_by_name: bool = False

    @classmethod
    def of(cls, given: str | Function) -> "Metric":
        """Checks now what can be checked, since the first call may come after hours of training."""
        if isinstance(given, Metric):
            return given
        function = load_function(given)
        name = name_of(function)
        try:
            signature = inspect.signature(function)
        except ValueError:  # Some functions that are written in C have none.
            return cls(name, function, ("answer", "expected"))
        kinds = {key: each.kind for key, each in signature.parameters.items()}
        others = [key for key in kinds if key != "prompt"]
        order = ["expected", "answer"] if others and others[0] in _EXPECTED_NAMES else ["answer", "expected"]
        is_early = "prompt" in list(kinds)[:2] and kinds["prompt"] != inspect.Parameter.KEYWORD_ONLY
        if is_early:
            order.insert(list(kinds).index("prompt"), "prompt")
        by_name = {"prompt": ""} if "prompt" in kinds and not is_early else {}
        try:
            signature.bind(*order, **by_name)
        except TypeError as error:
            raise InputError(f"--metric: {name}{signature} cannot be called: {error}.", _FORM) from None
        return cls(name, function, tuple(order), bool(by_name))

    def __call__(self, question: Question, answer: str) -> dict[str, float]:
        """A score of None is left out."""
        texts = {"answer": answer.strip(), "expected": question.expected.strip(), "prompt": question.prompt}
        by_name = {"prompt": question.prompt} if self.takes_prompt_by_name else {}
        where = f"on the answer {answer[:60]!r} to the row on line {question.line}"
        try:
            result = self.function(*(texts[each] for each in self.order), **by_name)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The metric {self.name} failed {where}: {failure_in(error, file_of(self.function))}.",
                "A model may write anything, so have it return 0 for an answer that it cannot read.",
            ) from error
        scores = result if isinstance(result, Mapping) else {self.name: result}
        if not all(map(_is_score, scores.values())):
            raise InputError(f"The metric {self.name} returned {repr(result)[:60]} {where}.", _FORM)
        return {str(name): float(score) for name, score in scores.items() if score is not None}


def load_metrics(given: Any) -> tuple[Metric, ...]:
    """From what `--metric` was given: nothing, one function or its name, or a list of those."""
    return tuple(map(Metric.of, given if isinstance(given, list | tuple) else [given] * (given is not None)))


def measure(
    metrics: Sequence[Metric], questions: Sequence[Question], answers: Sequence[str]
) -> list[dict[str, float]]:
    """Each answer's scores. Where two metrics use one name, the later gets its number added."""
    owners: dict[str, int] = {}
    return [
        {
            name if owners.setdefault(name, number) == number else f"{name}_{number}": score
            for number, metric in enumerate(metrics, 1)
            for name, score in metric(question, answer).items()
        }
        for question, answer in zip(questions, answers, strict=True)
    ]


def means(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    by_name = defaultdict(list)
    for row in rows:
        for name, score in row.items():
            by_name[name].append(score)
    return {name: fmean(scores) for name, scores in by_name.items()}


def _is_score(value: Any) -> bool:
    try:
        return value is None or math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False
