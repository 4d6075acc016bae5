"""The head's loss in PyTorch's own operations, a chunk of positions at a time."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from snugtune.ops.labels import labelled

if TYPE_CHECKING:
    from snugtune.ops.loss import Head


class PlainLoss(torch.autograd.Function):
    """Works out the gradients while each chunk's logits are at hand; backward only scales them.

    A loss for `each` position needs a frozen head, since a head's gradient is summed over the positions.
    """

    @staticmethod
    def forward(
        ctx: Any, layer: "Head", smoothing: float, needs_grad: bool, each: bool, *operands: Any
    ) -> Tensor:
        losses_T, ctx.gradients = _by_chunks(layer, smoothing, needs_grad, None, *operands)
        return losses_T if each else losses_T.sum()

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, None, None, None, *scaled(gradients, dlosses)


class WeighedLater(torch.autograd.Function):
    """Each position's loss under a trained head. Only backward knows their weights, so it makes the logits again."""

    @staticmethod
    def forward(ctx: Any, layer: "Head", smoothing: float, *operands: Any) -> Tensor:
        ctx.save_for_backward(*operands)
        ctx.layer, ctx.smoothing = layer, smoothing
        return _by_chunks(layer, smoothing, False, None, *operands)[0]

    @staticmethod
    def backward(ctx: Any, dlosses_T: Tensor) -> tuple[Tensor | None, ...]:
        with labelled("loss"):
            # Weights of at most one, since a loss scale may be beyond fp16's range.
            largest = dlosses_T.abs().amax().clamp_min(1e-30)
            weights_T1 = dlosses_T[:, None] / largest
            gradients = _by_chunks(ctx.layer, ctx.smoothing, True, weights_T1, *ctx.saved_tensors)[1]
            return None, None, None, *scaled(gradients, largest)


def scaled(gradients: list[Any], factor: Tensor) -> list[Tensor | None]:
    dhidden_TD, *others = gradients
    # With a dimension, the factor makes the product one in fp32. A loss scale may be beyond fp16's range.
    dhidden_TD.mul_(factor.reshape(-1, 1))
    return [dhidden_TD, *(each if each is None else each.mul_(factor) for each in others)]


def _by_chunks(
    layer: "Head",
    smoothing: float,
    needs_grad: bool,
    weights_T1: Tensor | None,
    labels_T: Tensor,
    hidden_TD: Tensor,
    weight_VD: Tensor,
    bias_V: Tensor | None,
    rows_ND: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Each position's loss, and the gradients of their sum for the last four arguments."""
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
    losses_T1 = hidden_TD.new_empty((len(labels_T), 1), dtype=torch.float32)

    # Equal chunks, since a tiny last one would read the whole head for little.
    chunks = -(-len(labels_T) // layer.chunk)
    size = -(-len(labels_T) // chunks)
    for start in range(0, len(labels_T), size):
        hidden_CD, labels_C1 = hidden_TD[start : start + size], labels_T[start : start + size, None]
        narrow_CV = logits_CV = matmul(hidden_CD, weight_VD.t())
        if bias_V is not None:
            logits_CV.add_(bias_V)
        if rows_ND is not None and layer.new_rows is not None:
            logits_CV = logits_CV.float().index_add_(1, layer.new_rows.ids_N, hidden_CD.float() @ rows_ND.t())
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
        torch.sub(sum_C1.log(), picked_C1, out=losses_T1[start : start + size])
        if dhidden_TD is None:
            del narrow_CV, logits_CV, slope_CV
            continue

        # Probabilities less the target, all times `sum_C1` until the last pass.
        logits_CV.scatter_add_(1, labels_C1, sum_C1 * (smoothing - 1))
        if smoothing:
            logits_CV.sub_(sum_C1, alpha=smoothing / len(weight_VD))
        if slope_CV is not None:
            logits_CV.mul_(slope_CV)
        if weights_T1 is not None:
            sum_C1.div_(weights_T1[start : start + size])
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
    return losses_T1[:, 0], [dhidden_TD, dweight_VD, dbias_V, drows_ND]
