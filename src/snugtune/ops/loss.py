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
    # The model's name for a tensor of its own that it adds.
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

    def forward(self, hidden_TD: Tensor, labels_T: Tensor, smoothing: float = 0.0) -> Tensor:
        rows_ND = None if self.new_rows is None else self.new_rows()
        with labelled("loss"):
            if self.formula is None:
                return functional.cross_entropy(
                    hidden_TD.float(), labels_T, reduction="sum", label_smoothing=smoothing
                )
            operands = self._operands(hidden_TD, self.formula)
            # The new rows' logits are summed in fp32, which the kernel has no room for.
            if KERNELS.is_on and torch.is_grad_enabled() and rows_ND is None:
                return FusedLoss.apply(self.chunk, smoothing, self.formula.soft_cap, labels_T, *operands)
            return _HeadLoss.apply(self, smoothing, torch.is_grad_enabled(), labels_T, *operands, rows_ND)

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


class _HeadLoss(torch.autograd.Function):
    """Works out the gradients while each chunk's logits are at hand; backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: Head,
        smoothing: float,
        needs_grad: bool,
        labels_T: Tensor,
        hidden_TD: Tensor,
        weight_VD: Tensor,
        bias_V: Tensor | None,
        rows_ND: Tensor | None,
    ) -> Tensor:
        matmul, cap = layer.matmul, layer.formula and layer.formula.soft_cap
        dhidden_TD = torch.empty_like(hidden_TD) if needs_grad else None
        dweight_VD = dbias_V = drows_ND = None
        if needs_grad and bias_V is not None and bias_V.requires_grad:
            dbias_V = torch.zeros_like(bias_V)
        if needs_grad and weight_VD.requires_grad:
            dweight_VD = torch.zeros_like(weight_VD)
        if needs_grad and rows_ND is not None:
            drows_ND = torch.zeros_like(rows_ND)
        weight_VD = weight_VD.to(matmul.dtype)
        total = hidden_TD.new_zeros((), dtype=torch.float32)

        # Equal chunks, since a tiny last one would read the whole head for little.
        chunks = -(-len(labels_T) // layer.chunk)
        size = -(-len(labels_T) // chunks)
        for start in range(0, len(labels_T), size):
            hidden_CD, labels_C1 = hidden_TD[start : start + size], labels_T[start : start + size, None]
            narrow_CV = logits_CV = matmul(hidden_CD, weight_VD.t())
            if bias_V is not None:
                logits_CV.add_(bias_V)
            if rows_ND is not None and layer.new_rows is not None:
                logits_CV = logits_CV.float().index_add_(
                    1, layer.new_rows.ids_N, hidden_CD.float() @ rows_ND.t()
                )
            slope_CV = None
            if cap:
                logits_CV = logits_CV.float().div_(cap).tanh_()
                slope_CV = logits_CV.square().neg_().add_(1)
                logits_CV.mul_(cap)
            # The same memory, in fp32, holds in turn the logits, their exponentials and their gradient.
            top_C1 = logits_CV.amax(1, keepdim=True).float()
            is_mixed = layer.mixes_dtypes and narrow_CV.dtype != torch.float32
            logits_CV = (
                logits_CV - top_C1 if is_mixed and logits_CV is narrow_CV else logits_CV.float().sub_(top_C1)
            )
            picked_C1 = logits_CV.gather(1, labels_C1)
            if smoothing:
                picked_C1.lerp_(logits_CV.mean(1, keepdim=True), smoothing)
            sum_C1 = logits_CV.exp_().sum(1, keepdim=True)
            total.add_(sum_C1.log().sub_(picked_C1).sum())
            if dhidden_TD is None:
                del narrow_CV, logits_CV, slope_CV
                continue

            # Probabilities less the target, all times `sum_C1` until the last pass.
            logits_CV.scatter_add_(1, labels_C1, sum_C1 * (smoothing - 1))
            if smoothing:
                logits_CV.sub_(sum_C1, alpha=smoothing / len(weight_VD))
            if slope_CV is not None:
                logits_CV.mul_(slope_CV)
            dnew_CN = None if layer.new_rows is None else logits_CV[:, layer.new_rows.ids_N].div_(sum_C1)
            dlogits_CV = torch.div(logits_CV, sum_C1, out=narrow_CV if is_mixed else logits_CV)
            if dlogits_CV.dtype != narrow_CV.dtype:
                dlogits_CV = narrow_CV.copy_(dlogits_CV)
            del narrow_CV, logits_CV, slope_CV
            dhidden_CD = dhidden_TD[start : start + size].copy_(matmul(dlogits_CV, weight_VD))
            if dnew_CN is not None and drows_ND is not None and rows_ND is not None:
                drows_ND.addmm_(dnew_CN.t(), hidden_CD.float())
                dhidden_CD.add_(dnew_CN @ rows_ND)
            if dweight_VD is not None and dweight_VD.dtype == matmul.dtype:
                dweight_VD.addmm_(dlogits_CV.t(), hidden_CD)
            elif dweight_VD is not None:
                dweight_VD.add_(matmul(dlogits_CV.t(), hidden_CD))
            if dbias_V is not None:
                dbias_V.add_(dlogits_CV.sum(0))
            del dlogits_CV
        ctx.gradients = [dhidden_TD, dweight_VD, dbias_V, drows_ND]
        return total

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        (dhidden_TD, *others), ctx.gradients = ctx.gradients, None
        # In fp32, since a loss scale may itself be beyond fp16's range.
        dhidden_TD = dhidden_TD.float().mul_(dtotal).to(dhidden_TD.dtype)
        return (
            None,
            None,
            None,
            None,
            dhidden_TD,
            *(each if each is None else each.mul_(dtotal) for each in others),
        )
