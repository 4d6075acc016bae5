"""NVIDIA cards' sensors, through NVML. What a card or its driver lacks is left out."""

from collections.abc import Collection
from contextlib import closing
from typing import Any, NamedTuple

import psutil
import pynvml

from snugtune.spec.readings import GpuReading, Throttle

# Bits of NVML's reasons for a lowered clock: the software and hardware thermal slowdowns, and then the power
# cap, the general hardware slowdown and the power brake.
_THROTTLES: dict[Throttle, int] = {"heat": 0x20 | 0x40, "power": 0x4 | 0x8 | 0x80}
_CORE_SENSOR = 0
_SMALLEST_JOB_BYTES = 2**28


class Card(NamedTuple):
    """As the driver knows it, whether or not torch can use it."""

    uuid: str | None
    capability: tuple[int, int] | None
    free_bytes: int | None


class Gpus:
    def __init__(self, uuids: Collection[str] | None) -> None:
        """Reads the cards with these UUIDs. With None, it finds those that the job comes to use."""
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            self._is_open = False
        else:
            self._is_open = True
        cards = _handles() if self._is_open else {}
        if uuids is None:
            self._used: dict[int, Any] = {}
            self._others = {index: (handle, _used_bytes(handle)) for index, handle in cards.items()}
        else:
            self._used = {i: each for i, each in cards.items() if _ask("nvmlDeviceGetUUID", each) in uuids}
            self._others = {}

    def read(self, pids: Collection[int]) -> tuple[GpuReading, ...]:
        for index, (handle, used_before) in list(self._others.items()):
            if _is_taken_by(pids, handle, used_before):
                self._used[index] = self._others.pop(index)[0]
        return tuple(_read(index, self._used[index]) for index in sorted(self._used))

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            _ask("nvmlShutdown")


def installed_cards() -> list[Card]:
    with closing(Gpus(())):
        return [
            Card(
                _ask("nvmlDeviceGetUUID", handle),
                _ask("nvmlDeviceGetCudaComputeCapability", handle),
                getattr(_ask("nvmlDeviceGetMemoryInfo", handle), "free", None),
            )
            for handle in _handles().values()
        ]


def driver_version() -> str | None:
    with closing(Gpus(())):
        return _ask("nvmlSystemGetDriverVersion")


def _handles() -> dict[int, Any]:
    indices = range(_ask("nvmlDeviceGetCount") or 0)
    handles = ((index, _ask("nvmlDeviceGetHandleByIndex", index)) for index in indices)
    return {index: handle for index, handle in handles if handle is not None}


def _is_taken_by(pids: Collection[int], handle: Any, used_before: int) -> bool:
    listed = [each.pid for each in _ask("nvmlDeviceGetComputeRunningProcesses", handle) or ()]
    if any(map(psutil.pid_exists, listed)):
        return any(pid in pids for pid in listed)
    # In a container or WSL the driver knows other process numbers than ours, or none.
    return _used_bytes(handle) - used_before > _SMALLEST_JOB_BYTES


def _used_bytes(handle: Any) -> int:
    memory = _ask("nvmlDeviceGetMemoryInfo", handle)
    return memory.used if memory else 0


def _read(index: int, handle: Any) -> GpuReading:
    memory, rates = _ask("nvmlDeviceGetMemoryInfo", handle), _ask("nvmlDeviceGetUtilizationRates", handle)
    power, limit = _ask("nvmlDeviceGetPowerUsage", handle), _ask("nvmlDeviceGetEnforcedPowerLimit", handle)
    # Old drivers have only the second name of each pair, which new ones are dropping.
    celsius = _ask("nvmlDeviceGetTemperatureV nvmlDeviceGetTemperature", handle, _CORE_SENSOR)
    reasons = _ask("nvmlDeviceGetCurrentClocksEventReasons nvmlDeviceGetCurrentClocksThrottleReasons", handle)
    return GpuReading(
        index=index,
        used_bytes=memory.used if memory else None,
        total_bytes=memory.total if memory else None,
        utilization=rates.gpu / 100 if rates else None,
        watts=None if power is None else power / 1000,
        limit_watts=None if limit is None else limit / 1000,
        celsius=celsius,
        throttle=next((name for name, bits in _THROTTLES.items() if bits & (reasons or 0)), None),
    )


def _ask(names: str, *arguments: Any) -> Any:
    """The answer of the first of these functions that gives one."""
    for name in names.split():
        try:
            return getattr(pynvml, name)(*arguments)
        except (pynvml.NVMLError, AttributeError):
            continue
    return None
