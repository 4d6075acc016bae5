"""Finding the fastest setup that fits, and giving up exactness only where the rule for `auto` allows it."""

import bisect
from collections.abc import Iterator
from typing import Any

from snugtune.planner.estimate import Estimate
from snugtune.planner.ladder import rungs
from snugtune.planner.limits import why_not
from snugtune.planner.pricing import Pricer
from snugtune.planner.problem import Problem
from snugtune.planner.variants import Variant, usable_dtypes, variants
from snugtune.spec.errors import InputError
from snugtune.spec.setup import Dtype, Setup

# A more exact variant is taken unless it is this many times slower.
_PRICE_OF_EXACTNESS = 2
# On a CPU, bf16's rounding is accepted for at least this gain.
WORTH_ROUNDING_SECONDS, _WORTH_ROUNDING_SHARE = 60, 0.1
_MOST_CORRECTIONS = 4


class Search:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.pricer = problem, Pricer(problem)
        # The setups that were weighed, for the explanation.
        self.weighed: dict[Setup, Estimate] = {}
        for name in ("checkpointed_layers", "streamed_layers"):
            if problem.pins.get(name, 0) > self.pricer.layers:
                raise InputError(
                    f"--set {name}={problem.pins[name]} is more than the model's {self.pricer.layers} layers.",
                    f"Use --set {name}={self.pricer.layers} for all of them.",
                )
        self.variants, self.refused = variants(problem, self._dtypes())

    def best(self) -> Estimate:
        """Traced in full. If nothing fits, the setup that comes nearest."""
        found: list[tuple[Variant, Estimate]] = []
        unhindered = self._rough(rungs(self.variants[0].setup, self.problem)[0]).seconds
        for departure in sorted({variant.departure for variant in self._promising()}):
            for variant in (each for each in self._promising() if each.departure == departure):
                if (fitted := self._fit(variant.setup)) and (checked := self._checked(variant.setup, fitted)):
                    found.append((variant, checked))
                    if checked.seconds <= 1.02 * unhindered:
                        break
            if found and min(each.seconds for _, each in found) <= _PRICE_OF_EXACTNESS * unhindered:
                break
        if not found:
            return self.pricer.exact(self.leanest().setup)
        limit = _PRICE_OF_EXACTNESS * min(each.seconds for _, each in found)
        allowed = [
            (variant.departure, each.seconds, each) for variant, each in found if each.seconds <= limit
        ]
        return min(allowed, key=lambda entry: entry[:2])[2]

    def leanest(self) -> Estimate:
        """The first setup that fits when speed is no object, or else the one that comes nearest."""
        tried = []
        for variant in self._promising():
            tried.append(self._leanest_of(variant.setup))
            if tried[-1].fits:
                break
        return min(tried, key=lambda each: each.excess)

    def _dtypes(self) -> list[Dtype]:
        """Decided with no budget in view, so that a tight and a loose one round alike."""
        dtypes = usable_dtypes(self.problem)
        if len(dtypes) == 1 or not self.problem.is_cpu:
            # A GPU turns to fp32 only for what fp16 rules out.
            return dtypes if dtypes[0] == "fp32" or self.problem.job.method != "lora" else dtypes[:1]
        try:
            starts = [variants(self.problem, [dtype])[0][0].setup for dtype in dtypes]
        except InputError:
            return dtypes
        exact, rounded = (self._rough(rungs(start, self.problem)[0]).seconds for start in starts)
        is_worth_it = exact - rounded > max(WORTH_ROUNDING_SECONDS, _WORTH_ROUNDING_SHARE * exact)
        return dtypes[1:] if is_worth_it else dtypes

    def _promising(self) -> list[Variant]:
        """A smaller optimizer is no help where its state is a sliver of the budget."""
        first = self.variants[0].setup
        state = 8 * self._rough(rungs(first, self.problem)[0]).figures["trained numbers"]
        is_sliver = state < 0.05 * self.problem.hardware.memory_bytes
        return [each for each in self.variants if each.setup.optimizer == first.optimizer or not is_sliver]

    def _fit(self, start: Setup, correction: int = 0) -> Estimate | None:
        """The fastest rough estimate of one variant that fits, with `correction` bytes added to each."""
        best: Estimate | None = None
        for number, rung in enumerate(rungs(start, self.problem)):
            if number == 1 and best is None and self._leanest_of(start).excess + correction > 0:
                return None
            options = [self._settle(each, correction) for each in self._placements(rung)]
            fastest = min(filter(None, options), key=lambda each: each.seconds, default=None)
            if fastest is None:
                continue
            is_gain = best is None or fastest.seconds < best.seconds
            best = fastest if is_gain else best
            is_unhindered = fastest.setup == rung
            # Time falls along the ladder while leaner rungs spare checkpointing or streaming, and then rises.
            if is_unhindered or (not is_gain and not fastest.setup.streamed_layers):
                break
        return best

    def _placements(self, rung: Setup) -> Iterator[Setup]:
        yield rung
        other: dict[str, Any] = {"allocator": "lean"} if self.problem.is_cpu else {"stream_from": "disk"}
        if not other.keys() & self.problem.pins.keys() and (
            self.problem.is_cpu or self.problem.hardware.ram_bytes
        ):
            yield rung.model_copy(update=other)

    def _settle(self, rung: Setup, correction: int) -> Estimate | None:
        """The fewest checkpointed layers that fit, and if all are too few, the fewest streamed ones."""
        setup, counts = rung, range(self.pricer.layers + 1)

        def fits(candidate: Setup) -> bool:
            priced = self.pricer.rough(candidate)
            return priced.peak_bytes + correction <= self.problem.hardware.memory_bytes

        for name in ("checkpointed_layers", "streamed_layers"):
            most = setup.model_copy(update={name: counts[-1]})
            if name in self.problem.pins or why_not(most, self.problem):
                continue
            if why_not(setup, self.problem) is None and fits(setup):
                break
            self._rough(setup)
            if not fits(most):
                setup = most
                continue
            fewest = bisect.bisect_left(
                counts, True, lo=1, key=lambda n: fits(most.model_copy(update={name: n}))
            )  # noqa: B023
            setup = most.model_copy(update={name: fewest})
            break
        priced = self._rough(setup)
        has_ram = priced.host_ram_bytes <= (self.problem.hardware.ram_bytes or 2**62) or self.problem.is_cpu
        return priced if fits(setup) and has_ram else None

    def _leanest_of(self, start: Setup) -> Estimate:
        ladder, tried = rungs(start, self.problem), []
        # Offloading, the last rung, can take more RAM than there is.
        for rung in (
            ladder[-2:] if ladder[-1].offload_checkpoints and self.problem.hardware.ram_bytes else ladder[-1:]
        ):
            for setup in self._placements(rung):
                for name in ("checkpointed_layers", "streamed_layers"):
                    most = setup.model_copy(update={name: self.pricer.layers})
                    if name not in self.problem.pins and not why_not(most, self.problem):
                        setup = most
                        tried.append(self._rough(setup))
                tried.append(self._rough(setup))
        return min(tried, key=lambda each: each.excess)

    def _checked(self, start: Setup, rough: Estimate) -> Estimate | None:
        """Traces every layer, and searches again with the rough estimate's error allowed for."""
        best: Estimate | None = None
        seen: set[Setup] = set()
        candidate: Estimate | None = rough
        while candidate is not None and candidate.setup not in seen and len(seen) < _MOST_CORRECTIONS:
            seen.add(candidate.setup)
            exact = self.weighed[candidate.setup] = self.pricer.exact(candidate.setup)
            if exact.fits and (best is None or exact.seconds < best.seconds):
                best = exact
            # Each miss widens the allowance, so that the search ends on the safe side.
            widening = 0 if best else (len(seen) - 1) * exact.excess
            candidate = self._fit(
                start, exact.peak_bytes - self.pricer.rough(exact.setup).peak_bytes + widening
            )
            if best and candidate and candidate.seconds > 0.98 * self.pricer.rough(best.setup).seconds:
                break
        if best is None and (leanest := self.pricer.exact(self._leanest_of(start).setup)).fits:
            return leanest
        return best

    def _rough(self, setup: Setup) -> Estimate:
        priced = self.pricer.rough(setup)
        self.weighed.setdefault(setup, priced)
        return priced
