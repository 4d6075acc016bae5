"""Whether tuning helped: a paired bootstrap over the held-out rows, and a sentence that says what it found."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from snugtune.spec.results import Measure

# Resampling fewer rows gives intervals that are far too narrow.
FEWEST_ROWS = 8
_RESAMPLES = 2000
# Beneath this, a difference is rounding.
_NO_DIFFERENCE = 1e-5
# Each measure's name, and how it is written.
_MEASURES = {
    "loss": ("held-out loss", ".3f"),
    "chrf": ("the mean chrF per answer", ".1f"),
    "accuracy": ("accuracy", ".1%"),
    "field_match": ("the share of fields that match", ".1%"),
    "preference_accuracy": ("preference accuracy", ".1%"),
    "margin": ("the reward margin", ".3f"),
    "reward": ("the mean reward", ".3f"),
}
# As the fields of `Evaluation`.
NO_VERDICT = {
    **dict.fromkeys(("verdict", "measure", "interval")),
    "scored_on": "trained",
    "verdict_text": "No verdict: these scores are on rows that the model was trained on.",
}


@dataclass(frozen=True)
class Comparison:
    measure: Measure
    rows: int
    base: float
    tuned: float
    # Of the tuned model's figure less the base's, at 95%.
    interval: tuple[float, float] | None

    @classmethod
    def of(cls, measure: Measure, base: ArrayLike, tuned: ArrayLike, counts: ArrayLike = 1) -> "Comparison":
        """Each row has a sum for each model. A model's figure is the total of its sums over that of the counts."""
        base, tuned, counts = np.broadcast_arrays(base, tuned, counts)
        changes, rows, interval = tuned - base, len(base), None
        if rows >= FEWEST_ROWS:
            random = np.random.default_rng(0)
            draws = (random.integers(rows, size=rows) for _ in range(_RESAMPLES))
            low, high = np.quantile(
                [changes[each].sum() / counts[each].sum() for each in draws], [0.025, 0.975]
            )
            interval = float(low), float(high)
        return cls(
            measure, rows, float(base.sum() / counts.sum()), float(tuned.sum() / counts.sum()), interval
        )

    @property
    def verdict(self) -> str:
        if (
            self.interval is None
            or self.interval[0] - _NO_DIFFERENCE <= 0 <= self.interval[1] + _NO_DIFFERENCE
        ):
            return "inconclusive"
        return "better" if (self.interval[0] > 0) == (self.measure != "loss") else "worse"

    def __str__(self) -> str:
        name, form = _MEASURES[self.measure]
        text = f"{name} went from {self.base:{form}} to {self.tuned:{form}} on {self.rows:,} row{'s' * (self.rows > 1)}"
        if self.interval is None:
            return text
        low, high = self.interval
        return f"{text} (95% interval of the change: {low:+{form}} to {high:+{form}})"


def judge(loss: Comparison | None, answers: Comparison | None, is_repaired: bool) -> dict[str, Any]:
    """As the fields of `Evaluation`. After a repair, `loss` covers only rows that have none of the new tokens."""
    # Accuracy, matching fields, preferences and rewards measure the task itself, so they outrank the loss.
    # chrF only measures likeness to the expected text, so the loss outranks it where the losses are comparable.
    goes_by_answers = answers is not None and (is_repaired or answers.measure != "chrf")
    chosen, other = (answers, loss) if goes_by_answers else (loss, answers)
    if chosen is None:
        why = (
            "every row has a token that the base model never saw, so the losses cannot be compared"
            if is_repaired
            else "no row has an answer to measure the loss on"
        )
        text = f"The models cannot be compared: {why}, and no generated answer was scored."
        return {"verdict": "inconclusive", "verdict_text": text}
    opening = {
        "better": "The tuned model is better than the base",
        "worse": "The tuned model is worse than the base",
        "inconclusive": "There are too few rows to tell the tuned model from the base",
    }
    text = f"{opening[chosen.verdict]}: {chosen}."
    if is_repaired and chosen is loss:
        text += " Rows with repaired tokens are left out of that."
    if other and other.verdict not in (chosen.verdict, "inconclusive"):
        text += f" By another measure it is {other.verdict}: {other}."
    return {
        "verdict": chosen.verdict,
        "verdict_text": text,
        "measure": chosen.measure,
        "interval": chosen.interval,
    }
