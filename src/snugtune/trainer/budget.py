"""Holding a run to the memory that its plan promised, and measuring what it took."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from snugtune.planner import heap, host
from snugtune.planner.allocator import CUDA_CONTEXT
from snugtune.spec.errors import SnugtuneError
from snugtune.spec.plan import Plan
from snugtune.spec.units import format_size


class Budget:
    """For a device whose memory is the process's own."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._ceiling = (plan.peak_bytes or plan.hardware.memory_bytes) - plan.modelled.get(
            "allocator", 0
        ) // 2

    @staticmethod
    def of(plan: Plan) -> "Budget":
        return CudaBudget(plan) if plan.hardware.kind == "cuda" else Budget(plan)

    @contextmanager
    def kept(self) -> Iterator[None]:
        self._start()
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not isinstance(
                error, torch.OutOfMemoryError | MemoryError
            ) and "can't allocate memory" not in str(error):
                raise
            allowed = self._plan.peak_bytes or self._plan.hardware.memory_bytes
            raise SnugtuneError(
                f"The run ran out of memory, although it was planned to need {format_size(allowed)}.",
                f"Close other programs, or plan for less: --memory {0.85 * allowed / 2**30:.2f}GiB",
            ) from error
        finally:
            self._stop()

    def enforce(self) -> None:
        """Called between layers. Holes in the heap are given back once they pass what the plan allows them."""
        if self._plan.hardware.kind == "cpu" and host.resident_bytes() > self._ceiling:
            heap.release()

    def used_bytes(self) -> int:
        return host.resident_bytes()

    def peak_bytes(self) -> int:
        return host.peak_resident_bytes()

    def _start(self) -> None:
        heap.release()
        heap.set_policy(self._plan.setup.allocator)

    def _stop(self) -> None:
        heap.set_policy(None)
        heap.release()


class CudaBudget(Budget):
    """Capping the allocator turns a silent spill into system RAM, on Windows and WSL, into an error."""

    def used_bytes(self) -> int:
        return torch.cuda.memory_reserved(self._plan.hardware.device) + CUDA_CONTEXT

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_reserved(self._plan.hardware.device) + CUDA_CONTEXT

    def _start(self) -> None:
        hardware = self._plan.hardware
        torch.cuda.set_device(hardware.device)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(hardware.device)
        total = torch.cuda.mem_get_info(hardware.device)[1]
        share = min(1.0, (hardware.memory_bytes - CUDA_CONTEXT) / total)
        torch.cuda.set_per_process_memory_fraction(share, torch.cuda.current_device())

    def _stop(self) -> None:
        torch.cuda.set_per_process_memory_fraction(1.0, torch.cuda.current_device())
