"""A run that is not learning well: skipped steps, a diverging loss, overfitting."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import Literal

from snugtune.monitor.rules.rule import History, Rule
from snugtune.spec.findings import Finding
from snugtune.spec.results import Event

Trend = Literal["improving", "level", "rising", "near zero"]
# Beneath this loss the right token is 99% likely, and a relative fall means nothing.
_NEAR_ZERO = 0.01


def put(curve: dict[int, float], step: int, value: float) -> None:
    """A resumed run takes some steps again, and whatever came after them is void."""
    while curve and next(reversed(curve)) >= step:
        curve.popitem()
    curve[step] = value


def held_out_trend(losses: Sequence[float]) -> Trend | None:
    """How a curve of held-out losses ends, if it is long enough to tell."""
    if len(losses) < 3:
        return None
    if min(losses[-2:]) > 1.03 * min(losses) + 0.01:
        return "rising"
    if losses[-1] < _NEAR_ZERO:
        return "near zero"
    before_the_last_quarter = losses[: -max(1, len(losses) // 4)]
    return "improving" if losses[-1] < 0.99 * min(before_the_last_quarter) else "level"


class SkippedSteps(Rule):
    code = "skipped-steps"
    _MANY, _NORMAL_AT_FIRST = 0.1, 4

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._skipped: list[int] = []

    def hear(self, event: Event) -> Finding | None:
        if event.kind != "step" or not (step := event.step):
            return None
        while self._skipped and self._skipped[-1] >= step:
            self._skipped.pop()
        self._skipped += [step] * bool(event.skipped)
        count, plan = len(self._skipped), self.history.plan
        is_going_on = event.skipped and step >= 20 and count - self._NORMAL_AT_FIRST > self._MANY * step
        if not (is_going_on or (count and plan and step == (event.steps or plan.steps))):
            return None
        return self.finding(
            f"{count} of {step} steps overflowed fp16 and were skipped.",
            "A few are normal while the loss scale settles. For many, add: --set dtype=fp32",
            "warning" if count > self._MANY * step else "note",
        )


class Divergence(Rule):
    code = "diverging-loss"
    _STEPS = 10

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._losses: dict[int, float] = {}
        self._best, self._best_step = math.inf, 0

    def hear(self, event: Event) -> Finding | None:
        # GRPO's loss follows its advantages, and says nothing of how well it learns.
        if event.kind != "step" or event.loss is None or event.reward is not None or not (step := event.step):
            return None
        put(self._losses, step, event.loss)
        # A long run has more chances to meet a few hard batches in a row, so it must show more.
        recent = self._last(self._STEPS if step < 200 else 3 * self._STEPS, step)
        if len(recent) < self._STEPS:
            return None
        level, nearly_lowest = median(recent), sorted(recent)[1]
        if level < self._best:
            self._best, self._best_step = level, step
        first_step, first = next(iter(self._losses.items()))
        if nearly_lowest > 1.3 * self._best + 0.3:
            was, since, bar = self._best, self._best_step, 1.3 * self._best + 0.3
            earlier = self._last(10 * self._STEPS, since)
            bar += 2 * median([abs(b - a) for a, b in pairwise(earlier)] or [0])
        else:
            # Too high a rate can wreck a model in its first steps, before there is any good level to leave.
            was, since, bar = first, first_step, max(2 * first, first + 3)
        if nearly_lowest <= bar:
            return None
        return self.finding(
            f"The loss is diverging: it rose from {was:.3f} at step {since:,} to {level:.3f} by step {step:,}.",
            "Stop, and start again with a third of the --lr, or more --warmup.",
        )

    def _last(self, count: int, step: int) -> list[float]:
        return [self._losses[each] for each in range(step - count + 1, step + 1) if each in self._losses]


class Overfitting(Rule):
    code = "overfitting"

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._training: dict[int, float] = {}
        self._held_out: dict[int, float] = {}

    def hear(self, event: Event) -> Finding | None:
        if event.loss is None or (step := event.step) is None:
            return None
        put(self._held_out if event.kind == "held_out" else self._training, step, event.loss)
        if event.kind != "held_out" or held_out_trend(list(self._held_out.values())) != "rising":
            return None
        best = min(self._held_out, key=self._held_out.__getitem__)
        span = max(1, min(50, (step - best) // 2))
        then, now = (self._training_loss(end, span) for end in (max(best, span), step))
        # When both rise, the run is diverging.
        if not now < then:
            return None
        return self.finding(
            f"The model is overfitting: held-out loss rose from {self._held_out[best]:.3f} at step {best:,} to "
            f"{event.loss:.3f} at step {step:,}, while training loss fell from {then:.3f} to {now:.3f}.",
            f"Add data, lower --rank, or train for less: --max-steps {best}"
            if best
            else "Add data, lower --lr, and check that the held-out data is like the training data.",
        )

    def _training_loss(self, end: int, span: int) -> float:
        losses = [self._training[each] for each in range(end - span + 1, end + 1) if each in self._training]
        return fmean(losses) if losses else math.nan
