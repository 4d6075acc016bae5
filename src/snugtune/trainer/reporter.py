"""Where a run's events go: to the caller, the log, the judge, the trackers and at last the report."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch

from snugtune.monitor import system
from snugtune.monitor.judge import Judge
from snugtune.monitor.sampling import BackgroundSampler
from snugtune.monitor.trackers import Trackers
from snugtune.reports.log import STOPPED, logged_events
from snugtune.reports.record import read_run, read_settings
from snugtune.spec.errors import SnugtuneError, StoppedError
from snugtune.spec.findings import Finding, Severity
from snugtune.spec.plan import Plan
from snugtune.spec.results import Event
from snugtune.trainer.folder import RunFolder

# The judge hears every reading. The log gets fewer as the run goes on.
_READINGS_PER_RUN_SO_FAR, _LONGEST_SECONDS_UNLOGGED = 120, 30.0


class Reporter:
    """Wraps a run. The monitor has a thread, but its readings are passed on from the thread that emits."""

    def __init__(
        self, folder: RunFolder, on_event: Callable[[Event], None] | None, track: Iterable[str] = ()
    ) -> None:
        self._folder, self._on_event = folder, on_event
        self._judge, self._trackers = Judge(system.operating_system()), Trackers(track)
        self._plan: Plan | None = None
        self._monitor: BackgroundSampler | None = None
        self._sensors = contextlib.ExitStack()
        self._began: float | None = None
        self._reading_logged = -math.inf
        self.findings: list[Finding] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if error and self._began is None:
            return
        self._stop_monitor()
        # The disk may be what failed, and the run's own outcome is the one to raise.
        with contextlib.suppress(SnugtuneError):
            if error:
                self._log_ending(error)
        for finding in (*self._trackers.close(has_failed=error is not None), *self._write_report()):
            if self._on_event:
                self._on_event(Event(kind="finding", time=time.time(), finding=finding))

    def begin(self) -> None:
        """Starts the monitor and the trackers, once the plan is emitted and the folder is open."""
        assert self._plan is not None
        if self._began is not None:
            return
        self._began = time.time()
        for event in logged_events(self._folder.path):
            self._judge.recall(event)
        if self._trackers.are_wanted:
            self._tell(self._trackers.open(self._folder.path, read_settings(self._folder.path, self._plan)))
        gpus = None
        if self._plan.hardware.kind == "cuda":
            from snugtune.monitor.gpus import Gpus

            gpus = self._sensors.enter_context(contextlib.closing(Gpus(_gpu_uuids(self._plan))))
        self._monitor = self._sensors.enter_context(contextlib.closing(BackgroundSampler(gpus)))

    def __call__(self, kind: Any, **fields: Any) -> None:
        for reading in self._monitor.take() if self._monitor else ():
            self._pass_on(reading)
        if kind == "end":
            self._stop_monitor()
        self._pass_on(Event(kind=kind, time=time.time(), **fields))

    def _pass_on(self, event: Event) -> None:
        self._plan = event.plan or self._plan
        if event.finding:
            self.findings.append(event.finding)
        found = self._judge.hear(event)
        if not event.reading or self._is_due(event):
            if event.kind not in ("plan", "progress"):
                self._folder.log(event)
            if self._on_event:
                self._on_event(event)
            found += self._trackers.hear(event)
        self._tell(found)

    def _tell(self, findings: list[Finding]) -> None:
        for finding in findings:
            self._pass_on(Event(kind="finding", time=time.time(), finding=finding))

    def _is_due(self, reading: Event) -> bool:
        gap = (reading.time - (self._began or 0)) / _READINGS_PER_RUN_SO_FAR
        if reading.time - self._reading_logged < min(gap, _LONGEST_SECONDS_UNLOGGED):
            return False
        self._reading_logged = reading.time
        return True

    def _stop_monitor(self) -> None:
        self._monitor = None
        self._sensors.close()

    def _log_ending(self, error: BaseException) -> None:
        """For the report only: the caller gets the error itself."""
        if isinstance(error, SnugtuneError):
            severity: Severity = "note" if isinstance(error, StoppedError) else "error"
            finding = Finding(code=STOPPED, severity=severity, message=error.message, fix=error.fix)
        elif isinstance(error, Exception):
            finding = Finding(code=STOPPED, severity="error", message=f"{type(error).__name__}: {error}")
        else:
            finding = Finding(code=STOPPED, severity="note", message="It was interrupted.")
        self._folder.log(Event(kind="finding", time=time.time(), finding=finding))

    def _write_report(self) -> list[Finding]:
        path = self._folder.path
        try:
            # Imported only now, so that the plotting library holds no memory while the run needs it.
            from snugtune.reports.page import write_page

            write_page([read_run(path, path.resolve().name)], path / "report.html")
        except Exception as error:
            message = f"The report was not written. {getattr(error, 'message', repr(error))}"
            fix = f"Run: snugtune report {path} --out FILE.html"
            return [Finding(code="report-failed", severity="warning", message=message, fix=fix)]
        return []


def _gpu_uuids(plan: Plan) -> list[str]:
    """CUDA and NVML number the cards differently, and agree only on these."""
    several = list(plan.hardware.device_memory)[: plan.setup.processes] if plan.setup.processes > 1 else []
    devices = several or [plan.hardware.device or "cuda"]
    return [f"GPU-{torch.cuda.get_device_properties(device).uuid}" for device in devices]
