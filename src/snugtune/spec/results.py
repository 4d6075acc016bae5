"""What a run reports, while it goes and at its end."""

from typing import Any, Literal

from snugtune.spec.base import Spec
from snugtune.spec.findings import Finding
from snugtune.spec.plan import Plan
from snugtune.spec.readings import Reading


class Scores(Spec):
    loss: float


class Sample(Spec):
    """A held-out prompt, with the answer in the data and the greedy answers of both models."""

    prompt: str
    expected: str
    base: str
    tuned: str


class Evaluation(Spec):
    examples: int
    base: Scores
    tuned: Scores
    samples: tuple[Sample, ...] = ()


class TrainResult(Spec):
    """Measured, apart from `plan`."""

    format_version: int = 1
    out: str
    steps: int
    tokens: int
    train_seconds: float
    losses: tuple[float, ...]
    # Steps whose gradients overflowed fp16, and which therefore changed nothing.
    skipped_steps: int
    peak_bytes: int
    plan: Plan
    eval: Evaluation | None
    findings: tuple[Finding, ...]


class ReportResult(Spec):
    out: str
    # Each setting that is not the same in all the runs, with its value in each.
    differences: dict[str, tuple[Any, ...]]


class Event(Spec):
    """A line of `events.jsonl`, which leaves out the kinds "plan" and "progress"."""

    format_version: int = 1
    kind: Literal["stage", "finding", "plan", "progress", "step", "held_out", "reading", "end"]
    # Seconds since the Unix epoch.
    time: float
    stage: str | None = None
    finding: Finding | None = None
    plan: Plan | None = None
    reading: Reading | None = None
    # Steps done, and tokens fed so far. Inside a step they are estimates.
    step: int | None = None
    tokens: int | None = None
    train_seconds: float | None = None
    loss: float | None = None
    lr: float | None = None
    grad_norm: float | None = None
    skipped: bool | None = None
    memory_bytes: int | None = None
