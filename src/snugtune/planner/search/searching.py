"""Finding the fastest setup that fits, and giving up exactness only where the rule for `auto` allows it."""

import math
from functools import cached_property
from typing import NamedTuple

from snugtune.planner.cost.estimate import Estimate
from snugtune.planner.cost.pricing import Pricer
from snugtune.planner.problem import Problem
from snugtune.planner.search.fitting import NOTICEABLE, Fitter
from snugtune.planner.search.ladder import rungs
from snugtune.planner.search.variants import VARIANT_FIELDS, Variant, usable_dtypes, variants
from snugtune.spec.errors import InputError
from snugtune.spec.plan import Rejected
from snugtune.spec.setup import DTYPE_BYTES, LAYER_COUNTS, Dtype, Setup
from snugtune.spec.units import format_size

# A more exact variant is taken unless it is this many times slower.
_PRICE_OF_EXACTNESS = 2
# On a CPU, bf16's rounding is accepted for at least this gain.
WORTH_ROUNDING_SECONDS, _WORTH_ROUNDING_SHARE = 60, 0.1
_MOST_CORRECTIONS = 3
# A large model's products gain little from more.
_AMPLE_TOKENS = 2048
_LEAST_STATE_BYTES = {"adamw": 4, "adamw8bit": 2, "adafactor": 0}


class Candidate(NamedTuple):
    departure: int
    estimate: Estimate
    start: Setup


def ranked(found: list[Candidate]) -> list[Candidate]:
    """The most exact that is not over twice as slow as the quickest comes first."""
    limit = _PRICE_OF_EXACTNESS * min((each.estimate.seconds for each in found), default=0)
    return sorted(
        found, key=lambda each: (each.estimate.seconds > limit, each.departure, each.estimate.seconds)
    )


def _is_better(rival: Estimate, best: Estimate, share: float) -> bool:
    """If it takes under this share of the time, or about as long without streaming."""
    is_steadier = best.setup.streamed_layers and not rival.setup.streamed_layers
    return rival.seconds < (NOTICEABLE if is_steadier else share) * best.seconds


def _state_bytes(setup: Setup) -> int:
    """For each number of an adapter, with its gradient and the optimizer's state."""
    size = DTYPE_BYTES[setup.adapter_storage]
    return 2 * size + (2 * size if setup.optimizer == "adamw" else _LEAST_STATE_BYTES[setup.optimizer])


