"""A linear layer with an optional LoRA adapter."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from snugtune.ops.dropout import Dropout
from snugtune.ops.joining import as_one
from snugtune.ops.matmul import Matmul
from snugtune.ops.product import project

# DoRA divides each row by its length, or by this if that is less, so that a row of zeros stays zeros.
LEAST_LENGTH = 1e-30


class Linear(nn.Module):
    """Takes the place of `nn.Linear`, or of GPT-2's `Conv1D`, whose weight is `transposed`."""

    def __init__(
        self, weight: nn.Parameter, bias: nn.Parameter | None, matmul: Matmul, transposed: bool
    ) -> None:
        super().__init__()
        self.weight: Tensor = weight
        self.bias = bias
        self.matmul = matmul
        self.transposed = transposed
        self.out_features, self.in_features = weight.shape[::-1] if transposed else weight.shape
        self.adapter: Adapter | None = None
        # A quantized weight's tensors, where they stay on the device. They are parameters, so that they shard.
        self.packed: nn.ParameterList | None = None
        self._fetch: Callable[[torch.dtype], Tensor] | None = None
        self._is_unread = False

    def keep_weight_elsewhere(self, fetch: Callable[[torch.dtype], Tensor], device: torch.device) -> None:
        """For a quantized or streamed weight, which `fetch` produces whenever it is needed."""
        self._fetch = fetch
        # An empty one stays, since models ask a weight for its dtype and its device.
        del self.weight
        self.weight = nn.Buffer(
            torch.empty(0, dtype=self.matmul.outer_dtype, device=device), persistent=False
        )

    @property
    def plain_weight(self) -> Tensor | None:
        """None where the weight is kept elsewhere."""
        return self.weight if self._fetch is None else None

    def weight_OI(self) -> Tensor:
        weight = self._fetch(self.matmul.dtype) if self._fetch else self.weight.to(self.matmul.dtype)
        return weight.t() if self.transposed else weight

    def replay(self, x: Tensor, part: int) -> Tensor:
        """A call that computes only what backward keeps. Its result has no values."""
        self._is_unread = True
        try:
            return self(x, part)
        finally:
            self._is_unread = False

    def forward(self, x: Tensor, part: int = 0) -> Tensor:
        x_TI = (x if x.dim() == 2 else x.reshape(-1, self.in_features)).to(self.matmul.outer_dtype)
        adapter = self.adapter
        if adapter is None:
            y_TO = project(self, x_TI, self.bias, is_unread=self._is_unread)
        elif adapter.magnitude_O is not None:
            y_TO = self._with_magnitude(x_TI, adapter, adapter.magnitude_O)
        else:
            mask_TI = adapter.dropout.mask(x_TI.shape, part)
            down_RI, up_OR = as_one([(adapter.down_RI, adapter.up_OR)], x_TI.dtype)
            y_TO = project(self, x_TI, self.bias, down_RI, up_OR, adapter.scale, mask_TI, self._is_unread)
        if x.dim() == 2:
            return y_TO
        # transformers' own forward is calling, and expects its dtype back unless that would overflow.
        y = y_TO.contiguous().view(*x.shape[:-1], self.out_features)
        return y if self.matmul.rescaled else y.to(x.dtype)

    def dora_factor(self) -> Tensor:
        """For each output, its trained magnitude over the length of its adapted row, which gets no gradient."""
        adapter = self.adapter
        assert adapter is not None and adapter.magnitude_O is not None
        with torch.no_grad():
            pair = adapter.up_OR.float(), adapter.down_RI.float()
            adapted_OI = torch.addmm(self.weight_OI().float(), *pair, alpha=adapter.scale)
            length_O = torch.linalg.vector_norm(adapted_OI, dim=1).clamp_min_(LEAST_LENGTH)
        return adapter.magnitude_O / length_O

    def _with_magnitude(self, x_TI: Tensor, adapter: "Adapter", magnitude_O: Tensor) -> Tensor:
        """A replay computes the product too, since the magnitude's gradient needs it."""
        down_RI, up_OR = as_one([(adapter.down_RI, adapter.up_OR)], x_TI.dtype)
        y_TO = project(self, x_TI, None, down_RI, up_OR, adapter.scale)
        factor_O = self.dora_factor() if magnitude_O.requires_grad else adapter.factor_O
        assert factor_O is not None
        # A scale of zero switches the whole adapter off.
        wide_TO = y_TO * (factor_O if adapter.scale else factor_O * 0 + 1)
        return (wide_TO if self.bias is None else wide_TO.add_(self.bias)).to(y_TO.dtype)


class Adapter(nn.Module):
    """LoRA's two matrices: PEFT's `lora_A` is `down_RI` and its `lora_B` is `up_OR`. DoRA adds `magnitude_O`."""

    def __init__(
        self,
        down_RI: Tensor,
        up_OR: Tensor,
        scale: float,
        dropout: Dropout,
        magnitude_O: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.down_RI = nn.Parameter(down_RI)
        self.up_OR = nn.Parameter(up_OR)
        self.scale = scale
        self.dropout = dropout
        self.magnitude_O = None if magnitude_O is None else nn.Parameter(magnitude_O)
        # `Linear.dora_factor` of an adapter that is not being trained, which generation would repeat for each token.
        self.factor_O = (
            None if magnitude_O is None else nn.Buffer(torch.ones_like(magnitude_O), persistent=False)
        )
