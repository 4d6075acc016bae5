"""Normalization that computes in fp32 and keeps only its input and one number for each row."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class RmsNorm(nn.Module):
    """Runs on the weight of `source`, the model's own norm. Gemma's weight is an offset from one."""

    def __init__(self, source: Any, epsilon: float, dtype: torch.dtype, plus_one: bool = False) -> None:
        super().__init__()
        self.source, self.epsilon, self.dtype, self.plus_one = source, epsilon, dtype, plus_one

    def forward(self, x: Tensor) -> Tensor:
        weight_D = self.source.weight.float()
        return _RmsNorm.apply(x, weight_D + 1 if self.plus_one else weight_D, self.epsilon, self.dtype)


class LayerNorm(nn.Module):
    """The model's own `nn.LayerNorm`, whatever dtype its weights are stored in."""

    def __init__(self, source: nn.LayerNorm) -> None:
        super().__init__()
        self.source = source

    def forward(self, x: Tensor) -> Tensor:
        norm = self.source
        bias = None if norm.bias is None else norm.bias.to(x.dtype)
        return functional.layer_norm(x, norm.normalized_shape, norm.weight.to(x.dtype), bias, norm.eps)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight_D: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        wide = x.float()
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        scale = length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight_D, scale)
        return (x * scale if wide is x else wide.mul_(scale)).mul_(weight_D).to(dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight_D, scale = ctx.saved_tensors
        wide, dy_wide = x.float(), dy.float()
        unit = x * scale if wide is x else wide.mul_(scale)
        dweight_D = (dy_wide * unit).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        dunit = dy * weight_D if dy_wide is dy else dy_wide.mul_(weight_D)
        along = (dunit * unit).sum(-1, keepdim=True)
        dx = dunit.addcmul_(unit, along, value=-1 / x.shape[-1]).mul_(scale)
        return dx.to(x.dtype), dweight_D, None, None
