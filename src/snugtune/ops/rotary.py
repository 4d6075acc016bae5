"""Rotary position embedding, on the leading part of each head."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugtune.ops.fusing import COMPILER, compiled
from snugtune.ops.kernels.kernel import dense_heads
from snugtune.ops.kernels.rotary import rotary, rotary_backward


class Rotation(NamedTuple):
    """Each of shape (tokens, 1, half of the rotated width)."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions_T: Tensor, frequencies: Tensor, gain: float, dtype: torch.dtype) -> "Rotation":
        angles = positions_T.float()[:, None, None] * frequencies.float()
        return cls(angles.cos().mul_(gain).to(dtype), angles.sin().mul_(gain).to(dtype))

    def __call__(self, x_THD: Tensor, heads: int | None = None) -> Tensor:
        """With `heads`, only so many are rotated, and the others are copied."""
        return _Rotate.apply(x_THD, self, heads or x_THD.shape[1])


class HeadNorms(NamedTuple):
    """Frozen RMS norms over each head of the queries and of the keys."""

    q_weight_D: Tensor | None = None
    k_weight_D: Tensor | None = None
    epsilon: float = 0.0


def rotate_fused(
    parts: Sequence[Tensor], heads: Sequence[int], rotation: Rotation, norms: HeadNorms
) -> tuple[Tensor, ...]:
    """Queries, keys and values, from three tensors by head or one that joins them, in one launch each way.

    With norms, the rotation must cover the whole head.
    """
    rotated = _FusedRotate.apply(rotation, norms, heads, *parts)
    return rotated if len(parts) == 1 else (*rotated, parts[2])


class _FusedRotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rotation: Rotation, norms: HeadNorms, heads: Sequence[int], *parts: Tensor
    ) -> tuple[Tensor, ...]:
        is_joined, has_norms = len(parts) == 1, norms.q_weight_D is not None
        q_THD, k_THD, v_THD = map(dense_heads, parts[0].split(list(heads), 1) if is_joined else parts)
        # The norms keep the joined tensor anyway, so beside them the values can stay a view of it.
        inputs = [q_THD, k_THD, v_THD if is_joined and not has_norms else None]
        writes = [each.new_empty(each.shape) for each in inputs if each is not None]
        rotary([*rotation, *norms[:2], *inputs], writes, norms.epsilon)
        ctx.rotation, ctx.norms, ctx.heads = rotation, norms, heads
        ctx.save_for_backward(*(inputs[:2] if has_norms else (None, None)))
        return (*writes, v_THD) if is_joined and has_norms else tuple(writes)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        dq_THD, dk_THD, *dv = map(dense_heads, gradients)
        results: list[Any] = [dq_THD.new_empty((len(dq_THD), sum(ctx.heads), dq_THD.shape[2]))] if dv else []
        writes = results[0].split(list(ctx.heads), 1) if dv else [x.new_empty(x.shape) for x in gradients]
        reads = [*ctx.rotation, *ctx.norms[:2], dq_THD, dk_THD, dv[0] if dv else None, *ctx.saved_tensors]
        rotary_backward(reads, writes, ctx.norms.epsilon)
        return None, None, None, *(results or [*writes, None])


def _rotate(x_THD: Tensor, rotation: Rotation, heads: int, direction: int) -> Tensor:
    if COMPILER.is_on:
        return _rotation(x_THD, rotation.cos, rotation.sin, heads, direction < 0)
    whole_THD = y_THD = x_THD.new_empty(x_THD.shape)
    if heads < x_THD.shape[1]:
        y_THD[:, heads:] = x_THD[:, heads:]
        x_THD, y_THD = x_THD[:, :heads], y_THD[:, :heads]
    half = rotation.cos.shape[-1]
    widths = [half, half, x_THD.shape[-1] - 2 * half]
    (x_first, x_second, x_rest), (y_first, y_second, y_rest) = (
        x_THD.split(widths, -1),
        y_THD.split(widths, -1),
    )
    torch.mul(x_first, rotation.cos, out=y_first).addcmul_(x_second, rotation.sin, value=-direction)
    torch.mul(x_second, rotation.cos, out=y_second).addcmul_(x_first, rotation.sin, value=direction)
    if widths[-1]:
        y_rest.copy_(x_rest)
    return whole_THD


@compiled
def _rotation(x_THD: Tensor, cos: Tensor, sin: Tensor, heads: int, is_reversed: bool) -> Tensor:
    half, sin = cos.shape[-1], -sin if is_reversed else sin
    first, second, rest = x_THD[..., :half], x_THD[..., half : 2 * half], x_THD[..., 2 * half :]
    is_rotated = torch.arange(x_THD.shape[1], device=x_THD.device)[:, None] < heads
    cos, sin = torch.where(is_rotated, cos, 1), torch.where(is_rotated, sin, 0)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation, so nothing is kept."""

    @staticmethod
    def forward(ctx: Any, x_THD: Tensor, rotation: Rotation, heads: int) -> Tensor:
        ctx.rotation, ctx.heads = rotation, heads
        return _rotate(x_THD, rotation, heads, 1)

    @staticmethod
    def backward(ctx: Any, dy_THD: Tensor) -> tuple[Tensor, None, None]:
        return _rotate(dy_THD, ctx.rotation, ctx.heads, -1), None, None
