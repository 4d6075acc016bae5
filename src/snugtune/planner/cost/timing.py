"""From traced work to seconds, on a machine with given rates."""

from __future__ import annotations

from typing import TYPE_CHECKING

from snugtune.planner.trace.operations import OpCost
from snugtune.planner.trace.recurrences import VIEW_SHARE
from snugtune.spec.hardware import Rates
from snugtune.spec.setup import Setup

if TYPE_CHECKING:
    from snugtune.planner.trace.tracing import Tally
    from snugtune.planner.workload import Sample

_LEAST_KERNEL_SECONDS = 3e-6
# Shares of the matmul rate. Flash attention's is from its paper; the others are rough.
_SHARE_OF_MATMUL = {"flash": 0.7, "efficient": 0.3, "batched matmul": 0.6, "fla": 0.2, "c attention": 0.55}
_SVD_SHARE_OF_FP32 = {True: 0.1, False: 0.3}
# Of the bytes that a step allocates, those that land on fresh pages when the heap may keep no holes.
_REFAULTED_SHARE = 0.25
# Padding a micro-batch on the host, copying it, and launching its graph.
_REPLAY_SECONDS = 5e-4
_ATTENTION_KINDS = ("flash", "efficient", "cpu attention", "c attention", "batched matmul")


def run_seconds(tally: Tally, sample: Sample, rates: Rates, setup: Setup, is_gpu: bool) -> dict[str, float]:
    """For all the run's micro-batches: seconds on the "host", on the "device" and in "transfer",
    and those that the "lean" allocator would add."""
    by_tokens, by_trained, by_scores = sample.multiples
    seconds: dict[str, float] = {"host": 0, "device": 0, "transfer": 0, "lean": 0}
    for label, work, count in tally:
        seconds["host"] += _launch_seconds(work, rates) * count * sample.micro_batches
        if label == "transfer":
            speed = (
                rates.disk_bytes
                if setup.streamed_layers and setup.stream_from == "disk"
                else rates.link_bytes
            )
            # The bytes count both what is read and what is written.
            seconds["transfer"] += work.bytes / 2 / speed * count * sample.micro_batches
            continue
        multiple = (
            by_trained if label == "loss" else by_scores if work.kind in _ATTENTION_KINDS else by_tokens
        )
        if work.kind == "allocate":
            seconds["lean"] += (
                work.bytes * _REFAULTED_SHARE * rates.extra_seconds.get("page fault", 0) * count * multiple
            )
        else:
            seconds["device"] += _kernel_seconds(work, rates, is_gpu) * count * multiple
    if setup.cuda_graphs:
        seconds["host"] = _REPLAY_SECONDS * sample.micro_batches
    elif not sample.is_uniform:
        # oneDNN compiles code for each shape of product that it has not seen.
        shapes = {
            work
            for _, work, _ in tally
            if work.kind == "onednn" or ("matmul" in work.kind and work.dtype == "bf16")
        }
        seconds["host"] += len(shapes) * rates.extra_seconds.get("new shape", 0) * sample.micro_batches
    return seconds


def plain_seconds(tally: Tally, rates: Rates, is_gpu: bool) -> float:
    """For work that is done once, as it was traced."""
    host = sum(_launch_seconds(work, rates) * count for _, work, count in tally)
    device = sum(_kernel_seconds(work, rates, is_gpu) * count for _, work, count in tally)
    return elapsed(host, device, 0, is_gpu)


def elapsed(host: float, device: float, transfer: float, is_gpu: bool) -> float:
    """A GPU works while the host launches, so the slower sets the pace, though they never overlap wholly."""
    if not is_gpu:
        return (max(0, host + device) ** 3 + max(0, transfer) ** 3) ** (1 / 3)
    return sum(max(0, each) ** 3 for each in (host, device, transfer)) ** (1 / 3)


def launches(work: OpCost) -> float:
    return {"view": VIEW_SHARE, "allocate": 0}.get(work.kind, work.launches)


def _launch_seconds(work: OpCost, rates: Rates) -> float:
    return rates.launch_seconds * launches(work)


def _kernel_seconds(work: OpCost, rates: Rates, is_gpu: bool) -> float:
    if work.kind in ("view", "allocate"):
        return 0
    moving = work.bytes / rates.memory_bytes
    if work.kind == "recurrence":
        # Many kernels in a row, of which some wait for arithmetic and the others for memory.
        arithmetic = work.amount / (rates.matmul_flops["fp32"] * _SHARE_OF_MATMUL["batched matmul"])
        return arithmetic + max(moving, _LEAST_KERNEL_SECONDS * work.launches if is_gpu else 0)
    if work.kind == "cpu attention":
        arithmetic = work.amount / rates.attention_flops[work.dtype]
    elif work.kind == "c attention":
        arithmetic = work.amount / (rates.best_matmul_flops("fp32") * _SHARE_OF_MATMUL[work.kind])
    elif work.kind == "svd":
        arithmetic = work.amount / (rates.matmul_flops["fp32"] * _SVD_SHARE_OF_FP32[is_gpu])
    elif work.kind in ("matmul", "onednn", *_SHARE_OF_MATMUL):
        rate = rates.matmul_flops["onednn" if work.kind == "onednn" else work.dtype]
        arithmetic = work.amount / (rate * _SHARE_OF_MATMUL.get(work.kind, 1))
    else:
        arithmetic = work.amount * rates.extra_seconds.get(work.kind, 0)
    return _LEAST_KERNEL_SECONDS + max(arithmetic, moving) if is_gpu else arithmetic + moving
