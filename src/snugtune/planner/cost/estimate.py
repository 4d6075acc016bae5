"""From a trace to memory and time on a machine, with a named term for whatever a trace cannot see."""

import math
from dataclasses import dataclass, field
from typing import Any

from snugtune.machine.allocator import CUDA_CONTEXT, CUDA_CONTEXT_AT_START, MIB
from snugtune.models.weights.checkpoint import READ_PIECE_BYTES
from snugtune.ops.formats import QUANTIZE_PIECE
from snugtune.planner.cost import sharing, timing
from snugtune.planner.cost.sampling import Sampling, sampling_of
from snugtune.planner.cost.workspaces import cublas_workspace_bytes
from snugtune.planner.problem import Problem
from snugtune.planner.trace.operations import UNKNOWN
from snugtune.planner.trace.timeline import pinned_bytes
from snugtune.planner.trace.tracing import Trace
from snugtune.planner.workload import Sample
from snugtune.spec.setup import DTYPE_BYTES, Setup
from snugtune.step.galore import STEPS_BETWEEN_SVDS

# Named quantities that grow in line with the number of layers, so that traces can be extrapolated.
Figures = dict[str, float]

# Library code and thread buffers that the first step brings into memory, and oneDNN's compiled code.
_FIRST_USE_BYTES, _ONEDNN_CODE_BYTES = 60 * MIB, 60 * MIB
# What Triton takes on the card while it times a kernel, in the check on loading.
_TUNING_BYTES = 256 * MIB
_COMPILER_BYTES = 120 * MIB
# Holes in the C library's heap, beside a fixed allowance. They follow the few largest tensors that come and go,
# so they are a large share of a small step and a small share of a large one. `machine.budget` holds them to this.
HEAP_SLACK_BYTES = 30 * MIB
_HOLES_SHARE, _HOLES_MOST_BYTES, _HOLES_SHARE_BEYOND = 0.18, 80 * MIB, 0.02
# Batches of other lengths cut the caching allocator's blocks otherwise than the traced ones.
_CUDA_SLACK_SHARE = 0.02
# What the driver holds for each traced operation of a graph, outside the allocator. It is a guess.
_GRAPH_NODE_BYTES = 2048
# The graphs' pool can give nothing back when memory is short. With expandable segments, and without.
_POOL_SLACK_SHARE = {True: 0.04, False: 0.16}
CUDA_PROCESS_BYTES = 2000 * MIB
_NCCL_BYTES, _SHARED_CODE_BYTES = 300 * MIB, 170 * MIB
_ENGINE_CODE_BYTES = {"deepspeed": 100 * MIB}
# Of a step's time, for the same tokens.
_FORWARD_SHARE = 0.4
# Evaluation plans its own batches inside this peak, which has room for at least one short answer.
_LEAST_CACHED_TOKENS = 256
LASTING_PARTS = ("weights", "adapters", "optimizer")


@dataclass(frozen=True)
class Estimate:
    setup: Setup
    figures: Figures
    parts: dict[str, int]
    modelled: dict[str, int]
    host_ram_bytes: int
    disk_bytes: int
    spill_bytes: int
    seconds: float
    # Bytes over the device's budget or the host's, whichever is more. It fits unless this is above zero.
    excess: int
    # Under DPO and KTO, before the first step.
    reference_seconds: float = 0.0
    # Under GRPO, the fields of the setup that follow from the room that training leaves.
    sampling: dict[str, Any] = field(default_factory=dict)

    @property
    def fits(self) -> bool:
        return self.excess <= 0

    @property
    def peak_tensor_bytes(self) -> int:
        return sum(self.parts.values()) + sum(
            self.modelled.get(name, 0) for name in ("sampling", "reference")
        )

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values()) + sum(self.modelled.values())


def figures_of(trace: Trace, sample: Sample, setup: Setup, problem: Problem) -> Figures:
    rates, is_gpu, steps = problem.rates, not problem.is_cpu, problem.workload.schedule.steps
    seconds = timing.run_seconds(trace.micro_batch, sample, rates, setup, is_gpu)
    seconds["update"] = steps * timing.plain_seconds(trace.update, rates, is_gpu)
    seconds["svd"] = math.ceil(steps / STEPS_BETWEEN_SVDS) * timing.plain_seconds(
        trace.projection, rates, is_gpu
    )
    groups: dict[str, dict[str, float] | dict[str, int]] = {
        "peak": trace.peaks,
        "part": trace.parts,
        "seconds": seconds,
    }
    return {
        **{f"{group}:{name}": value for group, values in groups.items() for name, value in values.items()},
        **trace.counts,
        **{work.kind: 1 for _, work, _ in trace.micro_batch + trace.update if work.kind.startswith(UNKNOWN)},
        "operations": sum(count for _, _, count in trace.micro_batch),
    }


