"""Everything that a plan depends on."""

from dataclasses import dataclass, field
from typing import Any

from snugtune.models.families.registry import why_no_fast_path
from snugtune.models.source import ModelSource
from snugtune.planner.workload import Workload
from snugtune.spec.hardware import Hardware, Rates
from snugtune.spec.job import Job


@dataclass(frozen=True)
class Problem:
    # With its defaults resolved.
    job: Job
    source: ModelSource
    workload: Workload
    hardware: Hardware
    rates: Rates
    # Fields of the setup that the user fixed with `--set`.
    pins: dict[str, Any] = field(default_factory=dict)
    new_token_ids: tuple[int, ...] = ()
    # Of the interpreter's memory in a real run, what planning has not loaded.
    unloaded_bytes: int = 0

    @property
    def has_fast_path(self) -> bool:
        return why_no_fast_path(self.source.config, self.job.max_length or 0) is None

    @property
    def asked_for(self) -> dict[str, Any]:
        """Every field of the setup that the user fixed, by a flag of the job or by `--set`."""
        flags = {"quantize": self.job.quantize, "optimizer": self.job.optimizer}
        return {name: value for name, value in flags.items() if value != "auto"} | self.pins

    @property
    def is_cpu(self) -> bool:
        return self.hardware.kind == "cpu"
