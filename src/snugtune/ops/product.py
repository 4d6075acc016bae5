"""The product with a weight and its LoRA adapter, and its backward pass written by hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from snugtune.ops.holding import Held, current_held
from snugtune.ops.matmul import Matmul
from snugtune.ops.remaking import Recipe, recipe_of

# An adapter's casts are kept for backward where the input has at least this many times as many numbers.
_SLIGHT = 8


class Weighted(Protocol):
    matmul: Matmul
    transposed: bool

    @property
    def plain_weight(self) -> Tensor | None: ...

    def weight_OI(self) -> Tensor: ...


@dataclass
class Pieces:
    """Frozen layers under one adapter, whose results lie side by side. One weight is dequantized at a time."""

    layers: Sequence[Any]
    matmul: Matmul
    plain_weight: None = None

    def forward(self, x_TI: Tensor, y_TO: Tensor, scale: float, held: Held | None) -> Tensor:
        """`y_TO` comes with the adapter's product, and the weights' are added to it."""
        for layer, y_TP in zip(self.layers, self._split(y_TO), strict=True):
            y_TP.addmm_(x_TI, _weight_of(layer, held).t(), beta=scale)
        return y_TO

    def backward(self, dy_TO: Tensor, dx_TI: Tensor, scale: float, held: Held | None) -> Tensor:
        for number, (layer, dy_TP) in enumerate(zip(self.layers, self._split(dy_TO), strict=True)):
            dx_TI.addmm_(dy_TP, _weight_of(layer, held), beta=1 if number else scale)
        return dx_TI

    def _split(self, y_TO: Tensor) -> Sequence[Tensor]:
        return y_TO.split([each.out_features for each in self.layers], 1)


def project(
    layer: Weighted | Pieces,
    x_TI: Tensor,
    bias_O: Tensor | None,
    down_RI: Tensor | None = None,
    up_OR: Tensor | None = None,
    scale: float = 1.0,
    mask_TI: Tensor | None = None,
    is_unread: bool = False,
) -> Tensor:
    """x weight + bias + scale (x mask) down up."""
    operands = x_TI, layer.plain_weight, bias_O, down_RI, up_OR
    return _Linear.apply(layer, *operands, scale, mask_TI, is_unread, recipe_of(x_TI))


def _weight_of(layer: Weighted, held: Held | None) -> Tensor:
    # Joined plain weights are a view that is made for each call, and cost nothing.
    return held.get(layer, layer.weight_OI) if held and isinstance(layer, nn.Module) else layer.weight_OI()


class _Linear(torch.autograd.Function):
    """Keeps only the input, or its recipe, and its rank-R projection. A cast or dequantized weight is made anew."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: Any,
        x_TI: Tensor,
        weight: Tensor | None,
        bias_O: Tensor | None,
        down_RI: Tensor | None,
        up_OR: Tensor | None,
        scale: float,
        mask_TI: Tensor | None,
        is_unread: bool,
        recipe: Recipe | None,
    ) -> Tensor:
        matmul, dtype, low_TR = layer.matmul, x_TI.dtype, None
        held = current_held() if weight is None else None
        if down_RI is None or up_OR is None:
            y_TO = None if is_unread else matmul.by_weight(x_TI, _weight_of(layer, held).t())
        else:
            cast_down_RI, cast_up_OR = down_RI.to(dtype), up_OR.to(dtype)
            down_IR, up_RO = cast_down_RI.t(), cast_up_OR.t()
            if is_unread:
                y_TO, low_TR = None, matmul(x_TI if mask_TI is None else x_TI * mask_TI, down_IR)
            elif isinstance(layer, Pieces):
                low_TR = matmul(x_TI, down_IR)
                y_TO = layer.forward(x_TI, matmul(low_TR, up_RO), scale, held)
            elif mask_TI is None:
                y_TO, low_TR = matmul.adapted(x_TI, _weight_of(layer, held).t(), down_IR, up_RO, scale)
            else:
                low_TR = matmul(x_TI * mask_TI, down_IR)
                y_TO = matmul.plus_low_rank(x_TI, _weight_of(layer, held).t(), low_TR, up_RO, scale)
            # Keeping the casts saves a launch each, and is worth their memory while that is slight.
            if (down_RI.numel() + up_OR.numel()) * _SLIGHT <= x_TI.numel():
                down_RI, up_OR = cast_down_RI, cast_up_OR
        if y_TO is None:
            y_TO = x_TI.new_empty((len(x_TI), layer.out_features))
        elif bias_O is not None:
            y_TO.add_(bias_O.to(dtype))
        ctx.layer, ctx.scale, ctx.held, ctx.remake = layer, scale, held, recipe and recipe.make
        needs_input = low_TR is not None or ctx.needs_input_grad[2]
        inputs = () if not needs_input else recipe.inputs if recipe else (x_TI,)
        ctx.save_for_backward(low_TR, down_RI, up_OR, mask_TI, *inputs)
        return y_TO

    @staticmethod
    def backward(ctx: Any, dy_TO: Tensor) -> tuple[Tensor | None, ...]:
        layer, matmul, dtype, scale, held = ctx.layer, ctx.layer.matmul, dy_TO.dtype, ctx.scale, ctx.held
        low_TR, down_RI, up_OR, mask_TI, *inputs = ctx.saved_tensors
        _, needs_dx, needs_dweight, needs_dbias, *_ = ctx.needs_input_grad
        dy_TO = dy_TO.contiguous()
        dx_TI = dweight = dbias_O = ddown_RI = dup_OR = None
        if low_TR is None:
            dx_TI = matmul.by_weight(dy_TO, _weight_of(layer, held)) if needs_dx else None
        else:
            up_OR = up_OR.to(dtype)
            if needs_dx and mask_TI is None and not isinstance(layer, Pieces):
                dx_TI, dlow_TR = matmul.adapted(
                    dy_TO, _weight_of(layer, held), up_OR, down_RI.to(dtype), scale
                )
            else:
                dlow_TR = matmul(dy_TO, up_OR)
            if needs_dx and isinstance(layer, Pieces):
                dx_TI = layer.backward(dy_TO, matmul(dlow_TR, down_RI.to(dtype)), scale, held)
            if needs_dx and mask_TI is not None:
                dx_TI = matmul.by_weight(dy_TO, _weight_of(layer, held))
                dx_TI.addcmul_(matmul(dlow_TR, down_RI.to(dtype)), mask_TI, value=scale)
            dup_OR = matmul.thin(dy_TO.t(), low_TR, scale)
        if inputs:
            # Made only now, when a dequantized weight has gone.
            x_TI = ctx.remake(*inputs).view(len(dy_TO), -1) if ctx.remake else inputs[0]
        if low_TR is not None:
            ddown_RI = matmul.thin(dlow_TR.t(), x_TI if mask_TI is None else x_TI * mask_TI, scale)
        if needs_dweight:
            dweight = matmul.over_tokens(x_TI, dy_TO) if layer.transposed else matmul.over_tokens(dy_TO, x_TI)
        if needs_dbias:
            dbias_O = dy_TO.sum(0)
        return None, dx_TI, dweight, dbias_O, ddown_RI, dup_OR, None, None, None, None