def blend(*terms: tuple[float, Figures]) -> Figures:
    keys = {key for _, figures in terms for key in figures}
    return {key: sum(weight * figures.get(key, 0) for weight, figures in terms) for key in keys}


def estimate(figures: Figures, setup: Setup, problem: Problem, interpreter_bytes: int) -> Estimate:
    def group(name: str) -> dict[str, float]:
        return {
            key.partition(":")[2]: value
            for key, value in sorted(figures.items())
            if key.startswith(f"{name}:")
        }

    hardware, peak = problem.hardware, round(max(group("peak").values()))
    parts = {name: round(size) for name, size in group("part").items() if size > 0 and name != "activations"}
    # Extrapolated parts can come from another moment than the extrapolated peak.
    for name in ("loss", "gradients", "optimizer"):
        if name in parts:
            parts[name] = max(0, parts[name] - max(0, sum(parts.values()) - peak))
    parts["activations"] = max(0, peak - sum(parts.values()))
    offloaded = 0.0
    if setup.engine != "local":
        shared = sharing.footprint(figures, parts, setup, problem)
        # On a CPU, what is offloaded is still this process's memory.
        offloaded, kept = (0.0, shared.offloaded) if problem.is_cpu else (shared.offloaded, 0.0)
        sizes = shared.parts | {
            "engine": shared.buffers,
            "optimizer": shared.parts.get("optimizer", 0) + kept,
        }
        parts = {name: round(size) for name, size in sizes.items() if size > 0} | {
            "activations": round(sizes.get("activations", 0))
        }
        peak = sum(parts.values())
    passing = peak - sum(parts.get(name, 0) for name in LASTING_PARTS)

    # Loading, sampling and saving happen while no gradient, activation or optimizer state exists.
    model = parts.get("weights", 0) + parts.get("adapters", 0)
    staging = loading_bytes(figures, setup, problem)
    cache = figures["cache numbers"] * DTYPE_BYTES[setup.storage] * _LEAST_CACHED_TOKENS
    sampling = (
        group("peak")["evaluation"] + cache
        if "evaluation" in group("peak") and not setup.shards_weights
        else 0
    )
    first_use = READ_PIECE_BYTES + (setup.mixer == "fla") * _TUNING_BYTES
    outside = max(model + (staging if problem.is_cpu else first_use), sampling)
    modelled = {"loading and sampling": max(0, round(outside) - peak)}
    if hardware.kind == "cuda":
        # Graphs are captured on a stream of their own, which gets its own workspaces.
        parts["activations"] += cublas_workspace_bytes(hardware) * (1 + setup.cuda_graphs)
        frames = len(problem.workload.sample(setup).frames)
        modelled["graphs"] = round(_GRAPH_NODE_BYTES * figures["operations"] * frames)
        share = _CUDA_SLACK_SHARE + setup.cuda_graphs * _POOL_SLACK_SHARE[hardware.expandable_segments]
        modelled["allocator"] = round(max(0, figures["slack"]) + share * passing)
        modelled["CUDA context"] = CUDA_CONTEXT
        if setup.engine != "local":
            # The process that planned the run has looked at every card, and that leaves a context on each.
            modelled["CUDA context"] += _NCCL_BYTES + (CUDA_CONTEXT_AT_START if hardware.device else 0)
    else:
        holes = min(_HOLES_SHARE * passing, _HOLES_MOST_BYTES) if setup.allocator == "reuse" else 0
        modelled["allocator"] = round(HEAP_SLACK_BYTES + holes + _HOLES_SHARE_BEYOND * passing)
        modelled["interpreter"] = interpreter_bytes + first_use_bytes(setup, problem)
        modelled["interpreter"] += _ENGINE_CODE_BYTES.get(setup.engine, 0)
    sampled = Sampling({}, 0, 0.0)
    if problem.job.objective == "grpo":
        # The reference model of a KL term is a copy of the adapter.
        modelled["reference"] = parts.get("adapters", 0) * bool(problem.job.beta)
        taken = sum(parts.values()) - passing + sum(modelled.values())
        reading = max(0, group("peak")["evaluation"] - model)
        sampled = sampling_of(figures, setup, problem, reading, passing, hardware.memory_bytes - taken)
        modelled["sampling"] = max(0, sampled.bytes - passing - modelled["loading and sampling"])
    peak_bytes = sum(parts.values()) + sum(modelled.values())
    host_ram = (
        round(CUDA_PROCESS_BYTES + staging + figures["pinned bytes"] + offloaded)
        if hardware.kind == "cuda"
        else peak_bytes
    )
    if setup.engine != "local":
        # The libraries' code is in RAM once, and the process that started the ranks stays.
        starter = _SHARED_CODE_BYTES if problem.torchrun_ranks else interpreter_bytes
        host_ram = starter + problem.local_processes * (host_ram - _SHARED_CODE_BYTES)

    seconds = group("seconds")
    if setup.engine != "local":
        exchange = sharing.exchange_seconds(figures, setup, problem)
        seconds |= {"update": exchange["update"], "host": seconds["host"] + exchange["host"]}
        # A CPU's cores do the sending themselves.
        seconds["device" if problem.is_cpu else "transfer"] += exchange["transfer"]
    device_seconds = seconds["device"] + (seconds["lean"] if setup.allocator == "lean" else 0)
    elapsed = timing.elapsed(seconds["host"], device_seconds, seconds["transfer"], not problem.is_cpu)
    # Memory is slow the first time that it is touched.
    if not problem.workload.sample(setup).is_worth_rehearsing:
        elapsed += (peak - model) * problem.rates.extra_seconds.get("page fault", 0)
    elapsed, reference_seconds = _with_feedback(elapsed, problem)
    if checks := problem.checks:
        assert problem.workload.held_out is not None
        checked = problem.workload.held_out[checks.rows, 0].sum() * (
            (problem.workload.schedule.steps - 1) // checks.every
        )
        elapsed *= 1 + _FORWARD_SHARE * float(checked) / problem.workload.tokens
    saved_bytes = 4 if problem.job.method == "lora" else DTYPE_BYTES[setup.storage]
    return Estimate(
        setup=setup,
        figures=figures,
        parts=parts,
        modelled={name: size for name, size in modelled.items() if size},
        host_ram_bytes=host_ram,
        disk_bytes=round(figures["saved numbers"] * saved_bytes) + 32 * MIB,
        spill_bytes=round(figures["streamed bytes"]) * is_spilled(setup, problem),
        seconds=elapsed + seconds["update"] + seconds["svd"] + sampled.seconds,
        reference_seconds=reference_seconds,
        sampling=sampled.choices,
        excess=max(peak_bytes - hardware.memory_bytes, host_ram - (hardware.ram_bytes or 2**62)),
    )


