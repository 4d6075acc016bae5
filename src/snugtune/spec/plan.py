"""The planner's answer. Every figure in it is predicted."""

from typing import Literal

from snugtune.spec.base import Shown, Spec
from snugtune.spec.findings import Finding
from snugtune.spec.hardware import Hardware
from snugtune.spec.setup import Setup


class Rejected(Spec):
    setup: Setup
    reason: str


# A remedy leaves out a pinned field of the setup, changes a setting of the job, or gives more memory.
RemedyKind = Literal["unpin", "job", "memory"]


class Remedy(Spec):
    """A change to the command that was checked to fit."""

    change: str
    peak_bytes: int
    kind: RemedyKind = "job"


class Scaling(Spec):
    """What a number of devices would give, roughly."""

    processes: int
    fits: bool
    setup: Setup
    peak_bytes: int
    seconds: float


class Plan(Shown):
    """When nothing fits, it describes the setup that came nearest.

    The figures are None only in the run of a model that cannot be traced.
    """

    format_version: int = 1
    fits: bool
    peak_tensor_bytes: int | None = None
    peak_bytes: int | None = None
    host_ram_bytes: int | None = None
    disk_bytes: int | None = None
    # In the cache folder while the run lasts, for quantized layers that are streamed from disk.
    spill_bytes: int = 0
    seconds: float | None = None
    seconds_range: tuple[float, float] | None = None
    tokens_per_second: float | None = None
    # Under DPO and KTO, for the starting model to score the answers before the first step.
    reference_seconds: float = 0.0
    # The traced tensors at their peak, and what a trace cannot see. Together they make `peak_bytes`.
    memory: dict[str, int] = {}
    modelled: dict[str, int] = {}
    steps: int
    tokens: int
    max_length: int
    hardware: Hardware
    setup: Setup
    reasons: tuple[str, ...] = ()
    rejected: tuple[Rejected, ...] = ()
    remedies: tuple[Remedy, ...] = ()
    findings: tuple[Finding, ...] = ()
    scaling: tuple[Scaling, ...] = ()
    # With several named GPUs: the plan for each, this one's first.
    comparison: tuple["Plan", ...] = ()
