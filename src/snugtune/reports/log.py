"""Reading `events.jsonl`, which a killed and resumed run leaves with torn lines and repeated steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import ValidationError

from snugtune.monitor.rules.learning import put
from snugtune.monitor.rules.rule import pace_between
from snugtune.spec.findings import Finding
from snugtune.spec.readings import Reading
from snugtune.spec.results import Event

# The finding that a run logs when it fails or is stopped.
STOPPED = "run-stopped"
_EVENT_START = b'{"format_version"'
# A running job logs a reading more often than this, so a longer gap is the time between a stop and a resume.
_LONGEST_GAP_SECONDS = 60.0


class StepRow(NamedTuple):
    step: int
    loss: float | None
    tokens_per_second: float | None
    memory_bytes: int | None
    lr: float | None
    grad_norm: float | None
    preference_accuracy: float | None = None
    margin: float | None = None
    reward: float | None = None
    answer_tokens: float | None = None


@dataclass
class RunLog:
    steps: list[StepRow] = field(default_factory=list)
    last_step: Event | None = None
    held_out: dict[int, float] = field(default_factory=dict)
    # With the seconds that the run had been going.
    readings: list[tuple[float, Reading]] = field(default_factory=list)
    findings: dict[Finding, None] = field(default_factory=dict)
    stop: Finding | None = None
    _read_at: float = 0.0

    @classmethod
    def of(cls, folder: Path) -> Self:
        log = cls()
        for event in logged_events(folder):
            log._add(event)
        return log

    def _add(self, event: Event) -> None:
        self.stop = None
        if event.finding and event.finding.code == STOPPED:
            self.stop = event.finding
        elif event.finding:
            self.findings[event.finding] = None
        elif event.reading:
            gap = event.time - self._read_at
            seconds = self.readings[-1][0] if self.readings else 0.0
            self.readings.append((seconds + gap * (0 < gap < _LONGEST_GAP_SECONDS), event.reading))
            self._read_at = event.time
        elif event.kind == "held_out" and event.step is not None and event.loss is not None:
            put(self.held_out, event.step, event.loss)
        elif event.kind == "step" and event.step is not None:
            self._add_step(event.step, event)

    def _add_step(self, step: int, event: Event) -> None:
        while self.steps and self.steps[-1].step >= step:
            self.steps.pop()
        while self.held_out and next(reversed(self.held_out)) >= step:
            self.held_out.popitem()
        last = Event(kind="step", time=0, step=0) if step == 1 else self.last_step
        pace = pace_between(last, event) if last and last.step == step - 1 else None
        figures = {name: getattr(event, name) for name in StepRow._fields if name in Event.model_fields}
        self.steps.append(StepRow(tokens_per_second=pace, **figures))
        self.last_step = event


def logged_events(folder: Path) -> Iterator[Event]:
    path = folder / "events.jsonl"
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                # The first event after a kill may follow a torn one on the same line.
                yield Event.model_validate_json(line[max(0, line.rfind(_EVENT_START)) :])
            except ValidationError:
                continue
