"""A feed-forward's activation, gate and dropout in one operation that keeps only its inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    # From the output's gradient and the input, to the input's gradient.
    backward: Callable[[Tensor, Tensor], Tensor]


_aten = torch.ops.aten
_SILU = Activation(functional.silu, _aten.silu_backward)
_TANH_GELU = Activation(
    partial(functional.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh")
)

# By the names that model configs use.
ACTIVATIONS = {
    "silu": _SILU,
    "swish": _SILU,
    "relu": Activation(functional.relu, lambda dy, x: _aten.threshold_backward(dy, x, 0)),
    "gelu": Activation(functional.gelu, _aten.gelu_backward),
    "gelu_new": _TANH_GELU,
    "gelu_fast": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
}


def activate(name: str, x_TF: Tensor, up_TF: Tensor | None = None, mask_TF: Tensor | None = None) -> Tensor:
    """activation(x) * up * mask, leaving out what is not given."""
    return _Activate.apply(ACTIVATIONS[name], x_TF, up_TF, mask_TF)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, activation: Activation, x_TF: Tensor, up_TF: Tensor | None, mask_TF: Tensor | None
    ) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(x_TF, up_TF, mask_TF)
        y_TF = activation.forward(x_TF)
        for factor in (up_TF, mask_TF):
            if factor is not None:
                y_TF.mul_(factor)
        return y_TF

    @staticmethod
    def backward(ctx: Any, dy_TF: Tensor) -> tuple[Tensor | None, ...]:
        x_TF, up_TF, mask_TF = ctx.saved_tensors
        if mask_TF is not None:
            dy_TF = dy_TF * mask_TF
        if up_TF is None:
            return None, ctx.activation.backward(dy_TF, x_TF), None, None
        dx_TF = ctx.activation.backward(dy_TF, x_TF).mul_(up_TF)
        return None, dx_TF, ctx.activation.forward(x_TF).mul_(dy_TF), None
