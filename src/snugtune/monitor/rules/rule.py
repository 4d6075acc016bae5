"""What the rules share."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from snugtune.spec.findings import Finding, Severity
from snugtune.spec.machine import OperatingSystem
from snugtune.spec.plan import Plan
from snugtune.spec.readings import GpuReading, Reading
from snugtune.spec.results import Event

_KEPT_STEPS, _KEPT_READINGS = 256, 2048


class StepPace(NamedTuple):
    started: float
    ended: float
    tokens_per_second: float


@dataclass
class History:
    """The recent past of a job. Someone else's job has no plan and no steps."""

    os: OperatingSystem
    plan: Plan | None = None
    readings: deque[tuple[float, Reading]] = field(default_factory=lambda: deque(maxlen=_KEPT_READINGS))
    paces: deque[StepPace] = field(default_factory=lambda: deque(maxlen=_KEPT_STEPS))
    last_step: Event | None = None

    def add(self, event: Event) -> None:
        if event.plan:
            # Another setup has another pace.
            self.plan, self.last_step = event.plan, None
            self.paces.clear()
        elif event.reading:
            self.readings.append((event.time, event.reading))
        elif event.kind == "step":
            last, self.last_step = self.last_step, event
            if last and (pace := pace_between(last, event)):
                self.paces.append(StepPace(last.time, event.time, pace))

    def between(self, start: float, end: float) -> list[tuple[float, Reading]]:
        found = []
        for time, reading in reversed(self.readings):
            if time <= start:
                break
            if time <= end:
                found.append((time, reading))
        return found[::-1]

    def card(self, index: int, start: float, end: float) -> list[GpuReading]:
        return [gpu for _, reading in self.between(start, end) for gpu in reading.gpus if gpu.index == index]

    def span(self, seconds: float) -> float:
        """At least this long, and long enough for a few readings where they are dear and so come seldom."""
        count = min(8, len(self.readings) - 1)
        spacing = (self.readings[-1][0] - self.readings[-1 - count][0]) / count if count > 0 else 0
        return max(seconds, 5 * spacing)

    def covers(self, start: float) -> bool:
        return bool(self.readings) and self.readings[0][0] <= start


class Rule:
    code: ClassVar[str]

    def __init__(self, history: History) -> None:
        self.history = history

    def hear(self, event: Event) -> Finding | None:
        raise NotImplementedError

    def finding(self, message: str, fix: str, severity: Severity = "warning") -> Finding:
        return Finding(code=self.code, severity=severity, message=message, fix=fix)


def pace_between(earlier: Event | None, later: Event) -> float | None:
    """In tokens a second."""
    if earlier is None or (seconds := (later.train_seconds or 0) - (earlier.train_seconds or 0)) <= 0:
        return None
    return ((later.tokens or 0) - (earlier.tokens or 0)) / seconds


def known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]
