"""The output head with its cross-entropy, a chunk of positions at a time, so that full logits never exist."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugtune.ops.fused_loss import FusedLoss
from snugtune.ops.kernels.kernel import KERNELS
from snugtune.ops.labels import labelled
from snugtune.ops.matmul import Matmul
from snugtune.ops.plain_loss import PlainLoss, WeighedLater


class NewRows(nn.Module):
    """A trained change to a few rows of a frozen head, for tokens that the model has never written."""

    def __init__(self, ids_N: Tensor, change_ND: Tensor, gain: float) -> None:
        super().__init__()
        self.ids_N = nn.Buffer(ids_N, persistent=False)
        self.change_ND = nn.Parameter(change_ND)
        # Adam moves each number by about the learning rate, and these rows have much further to go.
        self.gain = gain

    def forward(self) -> Tensor:
        return self.change_ND.float() * self.gain

    def add_to_logits(self, _head: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        """A forward hook for the model's own head."""
        if not logits.numel():
            return logits
        return logits.index_add(-1, self.ids_N, (inputs[0].float() @ self().t()).to(logits.dtype))


@dataclass(frozen=True)
class HeadFormula:
    """logits = cap(scale * (hidden weight + bias) + offset), for the first `rows` tokens of the vocabulary."""

    scale: float = 1.0
    soft_cap: float | None = None
    # The name of a tensor in the model that is added to the logits.
    offset: str | None = None
    rows: int | None = None


class Head(nn.Module):
    """From hidden states to the sum of their losses, or to logits. With no formula, they are logits already."""

    def __init__(
        self,
        model: Any,
        formula: HeadFormula | None,
        new_rows: NewRows | None,
        matmul: Matmul,
        chunk: int,
        mixes_dtypes: bool = False,
    ) -> None:
        """A card's kernels can cast as they go. A CPU's would make whole copies, which no trace sees."""
        super().__init__()
        self.output, self.new_rows, self._model = model.get_output_embeddings(), new_rows, (model,)
        self.formula, self.matmul, self.chunk, self.mixes_dtypes = formula, matmul, chunk, mixes_dtypes
        self.vocabulary = len(self.output.weight)

    def forward(
        self, hidden_TD: Tensor, labels_T: Tensor, smoothing: float = 0.0, each: bool = False
    ) -> Tensor:
        """With `each`, every position's own loss in place of their sum."""
        rows_ND = None if self.new_rows is None else self.new_rows()
        with labelled("loss"):
            if self.formula is None:
                return functional.cross_entropy(
                    hidden_TD.float(),
                    labels_T,
                    reduction="none" if each else "sum",
                    label_smoothing=smoothing,
                )
            operands = self._operands(hidden_TD, self.formula)
            if each and any(part is not None and part.requires_grad for part in (*operands[1:], rows_ND)):
                return WeighedLater.apply(self, smoothing, labels_T, *operands, rows_ND)
            # The new rows' logits are summed in fp32, which the kernel has no room for.
            if KERNELS.is_on and torch.is_grad_enabled() and rows_ND is None:
                return FusedLoss.apply(
                    self.matmul, self.chunk, smoothing, self.formula.soft_cap, each, labels_T, *operands
                )
            return PlainLoss.apply(
                self, smoothing, torch.is_grad_enabled(), each, labels_T, *operands, rows_ND
            )

    def logits(self, hidden_TD: Tensor) -> Tensor:
        """In fp32, for a few positions and with no gradient."""
        if self.formula is None:
            return hidden_TD.float()
        (hidden_TD, weight_VD, bias_V), cap = self._operands(hidden_TD, self.formula), self.formula.soft_cap
        logits_TV = self.matmul(hidden_TD, weight_VD.to(self.matmul.dtype).t()).float()
        if bias_V is not None:
            logits_TV.add_(bias_V)
        if self.new_rows is not None:
            logits_TV.index_add_(1, self.new_rows.ids_N, hidden_TD.float() @ self.new_rows().t())
        return logits_TV.div_(cap).tanh_().mul_(cap) if cap else logits_TV

    def product(self, hidden: Tensor) -> Tensor:
        """What the model's own output layer gives, whatever dtype it is stored in."""
        weight_VD, bias_V, dtype = self.output.weight, self.output.bias, self.matmul.dtype
        bias_V = None if bias_V is None else bias_V.to(dtype)
        return functional.linear(hidden.to(dtype), weight_VD.to(dtype), bias_V)

    def _operands(self, hidden_TD: Tensor, formula: HeadFormula) -> tuple[Tensor, Tensor, Tensor | None]:
        weight_VD, bias_V = self.output.weight, self.output.bias
        if formula.scale != 1:
            hidden_TD, bias_V = hidden_TD * formula.scale, None if bias_V is None else bias_V * formula.scale
        if formula.offset:
            offset_V = operator.attrgetter(formula.offset)(self._model[0]).flatten()
            bias_V = offset_V if bias_V is None else bias_V + offset_V
        if formula.rows:
            weight_VD, bias_V = weight_VD[: formula.rows], None if bias_V is None else bias_V[: formula.rows]
        return hidden_TD.to(self.matmul.dtype), weight_VD, bias_V
