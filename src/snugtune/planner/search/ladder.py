"""The ways to save memory that leave the result alone, from the quickest setup down to the leanest."""

import math
from collections.abc import Iterator
from typing import Any

from snugtune.planner.problem import Problem
from snugtune.planner.search.limits import why_not
from snugtune.spec.setup import Setup

# Larger micro-batches gain nothing more.
_MOST_TOKENS = {True: 2048, False: 16384}
# Logits in a chunk, such that the head's products stay efficient.
_CHUNK_LOGITS = {True: 2**24, False: 2**26}
# Tokens that keep a card busy for far longer than their launches take.
_LEAST_LARGE_TILE = 2048


def rungs(start: Setup, problem: Problem) -> list[Setup]:
    """From the quickest to the leanest. The search settles checkpointing and streaming on each rung."""
    setups, setup = [], start
    for change in _changes(start, problem):
        free = {name: value for name, value in change.items() if name not in problem.pins}
        candidate = setup.model_copy(update=free)
        checkpointed = candidate.model_copy(
            update={"checkpointed_layers": problem.pins.get("checkpointed_layers", 1)}
        )
        if why_not(checkpointed, problem) is None:
            setup = candidate
        if setup not in setups:
            setups.append(setup)
    return setups


def _changes(start: Setup, problem: Problem) -> Iterator[dict[str, Any]]:
    """A new way to save memory is one more change here, and a rule in `limits` for where it cannot apply."""
    longest, whole_step = problem.workload.longest_example, start.micro_batch_tokens
    logits = _CHUNK_LOGITS[problem.is_cpu] / problem.source.facts.vocab_size
    chunk = min(4096, max(128, _power_of_two(logits), _power_of_two(longest / 256)))
    # An encoder and a decoder each get only a part of the tokens.
    most = _MOST_TOKENS[problem.is_cpu] * (2 if problem.is_cpu and problem.source.is_seq2seq else 1)
    tokens = whole_step if start.update_in_backward else min(whole_step, max(longest, most))
    is_card = problem.hardware.kind == "cuda" and start.path != "stock"
    holds_weights = is_card and start.quantize != "none" and not start.shards_weights
    yield {"micro_batch_tokens": tokens, "loss_chunk": chunk, "hold_weights": holds_weights}
    while tokens > longest and not start.update_in_backward:
        tokens = max(longest, _power_of_two(tokens * 0.55))
        yield {"micro_batch_tokens": tokens}
    if start.path != "stock":
        lean: dict[str, Any] = {"loss_chunk": max(chunk // 4, _power_of_two(longest / 256))}
        if is_card:
            yield from _cheap_on_a_card(start, tokens)
            # The rest goes without offloading first, for a host with little RAM.
            lean |= {"offload_checkpoints": False, "hold_weights": False}
        yield lean
        tile = max(512, _power_of_two(tokens / 16))
        if tokens >= 2 * tile:
            yield {"feed_forward_tile": tile}
        if start.shared_prefix:
            # Attention holds a copy of it for each example, beyond the micro-batch's tokens.
            yield {"shared_prefix": 0}
        if start.matmul == "onednn":
            # Its compiled code takes memory too.
            yield {"matmul": "torch"}
        yield {"stream_experts_only": False}
        yield {"offload_checkpoints": True}


def _cheap_on_a_card(start: Setup, tokens: int) -> Iterator[dict[str, Any]]:
    """Small tiles multiply the launches and read each weight again and again, so all this comes before them."""
    if not start.shards_weights:
        yield {"recompute_elementwise": True}
    if tokens >= 4 * _LEAST_LARGE_TILE:
        yield {"feed_forward_tile": _power_of_two(tokens / 4)}
    yield {"offload_checkpoints": True}
    if tokens >= 8 * _LEAST_LARGE_TILE:
        yield {"feed_forward_tile": _power_of_two(tokens / 8)}
    yield {"hold_weights": False}


def _power_of_two(value: float) -> int:
    return 2 ** round(math.log2(max(1, value)))
