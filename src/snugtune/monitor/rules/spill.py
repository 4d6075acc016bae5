"""A full card that goes on in system RAM, with no error. It stays busy, waiting on the bus, so its power falls."""

from statistics import median

from snugtune.monitor.rules.rule import Rule, known
from snugtune.spec.findings import Finding
from snugtune.spec.readings import GpuReading
from snugtune.spec.results import Event
from snugtune.spec.units import format_size

_RECENT_STEPS, _FEWEST_SLOW_STEPS, _FEWEST_EARLIER_STEPS, _FEWEST_READINGS = 7, 5, 3, 4
# With no steps to go by, it takes longer to be sure.
_RECENT_SECONDS_WITH_STEPS, _RECENT_SECONDS, _EARLIER_SECONDS = 2.5, 8.0, 120.0
# The driver starts to spill a few hundred MiB before the card is full.
_FULL_SHARE, _FULL_BYTES = 0.02, 400 * 2**20
_BUSY = 0.85
# Shares of the job's own earlier level, and then of the card's limit.
_LOW_POWER, _LOW_PACE, _LOW_POWER_FROM_THE_START = 0.88, 0.8, 0.6
_SHARED_GROWTH_BYTES = 2**28


class Spill(Rule):
    code = "vram-spill"
    _shared_with_room: int | None = None

    def hear(self, event: Event) -> Finding | None:
        if not (event.reading and event.reading.gpus):
            return None
        full = [gpu for gpu in event.reading.gpus if _is_full(gpu)]
        if not full or self._shared_with_room is None:
            # Pinned memory is counted as shared too, so only what comes once the card is full is a spill.
            self._shared_with_room = event.reading.shared_gpu_bytes
        for gpu in full:
            if evidence := self._counted(gpu, event.time) or self._inferred(gpu, event.time):
                held = f"{format_size(gpu.used_bytes or 0)} of {format_size(gpu.total_bytes or 0)}"
                return self.finding(
                    f"GPU {gpu.index} is full ({held}) and seems to be spilling into system RAM: {evidence}.",
                    self._fix(gpu),
                )
        return None

    def _counted(self, gpu: GpuReading, now: float) -> str | None:
        step = self.history.last_step
        if step and step.memory_bytes and gpu.total_bytes and step.memory_bytes > 1.05 * gpu.total_bytes:
            return f"the run holds {format_size(step.memory_bytes)}"
        recent = self.history.between(now - self.history.span(_RECENT_SECONDS), now)
        shared = known(each.shared_gpu_bytes for _, each in recent)
        if len(shared) >= _FEWEST_READINGS and self._shared_with_room is not None:
            growth = min(shared[-_FEWEST_READINGS:]) - self._shared_with_room
            if growth > _SHARED_GROWTH_BYTES:
                return f"its shared GPU memory grew by {format_size(growth)}"
        return None

    def _inferred(self, gpu: GpuReading, now: float) -> str | None:
        history, slowdown = self.history, ""
        start, end = now - history.span(_RECENT_SECONDS), now
        if history.plan:
            paces = list(history.paces)
            before, lately = paces[:-_RECENT_STEPS], paces[-_RECENT_STEPS:]
            if len(before) < _FEWEST_EARLIER_STEPS:
                return None
            was, is_now = (median(each.tokens_per_second for each in part) for part in (before, lately))
            if sum(each.tokens_per_second < _LOW_PACE * was for each in lately) < _FEWEST_SLOW_STEPS:
                return None
            end = lately[-1].ended
            start = min(lately[0].started, end - history.span(_RECENT_SECONDS_WITH_STEPS))
            slowdown = f"the pace fell from {was:,.0f} to {is_now:,.0f} tokens/s"
        recent = history.card(gpu.index, start, end)
        if len(recent) < _FEWEST_READINGS or not _is_waiting_on_memory(recent):
            return None
        earlier = history.card(gpu.index, start - max(_EARLIER_SECONDS, end - start), start)
        earlier_watts = known(each.watts for each in earlier if _is_busy(each))
        if not (watts := known(each.watts for each in recent)):
            # Many laptops give no power. Only Windows' driver spills unasked, so there the pace is enough.
            return slowdown if self._can_spill_unasked else None
        if len(earlier_watts) < _FEWEST_READINGS * (1 if slowdown else 3):
            return None
        was, is_now = median(earlier_watts), median(watts)
        # With no slower steps to bear it out, most readings must show the fall, and not just half of them.
        if (is_now if slowdown else sorted(watts)[len(watts) * 4 // 5]) < _LOW_POWER * was:
            power = f"power fell from {was:.0f} W to {is_now:.0f} W with no throttling"
            return f"{slowdown}, and {power}" if slowdown else f"{power}, while it stayed busy"
        if self._can_spill_unasked and max(was, is_now) < _LOW_POWER_FROM_THE_START * (gpu.limit_watts or 0):
            return f"it is busy all the time, yet draws {is_now:.0f} W of {gpu.limit_watts:.0f} W"
        return None

    @property
    def _can_spill_unasked(self) -> bool:
        return self.history.os in ("windows", "wsl")

    def _fix(self, gpu: GpuReading) -> str:
        if plan := self.history.plan:
            less = 0.85 * min(plan.peak_bytes or plan.hardware.memory_bytes, gpu.total_bytes or 0)
            fix = f"Close other programs that use the card, or plan for less: --memory {less / 2**30:.2f}GiB"
        else:
            fix = "Lower the batch size or the length, and accumulate gradients to make up for it."
        if self.history.os == "windows" and not plan:
            fix += ' To get an error in place of a spill, set "CUDA - Sysmem Fallback Policy" in NVIDIA\'s panel.'
        return fix


def _is_full(gpu: GpuReading) -> bool:
    if not (gpu.used_bytes and gpu.total_bytes):
        return False
    return gpu.total_bytes - gpu.used_bytes < max(_FULL_BYTES, _FULL_SHARE * gpu.total_bytes)


def _is_busy(gpu: GpuReading) -> bool:
    return gpu.utilization is None or gpu.utilization >= _BUSY


def _is_waiting_on_memory(recent: list[GpuReading]) -> bool:
    """A throttled card is slow and draws less too, and so does one that waits for data, but it is not busy."""
    waiting = sum(_is_full(each) and _is_busy(each) and not each.throttle for each in recent)
    return waiting >= 0.7 * len(recent)
