"""Pricing setups: roughly and quickly from traces of a few layers, or exactly from a trace of them all."""

import dataclasses
import math
from collections.abc import Iterable

from snugtune.machine import heap, host
from snugtune.models.source import ModelSource
from snugtune.ops.formats import bitsandbytes
from snugtune.planner import cache
from snugtune.planner.cost.estimate import Estimate, Figures, blend, estimate, figures_of
from snugtune.planner.problem import Problem
from snugtune.planner.trace.operations import OpCost
from snugtune.planner.trace.tracing import Allocator, Trace, trace
from snugtune.planner.workload import Sample
from snugtune.spec.errors import InputError, SnugtuneError, cause_of
from snugtune.spec.setup import BITSANDBYTES_FORMATS, LAYER_COUNTS, Setup

# Beyond this many operations in a micro-batch, a trace of every layer takes too long to be worth it.
_MOST_OPERATIONS = {"fast": 40_000, "padded": 40_000, "stock": 15_000}
# Beyond this many, a second trace is not worth it for a setup that is within so many layers of a traced one.
_ANCHORED_OPERATIONS, _NEAR_LAYERS = 8000, 4
_DEEP_LAYERS, _MOST_STEP = 24, 4
# The job's settings that change the step's operations.
_TRACED_SETTINGS = {
    "method",
    "rank",
    "expert_rank",
    "targets",
    "freeze_embeddings",
    "lora_dropout",
    "dora",
    "label_smoothing",
    "objective",
    "preference_loss",
    "beta",
}


class UntraceableError(SnugtuneError):
    pass


