"""Replaying a recording's allocations, to find its peaks and what they are made of."""

from collections import defaultdict
from itertools import accumulate, pairwise

from snugtune.machine.allocator import reserved_bytes
from snugtune.planner.trace.recorder import Recorder

_PART_OF_LABEL = {"projection": "optimizer", "transfer": "activations"}


def pinned_bytes(size: int) -> int:
    """The allocator of pinned memory rounds up to a power of two."""
    return 2 ** (size - 1).bit_length() if size else 0


class Timeline:
    def __init__(self, recorder: Recorder, phases: list[tuple[str, int]]) -> None:
        """Each phase has the number of the event at which it starts. The last one marks the end."""
        self._recorder, self._phases = recorder, phases
        sizes, part_of = recorder.sizes, [_PART_OF_LABEL.get(label, label) for label in recorder.parts]
        # Of the device's tensors: each one's number, with its size when it is made and less that when it is freed.
        self._changes: list[tuple[int, int]] = []
        held: defaultdict[str, int] = defaultdict(int)
        total = pinned = peak = self.pinned_peak = 0
        self.peaks: dict[str, int] = {}
        self.parts: dict[str, int] = {}
        # For engines, which shard the gradients and not what passes: both, at the moment when most passes,
        # and at the moment when the two together are most.
        most, loss, late = (0, 0), 0, (0, 0)
        for (phase, start), (_, end) in pairwise([(phases[0][0], 0), *phases]):
            highest = -1
            for event in recorder.events[start:end]:
                number, size = (event, sizes[event]) if event >= 0 else (~event, -sizes[~event])
                if (part := part_of[number]) == "host":
                    pinned += (1 if size > 0 else -1) * pinned_bytes(abs(size))
                    self.pinned_peak = max(self.pinned_peak, pinned)
                    continue
                self._changes.append((number, size))
                total += size
                held[part] += size
                if total > highest:
                    highest = total
                # Freeing makes no new record, and half of the events are that.
                if size < 0:
                    continue
                if total > peak:
                    peak, self.parts = total, dict(held)
                now = held["activations"] + held["loss"], held["gradients"]
                if now > most:
                    most, loss = now, held["loss"]
                if now[0] + now[1] > late[0] + late[1]:
                    late = now
            if highest >= 0:
                self.peaks[phase] = max(self.peaks.get(phase, 0), highest)
        self.parts = {part: size for part, size in self.parts.items() if size > 0}
        names = "passing", "gradients", "loss", "late passing", "late gradients"
        self.moments = dict(zip(names, (*most, loss, *late), strict=True))

    def cuda_slack(self, expands: bool, has_graphs: bool = False) -> int:
        """What CUDA's caching allocator would hold beyond the tensors' peak."""
        peak, changes = max(self.peaks.values()), self._changes
        if not has_graphs:
            return reserved_bytes(changes, peak, expands) - peak
        # What forward and backward allocate is in the graphs' pool, which lends nothing to the rest.
        pooled = {
            event
            for (phase, start), (_, end) in pairwise(self._phases)
            if phase.startswith(("forward", "backward"))
            for event in self._recorder.events[start:end]
        }
        pools = [[each for each in changes if (each[0] in pooled) == is_in] for is_in in (True, False)]
        peaks = [max(accumulate(size for _, size in pool)) for pool in pools]
        return sum(reserved_bytes(*each, expands) for each in zip(pools, peaks, strict=True)) - peak
