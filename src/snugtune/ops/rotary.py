"""Rotary position embedding, on the leading part of each head."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """Each of shape (tokens, 1, half of the rotated width)."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions_T: Tensor, frequencies: Tensor, gain: float, dtype: torch.dtype) -> "Rotation":
        angles = positions_T.float()[:, None, None] * frequencies.float()
        return cls(angles.cos().mul_(gain).to(dtype), angles.sin().mul_(gain).to(dtype))

    def __call__(self, x_THD: Tensor) -> Tensor:
        return _Rotate.apply(x_THD, self)


def _rotate(x_THD: Tensor, rotation: Rotation, direction: int) -> Tensor:
    half = rotation.cos.shape[-1]
    widths = [half, half, x_THD.shape[-1] - 2 * half]
    y_THD = x_THD.new_empty(x_THD.shape)
    (x_first, x_second, x_rest), (y_first, y_second, y_rest) = (
        x_THD.split(widths, -1),
        y_THD.split(widths, -1),
    )
    torch.mul(x_first, rotation.cos, out=y_first).addcmul_(x_second, rotation.sin, value=-direction)
    torch.mul(x_second, rotation.cos, out=y_second).addcmul_(x_first, rotation.sin, value=direction)
    if widths[-1]:
        y_rest.copy_(x_rest)
    return y_THD


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation, so nothing is kept."""

    @staticmethod
    def forward(ctx: Any, x_THD: Tensor, rotation: Rotation) -> Tensor:
        ctx.rotation = rotation
        return _rotate(x_THD, rotation, 1)

    @staticmethod
    def backward(ctx: Any, dy_THD: Tensor) -> tuple[Tensor, None]:
        return _rotate(dy_THD, ctx.rotation, -1), None
