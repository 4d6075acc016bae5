"""Everything that a plan depends on."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from snugtune.data.schedule import Checks
from snugtune.models.balancing import balancing_weight
from snugtune.models.probe.probing import traits_at
from snugtune.models.source import ModelSource
from snugtune.models.traits import Traits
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
    # Under torchrun, the ranks on this machine. Otherwise all are here, beside the process that starts them.
    torchrun_ranks: int = 0
    # The whole machine's rates, where `rates` are one process's share of them.
    calibration: Rates | None = None
    # Whether the times in its plan allow for how busy the CPU is now. A plan that will be kept leaves that for later.
    is_paced: bool = True

    @property
    def processes(self) -> int:
        return self.workload.processes

    @cached_property
    def checks(self) -> Checks | None:
        return self.workload.checks(self.job)

    @property
    def local_processes(self) -> int:
        return self.torchrun_ranks or self.processes

    def on(self, processes: int) -> "Problem":
        """With each step shared among this many. The budget is that of the smallest device among them."""
        hardware, rates, here = self.hardware, self.rates, self.torchrun_ranks or processes
        limits = list(hardware.device_memory.values())[:here] or [hardware.memory_bytes]
        if self.is_cpu and here > 1:
            limits.append((hardware.ram_bytes or 2**62) // here)
            # The rates were measured with this process's threads.
            rates = _slowed(rates, min(1.0, (hardware.cores or 1) / here / torch.get_num_threads()))
        hardware = hardware.model_copy(update={"memory_bytes": min(limits)})
        return replace(
            self, workload=self.workload.on(processes), hardware=hardware, rates=rates, calibration=self.rates
        )

    @cached_property
    def traits(self) -> Traits:
        return traits_at(self.source, self.job.max_length or 0)

    @cached_property
    def balancing_weight(self) -> float:
        return balancing_weight(self.source.outline, self.job) if self.source.has_routers else 0.0

    @property
    def asked_for(self) -> dict[str, Any]:
        """Every field of the setup that the user fixed, by a flag of the job or by `--set`."""
        flags = {"quantize": self.job.quantize, "optimizer": self.job.optimizer}
        return {name: value for name, value in flags.items() if value != "auto"} | self.pins

    @property
    def is_cpu(self) -> bool:
        return self.hardware.kind == "cpu"


def _slowed(rates: Rates, share: float) -> Rates:
    changes = {
        "matmul_flops": {name: rate * share for name, rate in rates.matmul_flops.items()},
        "attention_flops": {name: rate * share for name, rate in rates.attention_flops.items()},
        "memory_bytes": rates.memory_bytes * share,
        "extra_seconds": {name: seconds / share for name, seconds in rates.extra_seconds.items()},
    }
    return rates.model_copy(update=changes)
