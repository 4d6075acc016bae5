"""activation(x) * up * mask, where up and the mask are each optional."""

from functools import partial

import torch

from snugtune.ops.kernels.kernel import Kernel
from snugtune.ops.kernels.proof import Reads, Writes

_aten = torch.ops.aten
# The kernels take a kind by its place here.
_FORMS = (
    (_aten.relu, partial(_aten.threshold_backward, threshold=0)),
    (_aten.silu, _aten.silu_backward),
    (_aten.gelu, _aten.gelu_backward),
    (partial(_aten.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh")),
)
KINDS = {"relu": 0, "silu": 1, "swish": 1, "gelu": 2, "gelu_new": 3, "gelu_fast": 3, "gelu_pytorch_tanh": 3}
# The plain forms go by pieces, so that their fp32 copies stay inside a plan that was made for the kernels.
_PIECE_ROWS = 512


def _activation(reads: Reads, writes: Writes, kind: int) -> None:
    x_TF, *factors = reads
    for start in range(0, len(x_TF), _PIECE_ROWS):
        rows = slice(start, start + _PIECE_ROWS)
        y_PF = _FORMS[kind][0](x_TF[rows].float())
        for factor in (each for each in factors if each is not None):
            y_PF.mul_(factor[rows])
        writes[0][rows] = y_PF


def _activation_backward(reads: Reads, writes: Writes, kind: int) -> None:
    """The gradient of x, and of up if there is one."""
    (x_TF, up_TF, mask_TF, dy_TF), (forward, backward) = reads, _FORMS[kind]
    for start in range(0, len(x_TF), _PIECE_ROWS):
        rows = slice(start, start + _PIECE_ROWS)
        x_PF, dy_PF = x_TF[rows].float(), dy_TF[rows].float()
        dy_PF = dy_PF if mask_TF is None else dy_PF * mask_TF[rows]
        if up_TF is not None:
            writes[1][rows] = forward(x_PF).mul_(dy_PF)
            dy_PF = dy_PF * up_TF[rows]
        writes[0][rows] = backward(dy_PF, x_PF)


activation, activation_backward = Kernel(_activation), Kernel(_activation_backward)
