"""Cross-entropy over tiles of positions and vocabulary, with the memory and the products of TRL's loss.

Unlike `Head`, it computes every tile again in backward. It serves the stock path, to price TRL's scripts.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from snugtune.ops.labels import labelled

_POSITIONS, _WORDS = 4096, 32768
# TRL's Triton kernel works on a tile in place. Pieces of this many positions in fp32 come close to that.
_PIECE = 512
# Without Triton its backward holds this many fp32 copies of a tile at once, and a mask.
_UNFUSED_COPIES = 7.25


def tiled_loss(
    hidden_TD: Tensor, weight_VD: Tensor, labels_T: Tensor, dtype: torch.dtype, fused: bool
) -> Tensor:
    """The sum over the positions whose label is not negative."""
    with labelled("loss"), torch.autocast(hidden_TD.device.type, enabled=False):
        return _TiledLoss.apply(hidden_TD, weight_VD, labels_T, dtype, fused)


def _tiles(hidden_TD: Tensor, weight_VD: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor]]:
    """Positions, words and their logits, each time in the same buffer."""
    buffer = hidden_TD.new_empty(min(len(hidden_TD), _POSITIONS) * _WORDS, dtype=dtype)
    for start in range(0, len(hidden_TD), _POSITIONS):
        for first in range(0, len(weight_VD), _WORDS):
            positions, words = slice(start, start + _POSITIONS), slice(first, first + _WORDS)
            hidden_CD, weight_WD = hidden_TD[positions].to(dtype), weight_VD[words].to(dtype)
            logits_CW = buffer[: len(hidden_CD) * len(weight_WD)].view(len(hidden_CD), -1)
            yield positions, words, torch.mm(hidden_CD, weight_WD.t(), out=logits_CW)


def _targets(labels_C: Tensor, words: slice, width: int) -> tuple[Tensor, Tensor]:
    """Each label's column in the tile, and whether it is in the tile at all."""
    columns_C1 = labels_C[:, None] - words.start
    return columns_C1.clamp(0, width - 1), (columns_C1 >= 0) & (columns_C1 < width)


class _TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden_TD: Tensor, weight_VD: Tensor, labels_T: Tensor, dtype: torch.dtype, fused: bool
    ) -> Tensor:
        log_sum_T1 = hidden_TD.new_full((len(hidden_TD), 1), -torch.inf, dtype=torch.float32)
        picked = hidden_TD.new_zeros((), dtype=torch.float32)
        for positions, words, logits_CW in _tiles(hidden_TD, weight_VD, dtype):
            columns_C1, is_here_C1 = _targets(labels_T[positions], words, logits_CW.shape[1])
            picked += (logits_CW.gather(1, columns_C1).float() * is_here_C1).sum()
            for piece, so_far in zip(
                logits_CW.split(_PIECE), log_sum_T1[positions].split(_PIECE), strict=True
            ):
                largest = piece.max(1, keepdim=True).values.float()
                so_far.copy_(so_far.logaddexp((piece - largest).exp_().sum(1, keepdim=True).log_() + largest))
        ctx.save_for_backward(hidden_TD, weight_VD, labels_T, log_sum_T1)
        ctx.dtype, ctx.fused = dtype, fused
        return (log_sum_T1[:, 0] * (labels_T >= 0)).sum() - picked

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        hidden_TD, weight_VD, labels_T, log_sum_T1 = ctx.saved_tensors
        with labelled("loss"):
            scale_T1 = (labels_T >= 0)[:, None] * dtotal
            dhidden_TD = torch.zeros_like(hidden_TD, dtype=torch.float32)
            dweight_VD = torch.zeros_like(weight_VD, dtype=torch.float32) if ctx.needs_input_grad[1] else None
            for positions, words, logits_CW in _tiles(hidden_TD, weight_VD, ctx.dtype):
                if not ctx.fused:
                    logits_CW.new_zeros(round(_UNFUSED_COPIES * logits_CW.numel()), dtype=torch.float32)
                columns_C1, is_here_C1 = _targets(labels_T[positions], words, logits_CW.shape[1])
                by_position = logits_CW, log_sum_T1[positions], columns_C1, is_here_C1, scale_T1[positions]
                for piece, log_sum, column, is_here, scale in zip(
                    *(x.split(_PIECE) for x in by_position), strict=True
                ):
                    piece.copy_(
                        (piece - log_sum).exp_().scatter_add_(1, column, -is_here.float()).mul_(scale)
                    )
                dhidden_TD[positions] += logits_CW @ weight_VD[words].to(ctx.dtype)
                if dweight_VD is not None:
                    dweight_VD[words] += logits_CW.t() @ hidden_TD[positions].to(ctx.dtype)
            dweight_VD = None if dweight_VD is None else dweight_VD.to(weight_VD.dtype)
            return dhidden_TD.to(hidden_TD.dtype), dweight_VD, None, None, None
