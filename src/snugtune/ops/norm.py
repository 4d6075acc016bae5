"""Normalization that computes in fp32 and keeps only its input and one number for each row."""

from typing import Any

import torch
from torch import Tensor

from snugtune.ops.fusing import COMPILER, compiled, one_operation
from snugtune.ops.kernels import norm as fused
from snugtune.ops.kernels.kernel import KERNELS
from snugtune.spec.setup import NormKernel


def rms_norm(x: Tensor, weight_D: Tensor, epsilon: float, dtype: torch.dtype, kernel: NormKernel) -> Tensor:
    if is_fused(weight_D):
        return _FusedRmsNorm.apply(x, None, weight_D, epsilon, dtype, False)[0]
    if COMPILER.is_on:
        return _CompiledRmsNorm.apply(x, weight_D, epsilon, dtype)
    if kernel == "cuda":
        return _CudaRmsNorm.apply(x, weight_D, epsilon, dtype)
    return _RmsNorm.apply(x, weight_D.float(), epsilon, dtype)


def is_fused(weight_D: Tensor) -> bool:
    """A trained weight's gradient is a sum over all tokens, which is left to PyTorch's own kernels."""
    return KERNELS.is_on and not weight_D.requires_grad


def norm_of_stream(
    stream: Tensor, branch: Tensor | None, weight_D: Tensor, epsilon: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The norm of stream + branch, and that sum, whose own gradient is then added inside the norm's kernel.

    It is for a weight that `is_fused`, and a branch of the stream's shape and dtype.
    """
    return _FusedRmsNorm.apply(stream, branch, weight_D, epsilon, dtype, True)


class _FusedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Tensor | None,
        weight_D: Tensor,
        epsilon: float,
        dtype: torch.dtype,
        gives_stream: bool,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        x_TD, y = _dense_rows(x), x.new_empty(x.shape, dtype=dtype)
        total = x if branch is None else x.new_empty(x.shape)
        scale_T1 = x.new_empty((len(x_TD), 1), dtype=torch.float32)
        writes = [_dense_rows(y), scale_T1, *([] if branch is None else [_dense_rows(total)])]
        fused.norm([x_TD, weight_D, _dense_rows(branch)], writes, epsilon)
        ctx.save_for_backward(total, weight_D, scale_T1)
        return (y, total) if gives_stream else (y,)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dx: Tensor | None = None) -> tuple[Tensor | None, ...]:
        if dy is not None:
            x, weight_D, scale_T1 = ctx.saved_tensors
            reads = [_dense_rows(dy), _dense_rows(x), weight_D, scale_T1, _dense_rows(dx)]
            fused.norm_backward(reads, [_dense_rows(dx := x.new_empty(x.shape))])
        return dx, dx if ctx.needs_input_grad[1] else None, None, None, None, None


def _dense_rows(x: Any) -> Any:
    return None if x is None else x.contiguous().view(-1, x.shape[-1])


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


class _CompiledRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight_D: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        y, scale = _rms_norm(x, weight_D, epsilon, dtype)
        ctx.save_for_backward(x, weight_D, scale)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight_D, scale = ctx.saved_tensors
        dx, *dweight = _rms_norm_backward(dy, x, weight_D, scale, ctx.needs_input_grad[1])
        return dx, dweight[0] if dweight else None, None, None


@compiled
def _rms_norm(x: Tensor, weight_D: Tensor, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * scale * weight_D).to(dtype), scale


@compiled
def _rms_norm_backward(
    dy: Tensor, x: Tensor, weight_D: Tensor, scale: Tensor, is_trained: bool
) -> list[Tensor]:
    unit, dunit = x * scale, dy.float() * weight_D
    dx = ((dunit - unit * (dunit * unit).mean(-1, keepdim=True)) * scale).to(x.dtype)
    return [dx, (dy * unit).flatten(0, -2).sum(0)] if is_trained else [dx]


class _CudaRmsNorm(torch.autograd.Function):
    """PyTorch's own kernels. They compute in fp32, and take an input and a weight of one dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight_D: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        weight_D = weight_D.to(torch.promote_types(x.dtype, weight_D.dtype))
        y, scale = _cuda_rms_norm(x.to(weight_D.dtype).contiguous(), weight_D, epsilon)
        ctx.save_for_backward(x, weight_D, scale)
        return y.to(dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight_D, scale = ctx.saved_tensors
        dy, wide = (each.to(weight_D.dtype).contiguous() for each in (dy, x))
        dx, dweight_D = torch.ops.aten._fused_rms_norm_backward.default(
            dy, wide, weight_D.shape, scale, weight_D, [True, ctx.needs_input_grad[1]]
        )
        return dx.to(x.dtype), dweight_D, None, None


def _native_rms_norm(x: Tensor, weight_D: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)


# On "meta" the kernel would fall apart into the many operations that it stands for.
_cuda_rms_norm = one_operation(
    lambda x, weight_D, epsilon: torch.ops.aten._fused_rms_norm.default(x, weight_D.shape, weight_D, epsilon),
    _native_rms_norm,
)
