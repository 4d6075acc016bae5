"""Cross-entropy that leaves the gradient of the logits in their place, so that no fp32 copy of them exists."""

import numpy as np
import torch

from snugtune.ops.kernels.kernel import Kernel
from snugtune.ops.kernels.proof import Reads, Writes, few_rows

# The plain form goes by pieces, so that its fp32 copies stay inside a plan that was made for the kernel.
_PIECE_LOGITS = 2**22


def _cross_entropy(reads: Reads, writes: Writes, smoothing: float, cap: float) -> None:
    """A cap of zero is none."""
    vocabulary = writes[0].shape[1]
    pieces = (each.split(max(1, _PIECE_LOGITS // vocabulary)) for each in (*reads, *writes))
    for labels_P1, narrow_PV, losses_P1 in zip(*pieces, strict=True):
        logits_PV = torch.tanh(narrow_PV.float() / cap).mul_(cap) if cap else narrow_PV.float()
        log_shares_PV = logits_PV.log_softmax(1)
        picked_P1 = log_shares_PV.gather(1, labels_P1)
        # A token that the model rules out makes the mean infinite, and zero times that is NaN.
        if smoothing:
            picked_P1.lerp_(log_shares_PV.mean(1, keepdim=True), smoothing)
        torch.neg(picked_P1, out=losses_P1)
        dlogits_PV = log_shares_PV.exp_().sub_(smoothing / vocabulary)
        dlogits_PV.scatter_add_(1, labels_P1, torch.full_like(losses_P1, smoothing - 1))
        narrow_PV.copy_(dlogits_PV.mul_(1 - (logits_PV / cap).square_()) if cap else dlogits_PV)


def _sample(reads: Reads, writes: Writes, random: np.random.Generator) -> tuple[Reads, Writes]:
    _, (logits_CV, losses_C1) = few_rows(reads, writes, random)
    labels_C1 = torch.from_numpy(random.integers(logits_CV.shape[1], size=losses_C1.shape))
    return [labels_C1.to(logits_CV.device)], [logits_CV, losses_C1]


cross_entropy = Kernel(_cross_entropy, _sample)
