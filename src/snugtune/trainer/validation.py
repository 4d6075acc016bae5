"""The held-out loss during training: taking it, keeping the best weights, and stopping early."""

import math

from snugtune.data.schedule import Checks
from snugtune.spec.findings import Finding
from snugtune.spec.results import Emit
from snugtune.trainer.checkpointer import Checkpointer
from snugtune.trainer.feeds.feed import Feed
from snugtune.trainer.state import RunState

# The last model stands unless it is this much worse, since a sample of rows cannot tell closer ones apart.
_CLEARLY_WORSE = 1.02


class Validation:
    def __init__(
        self,
        feed: Feed,
        checks: Checks,
        state: RunState,
        checkpointer: Checkpointer,
        emit: Emit,
    ) -> None:
        self._engine, self._feed, self._checks = feed.engine, feed, checks
        self._state, self._checkpointer, self._emit = state, checkpointer, emit
        self._job = feed.engine.network.runtime.job

    @property
    def has_stalled(self) -> bool:
        losses = list(self._state.held_out_losses.values())
        since_best = len(losses) - 1 - losses.index(min(losses)) if losses else 0
        return since_best >= (self._job.patience or math.inf)

    def after_step(self, is_last: bool) -> None:
        state, rows = self._state, self._checks.rows
        if state.steps % self._checks.every and not is_last:
            return
        assert self._feed.data.held_out is not None
        total, count = self._feed.loss_sums(self._feed.data.held_out, rows)
        loss = total / count
        if not math.isfinite(loss):
            # The next step meets the same fault, and tells its cause.
            return
        is_best = loss < min(state.held_out_losses.values(), default=math.inf)
        state.held_out_losses[state.steps] = loss
        self._emit("held_out", step=state.steps, loss=loss)
        if is_best and self._job.keep_best and not is_last:
            self._checkpointer.save_as_best()

    def finish(self) -> None:
        """Goes back to the best weights if the last are clearly worse."""
        state, losses = self._state, self._state.held_out_losses
        if self.has_stalled:
            self._note(
                "stopped-early",
                f"Training stopped at step {state.steps}: the held-out loss had stopped falling.",
            )
        if state.best_step is None:
            return
        best, last = losses[state.best_step], losses.get(state.steps, math.inf)
        if last <= best * (1 if self.has_stalled else _CLEARLY_WORSE):
            return
        if self._engine.group.max(not self._checkpointer.checkpoints.has_best(state.best_step))[0]:
            message = (
                f"The last model is saved, although that of step {state.best_step} had a lower held-out loss."
            )
            self._note(
                "best-unreadable", message, "Every machine must be able to read the run folder, whole."
            )
        else:
            self._engine.restore(self._checkpointer.checkpoints.best_tensors(state.best_step))
            message = (
                f"The model of step {state.best_step} is the one saved: its held-out loss was {best:.4f}, "
                f"and the last step's {last:.4f}."
            )
            self._note("kept-best", message, "--no-keep-best saves the last one.")

    def _note(self, code: str, message: str, fix: str = "") -> None:
        self._emit("finding", finding=Finding(code=code, severity="note", message=message, fix=fix))
