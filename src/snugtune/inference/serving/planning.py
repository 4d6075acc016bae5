"""Planning to use a model: its precision, where its layers lie, and how large its batches are."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from snugtune.data.packing import Ints
from snugtune.data.schedule import Schedule
from snugtune.inference.generation.generate import Batching
from snugtune.inference.serving.footprint import Demand, Footprint
from snugtune.inference.serving.graphing import share_of_launches
from snugtune.inference.serving.placement import Needs, place
from snugtune.inference.serving.placing import Placement
from snugtune.machine import heap, host
from snugtune.machine.allocator import CUDA_CONTEXT, MIB
from snugtune.models.source import ModelSource
from snugtune.ops.stream import PINNED_EXCESS
from snugtune.planner.cost import estimate
from snugtune.planner.cost.workspaces import cublas_workspace_bytes, pool_bytes
from snugtune.planner.problem import Problem
from snugtune.planner.search.limits import why_not
from snugtune.planner.search.variants import matmul_rate, usable_dtypes, variants
from snugtune.planner.trace.recorder import forget_operations
from snugtune.planner.workload import Workload
from snugtune.spec.errors import InputError
from snugtune.spec.hardware import Hardware, Rates
from snugtune.spec.job import Job
from snugtune.spec.setup import DTYPE_BYTES, Setup

# On a CPU and on a GPU. Larger batches gain little more.
_MOST_ROWS, _MOST_TOKENS = {True: 48, False: 256}, {True: 1024, False: 16384}
# A CPU's caches may be as large as its weights, or this large, however many rows there are to answer.
_ORDINARY_CACHE_BYTES = 256 * MIB
_CHUNK_LOGITS, _TILE = 2**23, 512
# Holes between the tensors that come and go, in either allocator.
_HOLES_SHARE = 0.25
_LAUNCHES_PER_LAYER = 120
# Graphs must at least take a step down to this share of its time.
_WORTH_GRAPHS = 0.7


@dataclass(frozen=True)
class Serving:
    """Every figure in it is predicted."""

    setup: Setup
    placement: Placement
    batching: Batching
    devices: tuple[Hardware, ...]
    # All that each device must hold.
    peak_bytes: tuple[int, ...]
    # For a pass through the layers, whatever its size, and for each token in it.
    pass_seconds: float
    token_seconds: float

    @property
    def fits(self) -> bool:
        return all(
            peak <= each.memory_bytes for peak, each in zip(self.peak_bytes, self.devices, strict=True)
        )

    def answering_seconds(self, prompts: Ints, answer_tokens: int, limit: int, beams: int) -> float:
        """If one answer in each batch goes on to the limit."""
        batches = len(list(self.batching.groups(prompts, limit, beams)))
        return (
            batches * limit * self.pass_seconds + (prompts.sum() + beams * answer_tokens) * self.token_seconds
        )


@dataclass(frozen=True)
class Deployment:
    """The machine, as far as using a model goes."""

    devices: tuple[Hardware, ...]
    rates: Rates
    pins: dict[str, Any]
    # The storage type of the run that has just ended. It may round the weights, but is preferred to streaming them.
    run_storage: str | None = None
    # Whether this process has already run a model, and so holds what first use brings in.
    is_warm: bool = False


def plan_serving(
    source: ModelSource, job: Job, new_token_ids: tuple[int, ...], demand: Demand, deployment: Deployment
) -> Serving:
    """The quickest way that fits, or else the leanest."""
    if deployment.pins.get("cuda_graphs"):
        deployment = replace(deployment, pins={"streamed_layers": 0} | deployment.pins)
    pins = {
        key: value for key, value in deployment.pins.items() if key not in ("streamed_layers", "stream_from")
    }
    pins |= {"engine": "local", "adapter_storage": "fp32"}
    # Nothing is trained, so the limits are those of frozen weights.
    frozen = {
        "method": "lora",
        "optimizer": "adamw",
        "max_length": max(demand.longest_input, demand.widest_cache),
    }
    workload = Workload(np.array([[demand.longest_input, 0, 1]]), Schedule(1, 1, 1, 0))
    problem = Problem(
        job.model_copy(update=frozen), source, workload, deployment.devices[0], deployment.rates, pins
    )
    found, _ = variants(problem, usable_dtypes(problem)[:1])
    options: list[tuple[float, Serving]] = []
    for departure, start in found:
        is_placed = any(each.fits and not each.placement.streamed for _, each in options)
        if departure > found[0].departure and (is_placed or start.storage != deployment.run_storage):
            continue
        footprint = Footprint(source, job, start, new_token_ids, problem.hardware.kind == "cuda")
        for setup, batching in _rungs(start, footprint, demand, problem):
            serving = _placed(
                footprint.needs(demand, setup, batching), setup, batching, footprint, problem, deployment
            )
            serving = _graphed(serving, demand, footprint, problem)
            passes = math.ceil(demand.scored[:, 0].sum() / setup.micro_batch_tokens)
            seconds = passes * serving.pass_seconds
            options.append(
                (seconds + serving.answering_seconds(demand.prompts, 0, demand.limit, demand.beams), serving)
            )
            if serving.fits and serving.placement.streamed <= deployment.pins.get("streamed_layers", 0):
                break
        if len(options) == 1 and serving.fits:
            break
    forget_operations()
    if fitting := [option for option in options if option[1].fits]:
        return min(fitting, key=lambda option: option[0])[1]
    leanest = min((serving for _, serving in options), key=lambda serving: serving.peak_bytes[0])
    if leanest.setup.matmul == "onednn" and "matmul" not in pins:
        # Its compiled code takes memory too.
        plain = replace(deployment, pins=deployment.pins | {"matmul": "torch"})
        return plan_serving(source, job, new_token_ids, demand, plain)
    return leanest


def _rungs(
    start: Setup, footprint: Footprint, demand: Demand, problem: Problem
) -> Iterator[tuple[Setup, Batching]]:
    """Each has half of the one before, down to one example at a time."""
    rows, tokens = _MOST_ROWS[problem.is_cpu], _MOST_TOKENS[problem.is_cpu]
    cached = min(rows, len(demand.prompts) * demand.beams) * demand.widest_cache
    if problem.is_cpu:
        cached = min(
            cached, max(_ORDINARY_CACHE_BYTES, footprint.weight_bytes) // footprint.cache_bytes_per_token
        )
    tokens = min(tokens, int(max(demand.scored[:, 0].sum(), demand.prompts.sum())))
    chunk = min(
        max(64, _CHUNK_LOGITS // problem.source.facts.vocab_size), int(demand.scored[:, 2].sum()) or 1
    )
    while True:
        is_tiled = start.path != "stock" and demand.longest_input > max(tokens, 2 * _TILE)
        sizes = {"micro_batch_tokens": tokens, "loss_chunk": chunk, "feed_forward_tile": _TILE * is_tiled}
        yield start.model_copy(update=sizes), Batching(rows, cached)
        if tokens <= demand.longest_input and cached <= demand.widest_cache and chunk <= 32:
            return
        rows, cached, tokens, chunk = (
            -(-rows // 2),
            cached // 2,
            -(-tokens // 2),
            max(min(chunk, 32), chunk // 2),
        )


def _placed(
    needs: Needs,
    setup: Setup,
    batching: Batching,
    footprint: Footprint,
    problem: Problem,
    deployment: Deployment,
) -> Serving:
    first = deployment.devices[0]
    counts = {"weight numbers": footprint.numbers, "largest weight numbers": footprint.largest_numbers}
    staging = estimate.loading_bytes(dict(counts), setup, problem)
    passing = round((1 + _HOLES_SHARE) * needs.passing)
    if first.kind == "cuda":
        overhead = CUDA_CONTEXT + cublas_workspace_bytes(first) + estimate.HEAP_SLACK_BYTES
    else:
        heap.release()
        overhead = host.resident_bytes() + estimate.HEAP_SLACK_BYTES
        overhead += 0 if deployment.is_warm else estimate.first_use_bytes(setup, problem)
        passing = max(passing, staging)
    rooms = [device.memory_bytes - overhead for device in deployment.devices]
    placement, loads = place(
        Needs(needs.layers, needs.outside, passing), rooms, deployment.pins.get("streamed_layers")
    )

    streamed = sum(layer.streamed for layer in needs.layers[: placement.streamed])
    has_ram = PINNED_EXCESS * streamed + staging + estimate.CUDA_PROCESS_BYTES <= (
        first.ram_bytes or math.inf
    )
    stream_from = (
        deployment.pins.get("stream_from", "ram" if has_ram else "disk") if first.kind == "cuda" else "disk"
    )
    setup = setup.model_copy(update={"streamed_layers": placement.streamed, "stream_from": stream_from})
    return Serving(
        setup,
        placement,
        batching,
        deployment.devices,
        tuple(load and load + overhead for load in loads),
        _pass_seconds(setup, footprint, streamed, problem),
        2
        * footprint.active_numbers
        / (2 if problem.source.is_seq2seq else 1)
        / matmul_rate(setup.dtype, problem),
    )


def _graphed(serving: Serving, demand: Demand, footprint: Footprint, problem: Problem) -> Serving:
    """With decoding steps replayed as CUDA graphs, if that is pinned, or is quicker and fits."""
    setup, pinned = serving.setup.model_copy(update={"cuda_graphs": True}), problem.pins.get("cuda_graphs")
    if pinned is False or not len(demand.prompts):
        return serving
    if reason := why_not(setup, problem) or any(serving.peak_bytes[1:]) * "CUDA graphs need one card":
        if pinned:
            raise InputError(f"That setup cannot run: {reason}.", "Leave out: --set cuda_graphs=true")
        return serving
    rows = demand.beams * max(map(len, serving.batching.groups(demand.prompts, demand.limit, demand.beams)))
    peak = serving.peak_bytes[0] + pool_bytes(rows, footprint.largest_numbers, setup, problem)
    seconds = _pass_seconds(setup, footprint, 0, problem, share_of_launches(demand.limit))
    graphed = replace(serving, setup=setup, peak_bytes=(peak, *serving.peak_bytes[1:]), pass_seconds=seconds)
    return graphed if pinned or (graphed.fits and seconds < _WORTH_GRAPHS * serving.pass_seconds) else serving


def _pass_seconds(
    setup: Setup, footprint: Footprint, streamed_bytes: int, problem: Problem, launched_share: float = 1
) -> float:
    """Modelled: every weight is read, and one that is cast or dequantized is written and read again."""
    rates, is_converted = problem.rates, setup.quantize != "none" or setup.storage != setup.dtype
    moved = footprint.weight_bytes + 2 * is_converted * footprint.numbers * DTYPE_BYTES[setup.dtype]
    launches = launched_share * problem.source.layer_count * _LAUNCHES_PER_LAYER
    seconds = moved / rates.memory_bytes + launches * rates.launch_seconds
    seconds += (setup.quantize == "nf4") * footprint.numbers * rates.extra_seconds.get("dequantize", 0)
    seconds += streamed_bytes / (rates.disk_bytes if setup.stream_from == "disk" else rates.link_bytes)
    # An encoder, which is about half of its model, runs once for a whole answer.
    return seconds / (2 if problem.source.is_seq2seq else 1)
