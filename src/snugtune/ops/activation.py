"""A feed-forward's activation, gate and dropout in one operation that keeps only its inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugtune.ops.fusing import COMPILER, compiled
from snugtune.ops.kernels import activation as fused
from snugtune.ops.kernels.kernel import KERNELS, as_rows
from snugtune.ops.remaking import with_recipe


class Activation(NamedTuple):
    forward: Callable[..., Tensor]
    # From the output's gradient and the input, to the input's gradient.
    backward: Callable[..., Tensor]


def _gelu(kind: str) -> Activation:
    return Activation(partial(_aten.gelu, approximate=kind), partial(_aten.gelu_backward, approximate=kind))


_aten = torch.ops.aten

# By the names that model configs use.
ACTIVATIONS = {
    "relu": Activation(partial(_aten.clamp_min, min=0), partial(_aten.threshold_backward, threshold=0)),
    "gelu": _gelu("none"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), _gelu("tanh")),
    **dict.fromkeys(("silu", "swish"), Activation(_aten.silu, _aten.silu_backward)),
}


def activate(name: str, x_TF: Tensor, mask_TF: Tensor | None = None) -> Tensor:
    """activation(x) * mask."""
    return _Activate.apply(name, False, mask_TF, x_TF)


def activate_gate(name: str, gate_and_up: Sequence[Tensor], mask_TF: Tensor | None = None) -> Tensor:
    """activation(gate) * up * mask. Gate and up are two tensors, or the halves of one."""
    return _Activate.apply(name, True, mask_TF, *gate_and_up)


def activate_remakeably(name: str, is_gated: bool, parts: Sequence[Tensor], mask_TF: Tensor | None) -> Tensor:
    """Either of those two, with the recipe by which the next linear layer can make the result again."""
    make = partial(_Activate.apply, name, is_gated)
    return with_recipe(make(mask_TF, *parts), make, mask_TF, *parts)


def _halves(parts: Sequence[Tensor], is_gated: bool) -> Sequence[Tensor]:
    return parts[0].chunk(2, 1) if is_gated and len(parts) == 1 else parts


def _operands(x_TF: Tensor, up: Sequence[Tensor], mask_TF: Tensor | None) -> list[Tensor | None]:
    mask_TF = None if mask_TF is None else as_rows(mask_TF.expand_as(x_TF))
    return [as_rows(x_TF), as_rows(up[0]) if up else None, mask_TF]


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, is_gated: bool, mask_TF: Tensor | None, *parts: Tensor) -> Tensor:
        ctx.name, ctx.is_gated = name, is_gated
        ctx.save_for_backward(mask_TF, *parts)
        if COMPILER.is_on:
            return _activation(name, is_gated, mask_TF, list(parts))
        x_TF, *up = _halves(parts, is_gated)
        if KERNELS.is_on and name in fused.KINDS:
            y_TF = x_TF.new_empty(x_TF.shape)
            fused.activation(_operands(x_TF, up, mask_TF), [as_rows(y_TF)], fused.KINDS[name])
            return y_TF
        y_TF = ACTIVATIONS[name].forward(x_TF)
        for factor in up if mask_TF is None else (*up, mask_TF):
            y_TF.mul_(factor)
        return y_TF

    @staticmethod
    def backward(ctx: Any, dy_TF: Tensor) -> tuple[Tensor | None, ...]:
        mask_TF, *parts = ctx.saved_tensors
        if COMPILER.is_on:
            return None, None, None, *_activation_backward(ctx.name, ctx.is_gated, mask_TF, parts, dy_TF)
        activation, gradients = ACTIVATIONS[ctx.name], [each.new_empty(each.shape) for each in parts]
        (x_TF, *up), (dx_TF, *dup) = _halves(parts, ctx.is_gated), _halves(gradients, ctx.is_gated)
        if KERNELS.is_on and ctx.name in fused.KINDS:
            reads, writes = [*_operands(x_TF, up, mask_TF), as_rows(dy_TF)], list(map(as_rows, (dx_TF, *dup)))
            fused.activation_backward(reads, writes, fused.KINDS[ctx.name])
            return None, None, None, *gradients
        if mask_TF is not None:
            dy_TF = torch.mul(dy_TF, mask_TF, out=dx_TF)
        if up:
            activation.forward(x_TF, out=dup[0]).mul_(dy_TF)
            dy_TF = torch.mul(dy_TF, up[0], out=dx_TF)
        activation.backward(dy_TF, x_TF, grad_input=dx_TF)
        return None, None, None, *gradients


@compiled
def _activation(name: str, is_gated: bool, mask_TF: Tensor | None, parts: list[Tensor]) -> Tensor:
    x_TF, *up = _halves(parts, is_gated)
    y_TF = ACTIVATIONS[name].forward(x_TF)
    for factor in up if mask_TF is None else (*up, mask_TF):
        y_TF = y_TF * factor
    return y_TF


@compiled
def _activation_backward(
    name: str, is_gated: bool, mask_TF: Tensor | None, parts: list[Tensor], dy_TF: Tensor
) -> list[Tensor]:
    activation, (x_TF, *up) = ACTIVATIONS[name], _halves(parts, is_gated)
    dy_TF = dy_TF if mask_TF is None else dy_TF * mask_TF
    if not up:
        return [activation.backward(dy_TF, x_TF)]
    gradients = [activation.backward(dy_TF * up[0], x_TF), activation.forward(x_TF) * dy_TF]
    return gradients if len(parts) == 2 else [torch.cat(gradients, 1)]
