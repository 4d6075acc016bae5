"""The head's loss on the fused kernel: for each chunk of positions, two products and one launch between them."""

from typing import Any

import torch
from torch import Tensor

from snugtune.ops.kernels.loss import cross_entropy
from snugtune.ops.matmul import Matmul
from snugtune.ops.plain_loss import scaled


class FusedLoss(torch.autograd.Function):
    """Like the plain one, it works out the gradients while the logits are at hand, and backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        matmul: Matmul,
        chunk: int,
        smoothing: float,
        cap: float | None,
        each: bool,
        labels_T: Tensor,
        hidden_TD: Tensor,
        weight_VD: Tensor,
        bias_V: Tensor | None,
    ) -> Tensor:
        dhidden_TD = hidden_TD.new_empty(hidden_TD.shape)
        dweight_VD = torch.zeros_like(weight_VD) if weight_VD.requires_grad else None
        dbias_V = torch.zeros_like(bias_V) if bias_V is not None and bias_V.requires_grad else None
        weight_VD = weight_VD.to(hidden_TD.dtype)
        losses_T1 = hidden_TD.new_empty((len(labels_T), 1), dtype=torch.float32)
        # Equal chunks, since a tiny last one would read the whole head for little.
        chunks = -(-len(labels_T) // chunk)
        by_position = hidden_TD, dhidden_TD, labels_T.contiguous()[:, None], losses_T1
        for hidden_CD, dhidden_CD, labels_C1, losses_C1 in zip(
            *(x.chunk(chunks) for x in by_position), strict=True
        ):
            logits_CV = matmul(hidden_CD, weight_VD.t())
            if bias_V is not None:
                logits_CV.add_(bias_V)
            cross_entropy([labels_C1], [dlogits_CV := logits_CV, losses_C1], smoothing, cap or 0.0)
            if matmul.kernel == "torch":
                torch.mm(dlogits_CV, weight_VD, out=dhidden_CD)
            else:
                dhidden_CD.copy_(matmul(dlogits_CV, weight_VD))
            if dweight_VD is not None and dweight_VD.dtype == hidden_TD.dtype:
                dweight_VD.addmm_(dlogits_CV.t(), hidden_CD)
            elif dweight_VD is not None:
                dweight_VD.add_(torch.mm(dlogits_CV.t(), hidden_CD))
            if dbias_V is not None:
                dbias_V.add_(dlogits_CV.sum(0))
            del logits_CV, dlogits_CV
        ctx.gradients = [dhidden_TD, dweight_VD, dbias_V]
        return losses_T1[:, 0] if each else losses_T1.sum()

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *[None] * 6, *scaled(gradients, dtotal)
