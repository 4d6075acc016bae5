"""The experts of one layer, a few at a time, with their backward pass written by hand."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugtune.ops.experts.routing import Group, Routing, block_rows
from snugtune.ops.experts.stack import Products, Stack
from snugtune.ops.matmul import Matmul
from snugtune.spec.setup import ExpertsKernel

# oneDNN compiles code for each shape of product, so an expert's rows are padded to a multiple of this.
_ONEDNN_ROWS = 16


class Experts(nn.Module):
    """The sum, over a token's experts, of share * down(activation(up(x)))."""

    def __init__(
        self,
        up: Stack,
        down: Stack,
        activation: Callable[[Tensor], Tensor],
        matmul: Matmul,
        kernel: ExpertsKernel,
        is_card: bool,
    ) -> None:
        super().__init__()
        self.up, self.down, self.matmul, self.kernel = up, down, matmul, kernel
        self._pads = matmul.kernel == "onednn" or (matmul.dtype == torch.bfloat16 and not is_card)
        # In a tuple, so that a module does not become a child of this one too.
        self._activation = (activation,)
        # Whether what `up` gives is kept for backward. Making it again there needs no further copy of a weight.
        self.keeps_hidden = False

    def forward(self, x_TD: Tensor, experts_TK: Tensor, shares_TK: Tensor, is_unread: bool = False) -> Tensor:
        """`is_unread` is for a replay that is only after what backward needs."""
        dtype, count = self.matmul.outer_dtype, self.up.count
        # A number past the last expert means none.
        shares_TK, experts_TK = (shares_TK * (experts_TK < count)).to(dtype), experts_TK.clamp_max(count - 1)
        keeps = self.keeps_hidden and torch.is_grad_enabled()
        trainable = *self.up.trainable(), *self.down.trainable()
        y_TD = _Experts.apply(self, keeps, is_unread, x_TD.to(dtype), experts_TK, shares_TK, *trainable)
        return y_TD if self.matmul.rescaled else y_TD.to(x_TD.dtype)

    def activate(self, hidden_H: Tensor) -> Tensor:
        activated_F = self._activation[0](hidden_H.flatten(0, -2))
        return activated_F.unflatten(0, hidden_H.shape[:-1]).to(hidden_H.dtype)

    def route(self, experts_TK: Tensor) -> tuple[Routing, Iterator[Group]]:
        count = self.up.count
        if self.kernel == "loop":
            routing = Routing(experts_TK, count, _ONEDNN_ROWS if self._pads else 1)
            return routing, routing.by_expert()
        routing = Routing(experts_TK, count, block_rows(experts_TK, count))
        return routing, routing.in_blocks(self.up.in_features * self.up.out_features)


class _Sum:
    """Adds up each token's rows, in an order that is the same in every run."""

    def __init__(self, x_TD: Tensor, experts_TK: Tensor, width: int, kernel: ExpertsKernel) -> None:
        self._shape, self._dtype, self._by_token = experts_TK.shape, x_TD.dtype, kernel == "loop"
        # One expert has no token twice. Several blocks may, so each slot has a row to itself.
        self._total = (
            x_TD.new_zeros((len(x_TD) + 1, width), dtype=torch.float32)
            if self._by_token
            else x_TD.new_empty((experts_TK.numel() + 1, width))
        )

    def add(self, group: Group, rows: Tensor) -> None:
        if self._by_token:
            self._total.index_add_(0, group.tokens, rows.float())
        else:
            self._total.index_copy_(0, group.slots.flatten(), rows.flatten(0, 1))

    def result(self) -> Tensor:
        total = self._total[:-1]
        return total.to(self._dtype, copy=True) if self._by_token else total.unflatten(0, self._shape).sum(1)


def _with_zeros(x: Tensor) -> Tensor:
    """A last row, for padding to read."""
    return functional.pad(x, (0, 0, 0, 1))


