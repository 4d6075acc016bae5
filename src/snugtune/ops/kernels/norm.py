"""The RMS norm with a frozen weight, together with the addition to the residual stream before it."""

import torch

from snugtune.ops.kernels.kernel import Kernel
from snugtune.ops.kernels.proof import Reads, Writes


def _norm(reads: Reads, writes: Writes, epsilon: float) -> None:
    """With a branch, the input is x + branch, which is the third result."""
    (x_TD, weight_D, branch_TD), (y_TD, scale_T1, *total) = reads, writes
    if branch_TD is not None:
        x_TD = torch.add(x_TD, branch_TD, out=total[0])
    wide_TD = x_TD.to(torch.float32, copy=True)
    length_T1 = torch.linalg.vector_norm(wide_TD, dim=1, keepdim=True)
    torch.rsqrt(length_T1.square_().div_(len(weight_D)).add_(epsilon), out=scale_T1)
    y_TD.copy_(wide_TD.mul_(scale_T1).mul_(weight_D))


def _norm_backward(reads: Reads, writes: Writes) -> None:
    """The stream's own gradient, if there is one, is added."""
    dy_TD, x_TD, weight_D, scale_T1, dstream_TD = reads
    unit_TD, dunit_TD = x_TD * scale_T1, dy_TD.float() * weight_D
    along_T1 = (dunit_TD * unit_TD).mean(1, keepdim=True)
    dx_TD = dunit_TD.addcmul_(unit_TD, along_T1, value=-1).mul_(scale_T1)
    writes[0].copy_(dx_TD if dstream_TD is None else dx_TD.add_(dstream_TD))


norm, norm_backward = Kernel(_norm), Kernel(_norm_backward)
