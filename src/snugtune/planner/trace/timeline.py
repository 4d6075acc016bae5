"""Replaying a recording's allocations, to find its peaks and what they are made of."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, pairwise

from snugtune.machine.allocator import reserved_bytes
from snugtune.planner.trace.recorder import Recorder

_PART_OF_LABEL = {"projection": "optimizer", "transfer": "activations"}


def pinned_bytes(size: int) -> int:
    """The allocator of pinned memory rounds up to a power of two."""
    return 2 ** (size - 1).bit_length() if size else 0


def _reserved(changes: list[tuple[int, int]], peak: int, expands: bool) -> int:
    return reserved_bytes(((number, max(0, size)) for number, size in changes), peak, expands)


class Timeline:
    def __init__(self, recorder: Recorder, phases: list[tuple[str, int]]) -> None:
        """Each phase has the number of the event at which it starts. The last one marks the end."""
        self._recorder, self._phases, self._end = recorder, phases, phases[-1][1]
        phase, phase_at = phases[0][0], {start: phase for phase, start in phases}
        held: Counter[str] = Counter()
        total = pinned = peak = self.pinned_peak = 0
        self.peaks: dict[str, int] = {}
        self.parts: dict[str, int] = {}
        # For engines, which shard the gradients and not what passes: both, at the moment when most passes,
        # and at the moment when the two together are most.
        self.moments = dict.fromkeys(("passing", "loss", "gradients", "late passing", "late gradients"), 0)
        for index, (number, size) in enumerate(self._changes()):
            phase, part = phase_at.get(index, phase), recorder.parts[number]
            if part == "host":
                pinned += (1 if size > 0 else -1) * pinned_bytes(abs(size))
                self.pinned_peak = max(self.pinned_peak, pinned)
                continue
            total += size
            held[_PART_OF_LABEL.get(part, part)] += size
            self.peaks[phase] = max(self.peaks.get(phase, 0), total)
            if total > peak:
                peak, self.parts = total, dict(+held)
            passing, gradients, moments = held["activations"] + held["loss"], held["gradients"], self.moments
            if passing > moments["passing"] or (
                passing == moments["passing"] and gradients > moments["gradients"]
            ):
                moments |= {"passing": passing, "loss": held["loss"], "gradients": gradients}
            if passing + gradients > moments["late passing"] + moments["late gradients"]:
                moments |= {"late passing": passing, "late gradients": gradients}

    def cuda_slack(self, expands: bool, has_graphs: bool = False) -> int:
        """What CUDA's caching allocator would hold beyond the tensors' peak."""
        peak, parts = max(self.peaks.values()), self._recorder.parts
        changes = [(number, size) for number, size in self._changes() if parts[number] != "host"]
        if not has_graphs:
            return _reserved(changes, peak, expands) - peak
        # What forward and backward allocate is in the graphs' pool, which lends nothing to the rest.
        pooled = {
            event
            for (phase, start), (_, end) in pairwise(self._phases)
            if phase.startswith(("forward", "backward"))
            for event in self._recorder.events[start:end]
        }
        pools = [[each for each in changes if (each[0] in pooled) == is_in] for is_in in (True, False)]
        peaks = [max(accumulate(size for _, size in pool)) for pool in pools]
        return sum(_reserved(*each, expands) for each in zip(pools, peaks, strict=True)) - peak

    def _changes(self) -> Iterator[tuple[int, int]]:
        sizes = self._recorder.sizes
        for event in self._recorder.events[: self._end]:
            yield (event, sizes[event]) if event >= 0 else (~event, -sizes[~event])