class _Experts(torch.autograd.Function):
    """Each group is a call of its own, so that what it made is freed before the next."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: Experts,
        keeps: bool,
        is_unread: bool,
        x_TD: Tensor,
        experts_TK: Tensor,
        shares_TK: Tensor,
        *_trainable: Tensor | None,
    ) -> Tensor:
        ctx.layer = layer
        if (is_unread and not keeps) or not len(x_TD):
            ctx.save_for_backward(x_TD, experts_TK, shares_TK, None)
            return x_TD.new_zeros((len(x_TD), layer.down.out_features))
        routing, groups = layer.route(experts_TK)
        up, down = Products(layer.up, layer.matmul), Products(layer.down, layer.matmul)
        padded_TD, shares_S1 = _with_zeros(x_TD), _with_zeros(shares_TK.reshape(-1, 1))
        kept_RH = x_TD.new_empty((routing.blocks * routing.block, layer.up.out_features)) if keeps else None
        y_TD = _Sum(x_TD, experts_TK, layer.down.out_features, layer.kernel)

        def compute(group: Group) -> None:
            hidden_H = up.forward(group, functional.embedding(group.tokens, padded_TD), up.weight_OI(group))
            if kept_RH is not None:
                kept_RH[group.rows] = hidden_H.flatten(0, -2)
            share_1 = functional.embedding(group.slots, shares_S1)
            inner_F = layer.activate(hidden_H) * share_1
            y_TD.add(group, down.forward(group, inner_F, down.weight_OI(group), share_1))

        for group in groups:
            compute(group)
        ctx.save_for_backward(x_TD, experts_TK, shares_TK, kept_RH)
        return y_TD.result()

    @staticmethod
    def backward(ctx: Any, dy_TD: Tensor) -> tuple[Tensor | None, ...]:
        layer, needs = ctx.layer, ctx.needs_input_grad[6:]
        x_TD, experts_TK, shares_TK, kept_RH = ctx.saved_tensors
        up, down = Products(layer.up, layer.matmul, needs[:4]), Products(layer.down, layer.matmul, needs[4:])
        padded_TD, dy_TD, shares_S1 = map(_with_zeros, (x_TD, dy_TD, shares_TK.reshape(-1, 1)))
        dx_TD, dshares_S = (
            _Sum(x_TD, experts_TK, x_TD.shape[1], layer.kernel),
            shares_S1.new_empty(len(shares_S1)),
        )

        def through_down(group: Group, hidden_H: Tensor) -> Tensor:
            with torch.enable_grad():
                activated_F = layer.activate(hidden_H.requires_grad_())
            dy_D, share_1 = (
                functional.embedding(group.tokens, dy_TD),
                functional.embedding(group.slots, shares_S1),
            )
            dinner_F = down.backward(group, activated_F * share_1, dy_D, down.weight_OI(group), share_1)
            dshare = (dinner_F * activated_F).sum(-1)
            if down.bias_EO is not None:
                dshare += (dy_D @ group.of(down.bias_EO).unsqueeze(-1)).squeeze(-1)
            dshares_S.index_copy_(0, group.slots.flatten(), dshare.flatten())
            return torch.autograd.grad(activated_F, hidden_H, dinner_F.mul_(share_1))[0]

        def compute(group: Group) -> None:
            x_D, weight_HD = functional.embedding(group.tokens, padded_TD), up.weight_OI(group)
            if kept_RH is None:
                dhidden_H = through_down(group, up.forward(group, x_D, weight_HD))
            else:
                dhidden_H = through_down(group, kept_RH[group.rows].unflatten(0, group.slots.shape).detach())
            dx_TD.add(group, up.backward(group, x_D, dhidden_H, weight_HD))

        for group in layer.route(experts_TK)[1] if len(x_TD) else ():
            compute(group)
        dshares_TK = dshares_S[:-1].view(shares_TK.shape)
        return None, None, None, dx_TD.result(), None, dshares_TK, *up.gradients(), *down.gradients()
