"""Several adapters as one in the products' dtype: stacked on the way down, and block-diagonal on the way up."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snugtune.ops.holding import current_held
from snugtune.ops.kernels.adapters import MOST_ADAPTERS, join_adapters, part_adapters
from snugtune.ops.kernels.kernel import KERNELS


def as_one(pairs: Sequence[tuple[Tensor, Tensor]], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """From each adapter's down and up. Without the kernels, a lone adapter is left for its product to cast."""
    (down_RI, up_OR), *others = pairs
    if KERNELS.is_on and len(pairs) <= MOST_ADAPTERS and (others or down_RI.dtype != dtype):
        return _Join.apply(dtype, *(matrix for pair in pairs for matrix in pair))
    if not others:
        return down_RI, up_OR
    return torch.cat([down for down, _ in pairs]).to(dtype), _Diagonal.apply(dtype, *(up for _, up in pairs))


class _Join(torch.autograd.Function):
    """One launch in each direction. Tiles share the cast, and still sum their gradients in the adapters' dtype."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *matrices: Tensor) -> tuple[Tensor, ...]:
        ctx.shapes, ctx.dtype = [each.shape for each in matrices], matrices[0].dtype

        def join() -> tuple[Tensor, Tensor]:
            rank, height = (sum(map(len, matrices[side::2])) for side in (0, 1))
            down_RI = matrices[0].new_empty((rank, matrices[0].shape[1]), dtype=dtype)
            up_OR = down_RI.new_empty((height, rank))
            join_adapters([each.contiguous() for each in matrices], [down_RI, up_OR])
            return down_RI, up_OR

        if (held := current_held()) is None or not held.is_for_tiles:
            return join()
        return tuple(each.detach() for each in held.get(id(matrices[0]), join))

    @staticmethod
    def backward(ctx: Any, ddown_RI: Tensor, dup_OR: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [ddown_RI.new_empty(shape, dtype=ctx.dtype) for shape in ctx.shapes]
        part_adapters([ddown_RI.contiguous(), dup_OR.contiguous()], gradients)
        return None, *gradients


class _Diagonal(torch.autograd.Function):
    """`torch.block_diag` with a cast, in one launch for each block."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *blocks: Tensor) -> Tensor:
        ctx.heights, ctx.dtype = [len(block) for block in blocks], blocks[0].dtype
        whole = blocks[0].new_zeros((sum(ctx.heights), len(blocks) * blocks[0].shape[1]), dtype=dtype)
        for place, block in zip(_blocks_of(whole, ctx.heights), blocks, strict=True):
            place.copy_(block)
        return whole

    @staticmethod
    def backward(ctx: Any, dwhole: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(block.to(ctx.dtype).contiguous() for block in _blocks_of(dwhole, ctx.heights))


def _blocks_of(whole: Tensor, heights: list[int]) -> list[Tensor]:
    width = whole.shape[1] // len(heights)
    return [rows.narrow(1, number * width, width) for number, rows in enumerate(whole.split(heights))]