def _with_feedback(seconds: float, problem: Problem) -> tuple[float, float]:
    """The steps' seconds with the passes that an objective adds to them, and those of its reference before them."""
    job, schedule = problem.job, problem.workload.schedule
    first_epoch = (
        _FORWARD_SHARE * seconds * min(1, math.ceil(schedule.examples / schedule.batch_size) / schedule.steps)
    )
    if job.objective == "grpo":
        total, _, answers = problem.workload.sizes.sum(0).tolist()
        # The trace has a prompt for each answer, where a group shares one.
        shared = (answers + (total - answers) / schedule.copies) / total
        return seconds * shared * (1 + _FORWARD_SHARE * bool(job.beta)), 0.0
    if job.objective == "kto":
        # Every row is also read with an answer that is not its own.
        return seconds * (1 + _FORWARD_SHARE), 2 * first_epoch
    return seconds, first_epoch * (job.objective == "dpo")


def first_use_bytes(setup: Setup, problem: Problem) -> int:
    uses_onednn = problem.is_cpu and (setup.matmul == "onednn" or setup.dtype == "bf16")
    # Experts bring so many shapes that both of its caches fill.
    caches = uses_onednn * (2 if problem.source.experts else 1)
    return _FIRST_USE_BYTES + caches * _ONEDNN_CODE_BYTES + setup.compile * _COMPILER_BYTES


def loading_bytes(figures: Figures, setup: Setup, problem: Problem) -> int:
    """Host memory that loading holds beside the loaded weights."""
    saved_bytes = DTYPE_BYTES[problem.source.saved_dtype]
    passing = 2 * READ_PIECE_BYTES
    if setup.quantize != "none":
        passing = round(figures["largest weight numbers"] * (saved_bytes + 2)) + 32 * QUANTIZE_PIECE
    if not setup.streamed_layers or setup.stream_from == "ram":
        return passing
    buffer = round(figures.get("buffer bytes", 0))
    # Two pinned buffers for a card, and the layer that is on its way into a copy on disk.
    return passing + (0 if problem.is_cpu else 2 * pinned_bytes(buffer)) + is_spilled(setup, problem) * buffer


def is_spilled(setup: Setup, problem: Problem) -> bool:
    """Whether the streamed layers are quantized here, and so are read from a file of our own."""
    is_made_here = setup.quantize not in ("none", problem.source.saved_quantization)
    return bool(setup.streamed_layers) and setup.stream_from == "disk" and is_made_here
