"""Rotary positions for queries and keys, with each head's RMS norm before them if the model has one.

Values are only copied, where they are given: a view would keep the whole joined projection alive for backward.
"""

import torch
from torch import Tensor

from snugtune.ops.kernels.kernel import Kernel
from snugtune.ops.kernels.proof import Reads, Writes


def _rotary(reads: Reads, writes: Writes, epsilon: float) -> None:
    cos, sin, q_weight_D, k_weight_D, q_THD, k_THD, v_THD = reads
    for x_THD, weight_D, y_THD in zip((q_THD, k_THD), (q_weight_D, k_weight_D), writes, strict=False):
        wide_THD = x_THD.to(torch.float32, copy=True)
        if weight_D is not None:
            wide_THD.mul_(_scale_of(wide_THD, epsilon)).mul_(weight_D)
        y_THD.copy_(_rotate(wide_THD, cos, sin))
    if v_THD is not None:
        writes[2].copy_(v_THD)


def _rotary_backward(reads: Reads, writes: Writes, epsilon: float) -> None:
    """Forward's queries and keys come last, and are read only for the norms."""
    cos, sin, *weights, dq_THD, dk_THD, dv_THD, q_THD, k_THD = reads
    for dy_THD, x_THD, weight_D, dx_THD in zip(
        (dq_THD, dk_THD), (q_THD, k_THD), weights, writes, strict=False
    ):
        wide_THD = _rotate(dy_THD.to(torch.float32, copy=True), cos, -sin)
        if weight_D is not None:
            unit_THD = x_THD * (scale_TH1 := _scale_of(x_THD.float(), epsilon))
            along_TH1 = (wide_THD.mul_(weight_D) * unit_THD).mean(2, keepdim=True)
            wide_THD.addcmul_(unit_THD, along_TH1, value=-1).mul_(scale_TH1)
        dx_THD.copy_(wide_THD)
    if dv_THD is not None:
        writes[2].copy_(dv_THD)


def _scale_of(x_THD: Tensor, epsilon: float) -> Tensor:
    return x_THD.square().mean(2, keepdim=True).add_(epsilon).rsqrt_()


def _rotate(x_THD: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """In place."""
    half = cos.shape[2]
    first, second = x_THD[..., :half], x_THD[..., half : 2 * half]
    turned = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    second.mul_(cos).add_(turned)
    return x_THD


rotary, rotary_backward = Kernel(_rotary), Kernel(_rotary_backward)
