"""The phase of a GRPO step that samples answers: how many it decodes at once, and its modelled memory and time."""

import math
from typing import Any, NamedTuple

from snugtune.models.t5 import T5_TYPES
from snugtune.planner.cost.workspaces import pool_bytes
from snugtune.planner.problem import Problem
from snugtune.spec.setup import DTYPE_BYTES, Setup

# More sequences at once gain little.
_MOST_ROWS = 256
# Logits in fp32: as they come, as probabilities, and as the next step's.
_BYTES_FOR_A_LOGIT = 12
# Where the caches need more than training does, they leave this share of the budget free.
_SPARE_SHARE = 0.1
# Of a micro-batch's operations, those of its forward pass.
_FORWARD_SHARE = 0.3


class Sampling(NamedTuple):
    # Fields of the setup.
    choices: dict[str, Any]
    # Beside the weights, the adapters and the optimizer's state.
    bytes: int
    seconds: float


def sampling_of(
    figures: dict[str, float], setup: Setup, problem: Problem, reading: float, training: int, room: int
) -> Sampling:
    """Reading a micro-batch with no gradient passes through `reading` bytes, and training on one through `training`."""
    source, workload, rates = problem.source, problem.workload, problem.rates
    schedule, width = workload.schedule, workload.longest_in_run
    # Of an encoder-decoder's layers, only the decoder's keep anything.
    caching = len(source.layer_kinds[-1]) / source.layer_count if source.is_seq2seq else 1
    cache = figures["cache numbers"] * caching * DTYPE_BYTES[setup.dtype] * width
    logits = _BYTES_FOR_A_LOGIT * source.facts.vocab_size
    # One layer's keys or values are copied when rows change places.
    fixed, each = reading, cache * (1 + 0.5 / source.layer_count) + logits
    if not (
        decodes := setup.path == "fast"
        and (problem.traits.attends_only or source.config.model_type in T5_TYPES)
    ):
        # transformers' `generate` reads all the prompts at once.
        each += reading * width / max(width, setup.micro_batch_tokens)
    can_replay = decodes and problem.hardware.kind == "cuda" and not (setup.streamed_layers or source.experts)
    is_converted = setup.quantize != "none" or setup.storage != setup.dtype
    if replays := can_replay and problem.pins.get("sampling_graphs", problem.pins.get("cuda_graphs", True)):
        empty, with_one = (pool_bytes(n, figures["largest weight numbers"], setup, problem) for n in (0, 1))
        fixed, each = fixed + empty, each + with_one - empty
    answers = min(schedule.batch_size, schedule.examples) * schedule.copies
    fitting = int((max(training, room - _SPARE_SHARE * problem.hardware.memory_bytes) - fixed) // each)
    turns = math.ceil(answers / min(max(1, setup.sampled_rows or min(fitting, _MOST_ROWS)), answers))
    rows = setup.sampled_rows or math.ceil(answers / turns)

    weights = figures["part:weights"] * (1 + 2 * is_converted) + rows * cache
    moving = weights / rates.memory_bytes + figures["streamed bytes"] / (
        rates.disk_bytes if setup.stream_from == "disk" else rates.link_bytes
    )
    rate = rates.matmul_flops["onednn" if setup.matmul == "onednn" else setup.dtype]
    launches = 0 if replays else _FORWARD_SHARE * figures["operations"] * rates.launch_seconds
    one_token = moving + 2 * rows * caching * figures["weight numbers"] / rate + launches
    seconds = schedule.steps * turns * (problem.job.max_target_length or 1) * one_token
    return Sampling(
        {"sampled_rows": rows, "sampling_graphs": bool(replays)}, round(fixed + rows * each), seconds
    )
