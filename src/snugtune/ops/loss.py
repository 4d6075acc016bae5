"""The output head with its cross-entropy, a chunk of positions at a time, so that full logits never exist."""

from typing import Any

import torch
from torch import Tensor, nn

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
        return logits.index_add(-1, self.ids_N, (inputs[0].float() @ self().t()).to(logits.dtype))


class HeadLoss(nn.Module):
    """From the hidden states of trained positions to the sum of their losses."""

    def __init__(
        self,
        head: Any,
        new_rows: NewRows | None,
        matmul: Matmul,
        chunk: int,
        smoothing: float,
        soft_cap: float | None = None,
        mixes_dtypes: bool = False,
    ) -> None:
        """A card's kernels can cast as they go. A CPU's would make whole copies, which no trace sees."""
        super().__init__()
        self.mixes_dtypes = mixes_dtypes
        self.head, self.new_rows, self.matmul = head, new_rows, matmul
        self.chunk, self.smoothing, self.soft_cap = chunk, smoothing, soft_cap

    def forward(self, hidden_TD: Tensor, labels_T: Tensor) -> Tensor:
        rows_ND = None if self.new_rows is None else self.new_rows()
        with labelled("loss"):
            return _HeadLoss.apply(
                self, torch.is_grad_enabled(), labels_T, hidden_TD, self.head.weight, rows_ND
            )

    def logits(self, hidden_TD: Tensor) -> Tensor:
        """In fp32, for a few positions and with no gradient."""
        logits_TV = self.matmul(hidden_TD, self.head.weight.to(self.matmul.dtype).t()).float()
        if self.new_rows is not None:
            logits_TV.index_add_(1, self.new_rows.ids_N, hidden_TD.float() @ self.new_rows().t())
        return logits_TV.div_(self.soft_cap).tanh_().mul_(self.soft_cap) if self.soft_cap else logits_TV


class _HeadLoss(torch.autograd.Function):
    """Works out the gradients while each chunk's logits are at hand; backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: HeadLoss,
        needs_grad: bool,
        labels_T: Tensor,
        hidden_TD: Tensor,
        weight_VD: Tensor,
        rows_ND: Tensor | None,
    ) -> Tensor:
        matmul, smoothing = layer.matmul, layer.smoothing if layer.training else 0.0
        dhidden_TD = torch.empty_like(hidden_TD) if needs_grad else None
        dweight_VD = drows_ND = None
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
            if rows_ND is not None and layer.new_rows is not None:
                logits_CV = logits_CV.float().index_add_(
                    1, layer.new_rows.ids_N, hidden_CD.float() @ rows_ND.t()
                )
            slope_CV = None
            if layer.soft_cap:
                logits_CV = logits_CV.float().div_(layer.soft_cap).tanh_()
                slope_CV = logits_CV.square().neg_().add_(1)
                logits_CV.mul_(layer.soft_cap)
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
            del dlogits_CV
        ctx.gradients = [dhidden_TD, dweight_VD, drows_ND]
        return total

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        (dhidden_TD, *others), ctx.gradients = ctx.gradients, None
        # In fp32, since a loss scale may itself be beyond fp16's range.
        dhidden_TD = dhidden_TD.float().mul_(dtotal).to(dhidden_TD.dtype)
        return None, None, None, dhidden_TD, *(each if each is None else each.mul_(dtotal) for each in others)
