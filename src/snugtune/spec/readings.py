"""What the monitor measures. A sensor that is missing gives None."""

from typing import Literal

from snugtune.spec.base import Spec
from snugtune.spec.findings import Finding

Throttle = Literal["heat", "power"]


class GpuReading(Spec):
    """Of a whole card, with other programs' share."""

    # As in nvidia-smi.
    index: int
    used_bytes: int | None = None
    total_bytes: int | None = None
    # The share of the time in which some kernel ran.
    utilization: float | None = None
    watts: float | None = None
    limit_watts: float | None = None
    celsius: float | None = None
    throttle: Throttle | None = None


class Reading(Spec):
    """Of a whole tree of processes, with shared pages counted once."""

    ram_bytes: int
    swap_bytes: int | None = None
    # Since the monitor started.
    major_faults: int | None = None
    # System RAM that Windows has lent to the GPU.
    shared_gpu_bytes: int | None = None
    gpus: tuple[GpuReading, ...] = ()


class WatchResult(Spec):
    """Measured."""

    # As a shell gives it: 128 and the signal's number, if a signal ended the command.
    exit_code: int
    seconds: float
    peak_ram_bytes: int
    # Of the fullest card that the command used.
    peak_gpu_bytes: int | None
    findings: tuple[Finding, ...]
