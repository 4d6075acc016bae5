"""A long call as a notebook shows it: one output that is redrawn, and memory that is free again after a stop."""

import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from snugtune.inference.serving.loaded import free_memory
from snugtune.inference.serving.resident import unload_residents
from snugtune.reports.progress import Tracker
from snugtune.spec.errors import SnugtuneError, StoppedError
from snugtune.spec.findings import Finding
from snugtune.spec.results import Event
from snugtune.spec.text import with_escapes_visible

OnEvent = Callable[[Event], None]
_SECONDS_BETWEEN_DRAWINGS = 0.5


@contextmanager
def on_the_whole_device(on_event: OnEvent | None) -> Iterator[OnEvent | None]:
    """Unloads the models that `load` keeps, since this call plans for all the memory.

    It yields the listener for the call's events. That is `on_event`, or in a notebook a live view if there is none.
    """
    unload_residents()
    shell = ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None
    if not hasattr(shell, "kernel"):
        yield on_event
        return
    view = LiveView()
    try:
        yield on_event or view
    except BaseException as error:
        view.end(error)
        if isinstance(error, SnugtuneError | KeyboardInterrupt):
            _release_frames(error)
        raise
    view.end(None)


class LiveView:
    def __init__(self) -> None:
        self.tracker, self.stage = Tracker(), ""
        self.findings: list[Finding] = []
        self.losses: list[float] = []
        self.held_out: dict[int, float] = {}
        self._has_saved = False
        self._output: Any = None
        self._drawn = 0.0

    def __call__(self, event: Event) -> None:
        if event.plan:
            self.tracker = Tracker()
        if event.phase == "training":
            # A sweep's trials take turns in one call, and each has a curve of its own.
            self.losses, self.held_out = [], {}
        self.stage = event.stage or self.stage
        if event.phase in ("training", "evaluating"):
            self._has_saved = event.phase == "evaluating" and self.tracker.plan is not None
        if event.finding and event.finding not in self.findings:
            self.findings.append(event.finding)
        if event.loss is not None and event.kind == "step":
            self.losses.append(event.loss)
        if event.loss is not None and event.kind == "held_out":
            self.held_out[event.step or 0] = event.loss
        is_due = self.tracker.hear(event) and time.monotonic() - self._drawn > _SECONDS_BETWEEN_DRAWINGS
        if is_due or event.stage or event.finding or event.plan:
            self._draw()

    def end(self, error: BaseException | None) -> None:
        if isinstance(error, KeyboardInterrupt) and self._has_saved:
            self.stage = (
                "Stopped with the model saved. The same call with resume=True finishes its evaluation."
            )
        elif isinstance(error, StoppedError):
            self.stage = error.message
        else:
            self.stage = (
                "Done." if error is None else "Failed." if isinstance(error, Exception) else "Stopped."
            )
        if self._output:
            self._draw()

    def _draw(self) -> None:
        from IPython.display import display

        from snugtune.reports.notebook import progress_html

        line = "  ".join([*self.tracker.figures, self.stage]).strip()
        content = {"text/html": progress_html(self), "text/plain": with_escapes_visible(line)}
        if self._output:
            self._output.update(content, raw=True)
        else:
            self._output = display(content, raw=True, display_id=True)
        self._drawn = time.monotonic()


def _release_frames(error: BaseException | None) -> None:
    """A notebook keeps the last error, whose frames would keep the model and its optimizer on the card."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    free_memory()