class Search:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.pricer = problem, Pricer(problem)
        # The setups that were weighed, for the explanation.
        self.weighed: dict[Setup, Estimate] = {}
        self._fitter = Fitter(problem, self.pricer, self.weighed)
        # Those of them that were traced in full, and the variants of which none fitted then.
        self.confirmed: dict[Setup, Estimate] = {}
        self.missed: set[Setup] = set()
        # The variants that were not tried, since a candidate was good enough.
        self._spared: list[Setup] = []
        for name in LAYER_COUNTS:
            if problem.pins.get(name, 0) > self.pricer.layers:
                raise InputError(
                    f"--set {name}={problem.pins[name]} is more than the model's {self.pricer.layers} layers.",
                    f"Use --set {name}={self.pricer.layers} for all of them.",
                )
        self.variants, self.refused = variants(problem, self._dtypes())

    def best(self) -> Estimate:
        """Traced in full. If nothing fits, the setup that comes nearest."""
        checked = (self._checked(each.start, each.estimate) for each in self.candidates)
        return next(filter(None, checked), None) or self._next_best() or self._exact(self.leanest().setup)

    def variant_of(self, setup: Setup) -> Setup:
        """The variant that a setup came from."""
        starts = (each.setup for each in self.variants)
        return next(
            (each for each in starts if not each.differences(setup).keys() & set(VARIANT_FIELDS)), setup
        )

    def in_nf4(self, setup: Setup) -> Estimate | None:
        """Roughly, the best that a setup's variant does with its frozen weights in NF4, if that can run and fits."""
        fields = {name: getattr(setup, name) for name in VARIANT_FIELDS} | {"quantize": "nf4"}
        starts = (each.setup for each in self.variants if fields.items() <= dict(each.setup).items())
        if (start := next(starts, None)) is None:
            return None
        # One size of micro-batch and the leanest, since searching the ladder would double the time of the plan.
        ladder, tokens = rungs(start, self.problem), max(_AMPLE_TOKENS, self.problem.workload.longest_example)
        usual = next((each for each in ladder if each.micro_batch_tokens <= tokens), ladder[-1])
        tries = (
            (rung, counts) for counts in (LAYER_COUNTS[:1], LAYER_COUNTS) for rung in (usual, ladder[-1])
        )
        return next(filter(None, (self._fitter.settle(rung, counts, 0) for rung, counts in tries)), None)

    def _next_best(self) -> Estimate | None:
        """After every candidate has missed, the most exact that fits of the variants that they had spared."""
        for start in self._spared:
            # The allocator's share of the error is partly luck, so only the least of it is counted on.
            error = min(map(self.rough_error, self.confirmed))
            has_room = self._fitter.leanest_of(start).peak_bytes + error <= self.problem.hardware.memory_bytes
            if (
                has_room
                and (fitted := self._fitter.fit(start, error))
                and (checked := self._checked(start, fitted))
            ):
                return checked
            self.missed.add(start)
        return None

    def rough_error(self, setup: Setup) -> int:
        """The bytes by which a confirmed setup's full trace was over its rough price."""
        return self.confirmed[setup].peak_bytes - self.pricer.rough(setup).peak_bytes

    @cached_property
    def candidates(self) -> list[Candidate]:
        """By rough estimates, the best first."""
        unhindered = self._fitter.rough(rungs(self.variants[0].setup, self.problem)[0])
        found: list[Candidate] = []
        promising, put_off = self._promising(), []
        for place, (departure, start) in enumerate(promising):
            # Nothing is quicker than the unhindered setup, so at this point no less exact variant can win.
            quickest = min((each.estimate.seconds for each in found), default=math.inf)
            is_less_exact = bool(found) and departure > found[-1].departure
            if quickest <= (_PRICE_OF_EXACTNESS if is_less_exact else NOTICEABLE) * unhindered.seconds:
                self._spared += [each.setup for each in promising[place:]]
                break
            if self._plain_form(start) != start:
                put_off.append(Variant(departure, start))
            elif self._could_hold_weights(start, unhindered) and (fitted := self._fitter.fit(start)):
                found.append(Candidate(departure, fitted, start))
        for departure, start in put_off:
            if not self._could_win(Variant(departure, start), unhindered, found):
                self._spared.append(start)
            elif fitted := self._fitter.fit(start):
                found.append(Candidate(departure, fitted, start))
        self._spared.sort(key=[each.setup for each in promising].index)
        return ranked([each for each in found if not self._rounds_for_little(each, found)])

    def _rounds_for_little(self, candidate: Candidate, found: list[Candidate]) -> bool:
        """On a CPU, so that a tight budget gives a short run the losses of a loose one."""
        return self.problem.is_cpu and any(
            other.departure < candidate.departure
            and other.start.differences(candidate.start).keys() & set(VARIANT_FIELDS) <= {"dtype", "storage"}
            and other.estimate.seconds < candidate.estimate.seconds + WORTH_ROUNDING_SECONDS
            for other in found
        )

    def leanest(self) -> Estimate:
        """The setup that needs least, when neither speed nor exactness is an object."""
        # Unquantized layers alone stream from disk, and an update during backward needs a whole step at once.
        extremes = {
            (each.quantize == "none", each.update_in_backward, each.arrangement): each
            for _, each in self._promising()
        }
        if self.problem.hardware.ram_bytes is None and len({kind[0] for kind in extremes}) > 1:
            extremes = {kind: each for kind, each in extremes.items() if not kind[0]}
        return min(map(self._fitter.leanest_of, extremes.values()), key=lambda each: each.excess)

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
        exact, rounded = (self._fitter.rough(rungs(start, self.problem)[0]).seconds for start in starts)
        is_worth_it = exact - rounded > max(WORTH_ROUNDING_SECONDS, _WORTH_ROUNDING_SHARE * exact)
        return dtypes[1:] if is_worth_it else dtypes

    def _promising(self) -> list[Variant]:
        """A smaller optimizer or narrower adapters are no help where that state is a sliver of the budget."""
        first = self.variants[0].setup
        state = 8 * self._fitter.rough(rungs(first, self.problem)[0]).figures["trained numbers"]
        is_sliver = state < 0.05 * self.problem.hardware.memory_bytes
        return [
            each
            for each in self.variants
            if not (is_sliver and each.setup.differences(first).keys() & {"optimizer", "adapter_storage"})
        ]

    def _plain_form(self, start: Setup) -> Setup:
        """Of a LoRA variant that only has a smaller optimizer or narrower adapters. Otherwise itself."""
        first = self.variants[0].setup
        plain = start.model_copy(
            update={"optimizer": first.optimizer, "adapter_storage": first.adapter_storage}
        )
        is_variant = self.problem.job.method == "lora" and any(each.setup == plain for each in self.variants)
        return plain if is_variant else start

    def _could_win(self, variant: Variant, traced: Estimate, found: list[Candidate]) -> bool:
        """A bound from the traces that its plain form has made, given all the memory that it could spare."""
        plain = self._plain_form(variant.setup)
        spared = traced.figures["trained numbers"] * (_state_bytes(plain) - _state_bytes(variant.setup))
        if (best := self._fitter.fit(plain, -round(spared))) is None:
            return False
        hoped = Candidate(variant.departure, best, variant.setup)
        return ranked([*found, hoped])[0] is hoped

    def _could_hold_weights(self, start: Setup, traced: Estimate) -> bool:
        """A bound that spares tracing the many hopeless ways to train every weight."""
        if self.problem.job.method == "lora" or start.shards_state:
            return True
        size, figures = DTYPE_BYTES[start.storage], traced.figures
        state = _LEAST_STATE_BYTES[start.optimizer] if self.problem.job.method == "full" else 0
        per_trained = state + (0 if start.update_in_backward else size)
        least = figures["weight numbers"] * size + figures["trained numbers"] * per_trained
        if least > self.problem.hardware.memory_bytes:
            reason = f"needs {format_size(least)} for weights, gradients and optimizer state alone"
            self.refused.append(Rejected(setup=start, reason=reason))
        return least <= self.problem.hardware.memory_bytes

    def _checked(self, start: Setup, rough: Estimate) -> Estimate | None:
        """Traces every layer, and searches again with the rough estimate's error allowed for."""
        best: Estimate | None = None
        seen: set[Setup] = set()
        candidate: Estimate | None = rough
        while candidate is not None and candidate.setup not in seen and len(seen) < _MOST_CORRECTIONS:
            seen.add(candidate.setup)
            exact = self._exact(candidate.setup)
            if exact.fits and (best is None or _is_better(exact, best, 1)):
                best = exact
            # Each miss widens the allowance, so that the search ends on the safe side.
            widening = 0 if best else (len(seen) - 1) * exact.excess
            candidate = self._fitter.fit(start, self.rough_error(exact.setup) + widening)
            if best and candidate and not _is_better(candidate, self.pricer.rough(best.setup), 0.98):
                break
        if best is None and (leanest := self._exact(self._fitter.leanest_of(start).setup)).fits:
            return leanest
        if best is None:
            self.missed.add(start)
        return best

    def _exact(self, setup: Setup) -> Estimate:
        priced = self.weighed[setup] = self.confirmed[setup] = self.pricer.exact(setup)
        return priced
