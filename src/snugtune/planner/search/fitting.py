"""The quickest setup of one variant that fits, by rough prices: a rung, and the layers to checkpoint and stream."""

import bisect
import math
from collections.abc import Iterator
from typing import Any

from snugtune.planner.cost.estimate import LASTING_PARTS, Estimate
from snugtune.planner.cost.pricing import Pricer
from snugtune.planner.problem import Problem
from snugtune.planner.search.ladder import rungs
from snugtune.planner.search.limits import why_not
from snugtune.spec.setup import LAYER_COUNTS, Setup

# Times closer than this count as equal, and then the setup that needs least memory wins.
NOTICEABLE = 1.02


class Fitter:
    def __init__(self, problem: Problem, pricer: Pricer, weighed: dict[Setup, Estimate]) -> None:
        """Each setup that it considers goes into `weighed`."""
        self.problem, self.pricer, self.weighed = problem, pricer, weighed

    def fit(self, start: Setup, correction: int = 0) -> Estimate | None:
        """The leanest of one variant's fastest rough estimates that fit, with `correction` bytes added to each."""
        ladder = rungs(start, self.problem)
        # Streaming leans on a link or a disk whose pace is least certain, so it comes after all else.
        for counts in (LAYER_COUNTS[:1], LAYER_COUNTS):
            found: list[Estimate] = []
            for rung in ladder:
                # After a rung that fits as it is, only a card's smaller batches can save memory at no cost.
                if found and found[-1].setup in ladder and not self._only_resizes(found[-1].setup, rung):
                    break
                placed = (
                    self._placements(rung, counts) if self._has_room(ladder, rung, counts, correction) else ()
                )
                options = [self.settle(each, counts, correction) for each in placed]
                fastest = min(filter(None, options), key=lambda each: each.seconds, default=None)
                if fastest is None:
                    if rung is ladder[0] and self._is_hopeless(ladder, counts, correction):
                        break
                    continue
                # Time falls along the ladder while leaner rungs spare checkpointing or streaming, then rises.
                least = min((each.seconds for each in found), default=math.inf)
                found.append(fastest)
                if fastest.seconds > NOTICEABLE * least or (
                    len(counts) > 1 and NOTICEABLE * fastest.seconds > least
                ):
                    break
            if found:
                limit = NOTICEABLE * min(each.seconds for each in found)
                return min((each for each in found if each.seconds <= limit), key=self._room_taken)
        return None

    def _is_hopeless(self, ladder: list[Setup], counts: tuple[str, ...], correction: int) -> bool:
        lasts = (last for last in ladder[-2:] if self._has_room(ladder, last, counts, correction))
        leanest = (each for last in lasts for each in self._placements(last, counts))
        return not any(self.settle(each, counts, correction) for each in leanest)

    def _has_room(self, ladder: list[Setup], rung: Setup, counts: tuple[str, ...], correction: int) -> bool:
        """For what lasts, which is the same on all rungs that stream the same. It spares tracing the others."""
        first = ladder[0].model_copy(update={"stream_experts_only": rung.stream_experts_only})
        parts = self.pricer.rough(self._maxed(first, counts)[0]).parts
        return (
            sum(parts.get(name, 0) for name in LASTING_PARTS) + correction
            <= self.problem.hardware.memory_bytes
        )

    def _only_resizes(self, setup: Setup, rung: Setup) -> bool:
        """A CPU's batches are small already, and smaller products are slower there than a trace can tell."""
        return not self.problem.is_cpu and rung.differences(setup).keys() <= {
            "micro_batch_tokens",
            "loss_chunk",
        }

    def _room_taken(self, estimate: Estimate) -> int:
        """Setups that checkpoint or stream all fill the budget, so among them the first and simplest wins."""
        setup = estimate.setup
        return 2**62 if setup.checkpointed_layers or setup.streamed_layers else estimate.peak_bytes

    def _placements(self, rung: Setup, counts: tuple[str, ...]) -> Iterator[Setup]:
        yield rung
        other: dict[str, Any] = {"allocator": "lean"} if self.problem.is_cpu else {"stream_from": "disk"}
        if other.keys() & self.problem.pins.keys() or not other.items() - dict(rung).items():
            return
        placed = rung.model_copy(update=other)
        # Where layers stream from makes no difference unless some can.
        if self.problem.is_cpu or (
            self.problem.hardware.ram_bytes and self._maxed(placed, counts)[0].streamed_layers
        ):
            yield placed

    def settle(self, rung: Setup, counts: tuple[str, ...], correction: int) -> Estimate | None:
        """With the fewest layers checkpointed that fit, or with all of them and the fewest streamed."""
        hardware = self.problem.hardware

        def fits(candidate: Setup) -> bool:
            return self.pricer.rough(candidate).peak_bytes + correction <= hardware.memory_bytes

        setup, last = self._maxed(rung, counts)
        if last is not None and fits(setup):
            options = [setup.model_copy(update={last: count}) for count in range(self.pricer.layers + 1)]
            options = [each for each in options if not why_not(each, self.problem)]
            fewest = 0 if fits(options[0]) else bisect.bisect_left(options, True, key=fits)
            setup = options[fewest]
            self.rough(options[max(0, fewest - 1)])
        priced = self.rough(setup)
        has_ram = (self.problem.is_cpu and setup.engine == "local") or priced.host_ram_bytes <= (
            hardware.ram_bytes or math.inf
        )
        return priced if fits(setup) and has_ram else None

    def _maxed(self, setup: Setup, counts: tuple[str, ...]) -> tuple[Setup, str | None]:
        """With every layer under each count that is free to change, and the last of those."""
        last = None
        for name in counts:
            most = setup.model_copy(update={name: self.pricer.layers})
            if name not in self.problem.pins and not why_not(most, self.problem):
                setup, last = most, name
        return setup, last

    def leanest_of(self, start: Setup) -> Estimate:
        ladder = rungs(start, self.problem)
        # Offloading, the last rung, can take more RAM than there is.
        lasts = (
            ladder[-2:] if ladder[-1].offload_checkpoints and self.problem.hardware.ram_bytes else ladder[-1:]
        )
        setups = [
            self._maxed(each, counts)[0]
            for rung in lasts
            for counts in (LAYER_COUNTS[:1], LAYER_COUNTS)
            for each in self._placements(rung, counts)
        ]
        return min(map(self.rough, setups), key=lambda each: each.excess)

    def rough(self, setup: Setup) -> Estimate:
        priced = self.pricer.rough(setup)
        self.weighed.setdefault(setup, priced)
        return priced
