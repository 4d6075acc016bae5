"""Attention that reads flat tokens where they lie, through our own kernel for a CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugtune.ops.attention.kernels import Scoring
from snugtune.ops.attention.layout import Ints, Repeats, places_of, repeats_of, starts_of
from snugtune.ops.device import Device
from snugtune.ops.kernels.attention import SPARE_MASK_COLUMNS, attention, attention_backward
from snugtune.ops.kernels.kernel import dense_heads


class Direct:
    def __init__(
        self,
        device: Device,
        query_lengths: Ints,
        key_lengths: Ints,
        by_distance_HN: Tensor | None = None,
        causal: bool = False,
        window: int | None = None,
        shared: Repeats = 0,
    ) -> None:
        """The `shared` tokens are keys of every example that begins with them, and queries of the first alone."""
        queries = np.maximum(0, query_lengths - repeats_of(query_lengths, shared))
        examples = np.stack([starts_of(queries), queries, starts_of(key_lengths), key_lengths], axis=1)
        self._places = device.put(examples), device.put(places_of(key_lengths, shared))
        self._bias_HN = None if by_distance_HN is None else by_distance_HN.contiguous()
        self._most_queries = int(queries.max())
        seen = np.minimum(key_lengths - causal * queries // 2, window or key_lengths)
        self._options = int(causal), window or 0, int(key_lengths.max()), int((queries * seen).sum())

    def attend(self, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, scoring: Scoring) -> Tensor:
        mask = scoring.dropout.mask(
            torch.Size((q_THD.shape[1] * len(k_THD), self._most_queries + SPARE_MASK_COLUMNS))
        )
        others = *self._places, self._bias_HN, mask
        return _Attend.apply(
            (scoring.scale, *self._options), *map(dense_heads, (q_THD, k_THD, v_THD)), *others
        )


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[float, ...], *reads: Any) -> Tensor:
        results = reads[0].new_empty(reads[0].shape), reads[0].new_empty(reads[0].shape[:2])
        attention(reads, results, *options)
        ctx.options = options
        ctx.save_for_backward(*reads, *results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, dout_THD: Tensor) -> tuple[Tensor | None, ...]:
        reads = ctx.saved_tensors
        gradients = [each.new_empty(each.shape) for each in reads[:3]]
        attention_backward([*reads, dense_heads(dout_THD)], gradients, *ctx.options)
        return None, *gradients, None, None, None, None
