"""How far a run has come, in a line, for a terminal or a notebook."""

from snugtune.spec.plan import Plan
from snugtune.spec.results import Event
from snugtune.spec.units import format_duration, format_size

_LEARNING = {"loss": "loss {:.3f}", "preference_accuracy": "preferred {:.0%}", "reward": "reward {:.3f}"}


class Tracker:
    """Hears a run's events, and keeps the latest of what is worth showing."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.share, self.figures = 0.0, list[str]()
        self._learning: dict[str, str] = {}

    def hear(self, event: Event) -> bool:
        """True if `share` and `figures` have moved on."""
        self.plan = event.plan or self.plan
        if not (event.tokens and event.train_seconds and self.plan):
            return False
        steps = event.steps or self.plan.steps
        tokens, rate = self.plan.tokens * steps / self.plan.steps, event.tokens / event.train_seconds
        # The step that is under way, so that a run that has begun is never at step 0.
        step = min(steps, (event.step or 0) + (event.kind == "progress"))
        # GRPO's plan has the tokens of answers that all reach their limit, so there the steps tell more.
        by_steps = (event.step or 0) / steps if event.reward is not None or step == steps else 0
        self.share = min(1.0, max(event.tokens / tokens, by_steps))
        for name, form in _LEARNING.items():
            if (value := getattr(event, name)) is not None:
                self._learning[name] = form.format(value)
        self.figures = [
            f"{self.share:4.0%}",
            f"step {step}/{steps}",
            *self._learning.values(),
            f"{rate:,.0f} tokens/s",
            format_size(event.memory_bytes or 0),
            f"{format_duration(event.train_seconds * (1 / self.share - 1))} left",
            *["skipped"] * bool(event.skipped),
        ]
        return True
