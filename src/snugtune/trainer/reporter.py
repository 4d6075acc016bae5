"""Where a run's events go."""

import time
from collections.abc import Callable
from typing import Any

from snugtune.spec.findings import Finding
from snugtune.spec.results import Event
from snugtune.trainer.folder import RunFolder


class Reporter:
    """Passes events to the caller and to the run's log, and keeps the findings."""

    def __init__(self, folder: RunFolder, on_event: Callable[[Event], None] | None) -> None:
        self._folder, self._on_event = folder, on_event
        self.findings: list[Finding] = []

    def __call__(self, kind: Any, **fields: Any) -> None:
        event = Event(kind=kind, time=time.time(), **fields)
        if event.finding:
            self.findings.append(event.finding)
        if kind not in ("plan", "progress"):
            self._folder.log(event)
        if self._on_event:
            self._on_event(event)