class Pricer:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.layers = problem, problem.source.layer_count
        self._traces: dict[tuple[Setup, int, bool], Trace] = {}
        self._figures: dict[tuple[Setup, int, bool], Figures] = {}
        self._interpreter_bytes = 0
        # The setups that were traced in full, which then stand for those that differ from them only a little.
        self._anchors: dict[Setup, Setup] = {}
        source, period = problem.source, problem.source.layer_period
        # A rough price needs a layer of each kind, and an exact one needs them in the model's own proportions.
        few = max(map(len, source.shallow.layer_kinds), default=2)
        # Where two kinds take turns, one more layer would leave half of the model out.
        self._rough_depths = self._two_depths(few, range(2 if period == 2 else 1, 1 + _MOST_STEP))
        self._exact_depths = self._two_depths(max(2, period), [period])

    def _two_depths(self, first: int, steps: Iterable[int]) -> list[ModelSource]:
        """To extrapolate from, if the model allows that and it saves anything."""
        names = "".join(target.rpartition(".")[0] for target in self.problem.job.targets or ())
        source = self.problem.source
        for step in () if any(map(str.isdigit, names)) else steps:
            if (first + step) * len(source.layer_kinds) >= self.layers:
                break
            few, more = source.with_depth(first), source.with_depth(first + step)
            if few is not source and more is not source and _size(few, source) < _size(more, source):
                return [few, more]
        return []

    def rough(self, setup: Setup) -> Estimate:
        if not self._rough_depths:
            return self._estimate(self._traced(self.problem.source, setup, quick=True), setup)
        return self._estimate(self._interpolated(setup, quick=True), setup)

    def exact(self, setup: Setup) -> Estimate:
        # An encoder's and a decoder's layers differ, so extrapolating is exact only if they are as many,
        # and are treated alike.
        source = self.problem.source
        is_lopsided = source.is_seq2seq and (
            0 < setup.checkpointed_layers < self.layers or len(set(map(len, source.layer_kinds))) > 1
        )
        # Experts' passing tensors are so large that a few layers peak at another moment than many do.
        most = _MOST_OPERATIONS[setup.path] * (4 if is_lopsided or source.experts else 1)
        rough: Figures = self.rough(setup).figures if self._rough_depths else {"operations": 0}
        to_trace = rough["operations"] - rough.get("spared operations", 0)
        anchor = self._anchor_for(setup) if to_trace > _ANCHORED_OPERATIONS else setup
        if self._exact_depths and to_trace > most:
            figures = self._interpolated(anchor, quick=False)
        else:
            figures = self._traced(source, anchor, quick=False)
        if anchor != setup:
            figures = _moved(figures, self.rough(anchor).figures, rough)
        if self.problem.hardware.kind != "cuda" and (
            setup.quantize in BITSANDBYTES_FORMATS or setup.optimizer == "adamw8bit"
        ):
            # It is a part of the interpreter that the run will hold, and no trace need have imported it.
            bitsandbytes("This setup")
        self._measure_interpreter()
        return self._estimate(figures, setup)

    def _anchor_for(self, setup: Setup) -> Setup:
        """One that is traced already and differs only in a few layers' treatment, or else itself."""
        source = self.problem.source
        # What checkpointing a layer saves depends on its kind and its stack, which a rough price averages.
        is_uniform = source.kinds_of_layer == 1 and not source.is_seq2seq
        counts = {name: getattr(setup, name) for name in (LAYER_COUNTS if is_uniform else LAYER_COUNTS[1:])}
        kind = setup.model_copy(update={name: min(1, count) for name, count in counts.items()})
        anchor = self._anchors.setdefault(kind, setup)
        if any(abs(getattr(anchor, name) - count) > _NEAR_LAYERS for name, count in counts.items()):
            anchor = self._anchors[kind] = setup
        return anchor

    def _estimate(self, figures: Figures, setup: Setup) -> Estimate:
        if not self._interpreter_bytes:
            self._measure_interpreter()
        return estimate(figures, setup, self.problem, self._interpreter_bytes)

    def _measure_interpreter(self) -> None:
        """The libraries, the tokenizer and the data, as this process holds them now."""
        heap.release()
        coarse = math.ceil(host.resident_bytes() / 2**23) * 2**23
        self._interpreter_bytes = coarse + self.problem.unloaded_bytes

    def _interpolated(self, setup: Setup, quick: bool) -> Figures:
        """Between setups that treat all layers alike, which are the ones that extrapolate."""

        def at(checkpointed: int, streamed: int) -> Figures:
            changes = {"checkpointed_layers": checkpointed, "streamed_layers": streamed}
            return self._extrapolated(setup.model_copy(update=changes), quick)

        every, share = self.layers, setup.checkpointed_layers / self.layers
        figures = blend(
            *((weight, at(count, 0)) for weight, count in ((1 - share, 0), (share, every)) if weight)
        )
        if not setup.streamed_layers:
            return figures
        resident, streamed = at(every if share else 0, 0), at(every if share else 0, every)
        share = setup.streamed_layers / every
        figures = blend((1, figures), (share, streamed), (-share, resident))
        # The two buffers are there however few layers pass through them.
        buffers = (1 - share) * streamed["all buffers' bytes"]
        return (
            figures
            | {"buffer bytes": streamed["buffer bytes"]}
            | {
                key: size + buffers
                for key, size in figures.items()
                if key.startswith(("peak:", "part:weights"))
            }
        )

    def _extrapolated(self, setup: Setup, quick: bool) -> Figures:
        whole, depths = self.problem.source, self._rough_depths if quick else self._exact_depths
        few, more = (self._traced(source, setup, quick) for source in depths)
        few_size, more_size, size = (_size(source, whole) for source in (*depths, whole))
        reach = (size - few_size) / (more_size - few_size)
        # How the allocator's blocks fall does not grow in line with anything.
        return blend((1 - reach, few), (reach, more)) | {"slack": max(few["slack"], more["slack"])}

    def _traced(self, source: ModelSource, setup: Setup, quick: bool) -> Figures:
        layers = source.layer_count
        counts = {name: min(getattr(setup, name), layers) for name in LAYER_COUNTS}
        # The allocator's policy changes no operation, and what an engine adds is modelled.
        setup = setup.on_one_device().model_copy(
            update={**counts, "allocator": "reuse", "sampled_rows": 0, "sampling_graphs": False}
        )
        setup = (
            setup
            if setup.streamed_layers
            else setup.model_copy(update={"stream_from": "ram", "stream_experts_only": False})
        )
        if (setup, layers, quick) not in self._figures:
            sample = self.problem.workload.sample(setup, quick)
            if self.layers > _DEEP_LAYERS and sample.is_worth_rehearsing and sample.is_all_alike:
                # One step with the optimizer's state in place then shows as much as two.
                sample = dataclasses.replace(sample, worst=())
            # Layers from disk are traced as those from RAM are, and only hold no pinned memory.
            key = setup.model_copy(update={"stream_from": "ram"}), layers, quick
            traced = self._traces[key] = self._traces.get(key) or self._trace(source, key[0], sample)
            figures = self._figures[setup, layers, quick] = figures_of(traced, sample, setup, self.problem)
            if setup.stream_from == "disk":
                figures["pinned bytes"] -= figures["pinned weight bytes"]
        return self._figures[setup, layers, quick]

    def _trace(self, source: ModelSource, setup: Setup, sample: Sample) -> Trace:
        job, ids = self.problem.job, self.problem.new_token_ids
        batches = [
            None if each is None else each.tolist()
            for each in (sample.typical, *sample.worst, sample.held_out)
        ]
        settings = job.model_dump(include=_TRACED_SETTINGS), setup.model_dump(), len(ids), sample.accumulates
        hardware = self.problem.hardware
        segments: Allocator = "expandable" if hardware.expandable_segments else "fixed"
        allocator = segments if hardware.kind == "cuda" else None
        key = cache.key(
            "traces",
            source.raw,
            source.config.to_dict(),
            source.has_packed_experts,
            settings,
            batches,
            allocator,
        )
        if saved := cache.load(key):
            tallies = {
                name: [(label, OpCost(*work), n) for label, work, n in saved[name]]
                for name in ("micro_batch", "update", "projection")
            }
            return Trace(**(saved | tallies))
        try:
            traced = trace(source, job, setup, sample, ids, allocator)
        except InputError:
            raise
        except Exception as error:
            cause = cause_of(error)
            raise UntraceableError(
                f"The model {source.name} cannot be traced, so its memory and time cannot be predicted ({cause}).",
                "`snugtune train` can still run it, with cautious settings.",
            ) from error
        cache.save(key, vars(traced))
        return traced


def _size(source: ModelSource, whole: ModelSource) -> int:
    """In the layers that count: a mixture's other layers are small beside those with experts."""
    return (source.experts.layers if source.experts else 0) if whole.experts else source.layer_count


def _moved(exact: Figures, before: Figures, after: Figures) -> Figures:
    """By as much as the rough figures differ. Those have fewer phases, so every peak moves as their highest does."""
    peaks = [max(size for key, size in each.items() if key.startswith("peak:")) for each in (before, after)]
    changes = {key: after.get(key, 0) - before.get(key, 0) for key in exact} | {"slack": 0}
    return {
        key: size + (peaks[1] - peaks[0] if key.startswith("peak:") else changes[key])
        for key, size in exact.items()
    }
