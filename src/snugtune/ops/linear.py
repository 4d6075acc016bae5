"""A linear layer with an optional LoRA adapter, and their backward pass written by hand."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from snugtune.ops.dropout import Dropout
from snugtune.ops.matmul import Matmul


class Linear(nn.Module):
    """Takes the place of `nn.Linear`, or of GPT-2's `Conv1D`, whose weight is `transposed`."""

    def __init__(
        self, weight: nn.Parameter, bias: nn.Parameter | None, matmul: Matmul, transposed: bool
    ) -> None:
        super().__init__()
        self.weight: nn.Parameter | None = weight
        self.bias = bias
        self.matmul = matmul
        self.transposed = transposed
        self.out_features, self.in_features = weight.shape[::-1] if transposed else weight.shape
        self.adapter: Adapter | None = None
        # A quantized weight's tensors, where they stay on the device. They are parameters, so that they shard.
        self.packed: nn.ParameterList | None = None
        self._fetch: Callable[[torch.dtype], Tensor] | None = None

    def keep_weight_elsewhere(self, fetch: Callable[[torch.dtype], Tensor]) -> None:
        """For a quantized or streamed weight, which `fetch` produces whenever it is needed."""
        self.weight, self._fetch = None, fetch

    def weight_OI(self) -> Tensor:
        if self.weight is not None:
            weight = self.weight.to(self.matmul.dtype)
        else:
            assert self._fetch is not None
            weight = self._fetch(self.matmul.dtype)
        return weight.t() if self.transposed else weight

    def forward(self, x: Tensor, part: int = 0) -> Tensor:
        x_TI = (x if x.dim() == 2 else x.reshape(-1, self.in_features)).to(self.matmul.outer_dtype)
        adapter = self.adapter
        if adapter is None:
            y_TO = _Linear.apply(self, x_TI, self.weight, self.bias, None, None, None)
        else:
            mask_TI = adapter.dropout.mask(x_TI.shape, part)
            y_TO = _Linear.apply(self, x_TI, self.weight, self.bias, adapter.down_RI, adapter.up_OR, mask_TI)
        if x.dim() == 2:
            return y_TO
        # transformers' own forward is calling, and expects its dtype back unless that would overflow.
        return y_TO.view(*x.shape[:-1], -1).to(y_TO.dtype if self.matmul.rescaled else x.dtype)


class Adapter(nn.Module):
    """LoRA's two matrices: PEFT's `lora_A` is `down_RI` and its `lora_B` is `up_OR`."""

    def __init__(self, down_RI: Tensor, up_OR: Tensor, scale: float, dropout: Dropout) -> None:
        super().__init__()
        self.down_RI = nn.Parameter(down_RI)
        self.up_OR = nn.Parameter(up_OR)
        self.scale = scale
        self.dropout = dropout


class _Linear(torch.autograd.Function):
    """Keeps only the input and its rank-R projection. A cast or dequantized weight is made anew in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: Linear,
        x_TI: Tensor,
        weight: Tensor | None,
        bias_O: Tensor | None,
        down_RI: Tensor | None,
        up_OR: Tensor | None,
        mask_TI: Tensor | None,
    ) -> Tensor:
        matmul, dtype = layer.matmul, x_TI.dtype
        low_TR = None
        if down_RI is not None and up_OR is not None and layer.adapter is not None:
            low_TR = matmul(x_TI if mask_TI is None else x_TI * mask_TI, down_RI.to(dtype).t())
            low_TR.mul_(layer.adapter.scale)
            y_TO = matmul.plus_low_rank(x_TI, layer.weight_OI().t(), low_TR, up_OR.to(dtype).t())
        else:
            y_TO = matmul.by_weight(x_TI, layer.weight_OI().t())
        if bias_O is not None:
            y_TO.add_(bias_O.to(dtype))
        ctx.layer = layer
        needs_input = low_TR is not None or ctx.needs_input_grad[2]
        ctx.save_for_backward(x_TI if needs_input else None, low_TR, down_RI, up_OR, mask_TI)
        return y_TO

    @staticmethod
    def backward(ctx: Any, dy_TO: Tensor) -> tuple[Tensor | None, ...]:
        layer, matmul, dtype = ctx.layer, ctx.layer.matmul, dy_TO.dtype
        x_TI, low_TR, down_RI, up_OR, mask_TI = ctx.saved_tensors
        _, needs_dx, needs_dweight, needs_dbias, *_ = ctx.needs_input_grad
        dy_TO = dy_TO.contiguous()
        dx_TI = matmul.by_weight(dy_TO, layer.weight_OI()) if needs_dx else None
        dweight = dbias_O = ddown_RI = dup_OR = None
        if needs_dweight:
            dweight = matmul.over_tokens(x_TI, dy_TO) if layer.transposed else matmul.over_tokens(dy_TO, x_TI)
        if needs_dbias:
            dbias_O = dy_TO.sum(0)
        if low_TR is not None:
            dlow_TR = matmul(dy_TO, up_OR.to(dtype)).mul_(layer.adapter.scale)
            dup_OR = matmul(low_TR.t(), dy_TO).t().contiguous()
            ddown_RI = matmul(dlow_TR.t(), x_TI if mask_TI is None else x_TI * mask_TI)
            if dx_TI is not None and mask_TI is None:
                dx_TI.addmm_(dlow_TR, down_RI.to(dtype))
            elif dx_TI is not None:
                dx_TI.addcmul_(matmul(dlow_TR, down_RI.to(dtype)), mask_TI)
        return None, dx_TI, dweight, dbias_O, ddown_RI, dup_OR, None
