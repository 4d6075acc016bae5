"""Attention kernels for one rectangle of examples. Each is called by name, so that any machine can trace it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from snugtune.ops.dropout import Dropout

_aten = torch.ops.aten
# The CPU's kernel skips hidden keys only by the 512, which up to about this length leaves much to gain.
_KEY_BLOCK, _MOST_BLOCKED_KEYS = 128, 768


@dataclass(frozen=True)
class Scoring:
    """How one layer turns queries and keys into weights."""

    scale: float
    dropout: Dropout
    soft_cap: float | None = None
    # For each head, or each head and query, a score that takes a share of the weights and brings no value.
    sinks: Tensor | None = None


# Queries, keys, values, a bias on the scores or None, whether it is causal, the scoring, and the part number.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, bool, Scoring, int], Tensor]


def cpu(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scoring: Scoring, part: int
) -> Tensor:
    """Fused, with no dropout, no soft cap and no gradient for the bias."""
    if (
        causal
        and bias is None
        and q.dtype == torch.float32
        and 1.5 * _KEY_BLOCK < q.shape[2] <= _MOST_BLOCKED_KEYS
    ):
        return _CausalOnCpu.apply(q, k, v, scoring.scale)
    return _aten._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, 0.0, causal, attn_mask=bias, scale=scoring.scale
    )[0]


class _CausalOnCpu(torch.autograd.Function):
    """Backward gives the kernel a block of keys at a time, with only the queries that see them."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        mixed, log_sums = _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True, scale=scale)
        ctx.save_for_backward(q, k, v, mixed, log_sums)
        ctx.scale = scale
        return mixed

    @staticmethod
    def backward(ctx: Any, dmixed: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mixed, log_sums = ctx.saved_tensors
        dq, dk, dv = None, torch.empty_like(k), torch.empty_like(v)
        for start in range(0, k.shape[2], _KEY_BLOCK):
            later, block = np.s_[:, :, start:], np.s_[:, :, start : start + _KEY_BLOCK]
            inputs = dmixed[later], q[later], k[block], v[block], mixed[later], log_sums[later]
            dq_later, dk[block], dv[block] = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *inputs, 0.0, True, scale=ctx.scale
            )
            if dq is None:
                dq = dq_later
            else:
                dq[later].add_(dq_later)
        return dq, dk, dv, None


def efficient(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scoring: Scoring, part: int
) -> Tensor:
    """Fused, for any CUDA card. It knows no grouped queries, so keys and values are repeated."""
    k, v = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    if bias is not None:
        bias = aligned(bias).expand(*q.shape[:3], k.shape[2])
    return _aten._scaled_dot_product_efficient_attention(
        q, k, v, bias, True, scoring.dropout.rate, causal, scale=scoring.scale
    )[0]


def math(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scoring: Scoring, part: int
) -> Tensor:
    """Plain operations that run anywhere and do everything. Causality comes in the bias."""
    assert not causal
    k, v = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    scores_BHLS = (q if scoring.scale == 1 else q * scoring.scale) @ k.transpose(2, 3)
    if scoring.soft_cap:
        scores_BHLS = (scores_BHLS / scoring.soft_cap).tanh() * scoring.soft_cap
    if bias is not None:
        scores_BHLS = scores_BHLS.add_(bias)
    if scoring.sinks is not None:
        sinks_BHL1 = scoring.sinks.to(q.dtype).view(q.shape[1], -1, 1).expand(*q.shape[:3], 1)
        scores_BHLS = torch.cat([scores_BHLS, sinks_BHL1], -1).softmax(-1)[..., :-1]
    else:
        scores_BHLS = scores_BHLS.softmax(-1)
    return scoring.dropout(scores_BHLS, part) @ v


def flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ends: Tensor | None,
    longest: int,
    window: int | None,
    scale: float,
    rate: float,
) -> Tensor:
    """Causal, on flat (tokens, heads, width) with `ends`, or else on (examples, length, heads, width)."""
    limits = (
        {}
        if window is None or window >= longest
        else {"window_size_left": window - 1, "window_size_right": 0}
    )
    return _aten._flash_attention_forward(
        q, k, v, ends, ends, longest, longest, rate, True, False, scale=scale, **limits
    )[0]


# The kernel in C takes only flat tokens, so with "c" a decoding step uses PyTorch's CPU kernel.
KERNELS: dict[str, Kernel] = {"c": cpu, "cpu": cpu, "efficient": efficient, "math": math}


def repeat_heads(x_BHSD: Tensor, heads: int) -> Tensor:
    if x_BHSD.shape[1] == heads:
        return x_BHSD
    return x_BHSD[:, :, None].expand(-1, -1, heads // x_BHSD.shape[1], -1, -1).flatten(1, 2)


def aligned(bias: Tensor) -> Tensor:
    """The memory-efficient kernel reads a bias whose rows start at multiples of 16."""
    if bias.stride(-1) == 1 and all(stride % 16 == 0 for stride in bias.stride()[:-1]):
        return bias
    width = bias.shape[-1]
    return functional.pad(bias, (0, -width % 16)).contiguous()[..., :width]
