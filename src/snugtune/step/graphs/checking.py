"""What two ways through one micro-batch are compared by, before a graph is trusted."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from snugtune.data.frames import Frame
from snugtune.data.packing import Batch, Ints
from snugtune.models.network import Network
from snugtune.ops.graphs import TOLERANCES, GraphError
from snugtune.spec.setup import Dtype

_SAMPLED_NUMBERS = 2**18
# The loss's tolerance, as a share of the gradients'.
_LOSS_SHARE = 0.1
# A gradient under this share of the largest may be mostly rounding.
_SLIGHT_SHARE = 0.01
_NUDGE = 0.005


class Outcome(NamedTuple):
    """On the host, and small whatever is trained."""

    loss: float
    norms_P: Tensor
    sample_N: Tensor

    @classmethod
    def of(cls, loss: Tensor, parameters: list[nn.Parameter]) -> "Outcome":
        gradients = [each.grad for each in parameters if each.grad is not None]
        if len(gradients) < len(parameters):
            raise GraphError("some parameters get no gradient, and a graph would give them zeros")
        # Odd, so that it does not keep to a few columns.
        stride = sum(each.numel() for each in gradients) // _SAMPLED_NUMBERS | 1
        sample_N = torch.cat([each.flatten()[::stride].float() for each in gradients])
        norms_P = torch.stack([each.float() for each in torch._foreach_norm(gradients)])
        return cls(loss.item(), norms_P.cpu(), sample_N.cpu())

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.loss) and self.norms_P.isfinite().all())

    def require_like(self, expected: "Outcome", dtype: Dtype, what: str) -> None:
        """Every comparison fails on NaN."""
        tolerance, norms_P = TOLERANCES[dtype], expected.norms_P
        if not abs(self.loss - expected.loss) <= _LOSS_SHARE * tolerance * max(1, abs(expected.loss)):
            raise GraphError(f"{what} gives a loss of {self.loss:.5g} in place of {expected.loss:.5g}")
        error, size = (self.sample_N - expected.sample_N).norm(), expected.sample_N.norm()
        if not error <= tolerance * size:
            raise GraphError(f"{what} gives gradients that are off by {error / size:.1%}")
        allowed_P = 2 * tolerance * (norms_P + _SLIGHT_SHARE * norms_P.max())
        if wrong := int((~((self.norms_P - norms_P).abs() <= allowed_P)).sum()):
            raise GraphError(f"{what} gives {wrong} of {len(norms_P)} parameters another gradient")


def trial_batch(frame: Frame, tokens: Ints) -> Batch:
    """Of these tokens over and over. It nearly fills the frame, and needs every kind of padding."""
    sizes = frame.sizes()[: max(1, frame.examples - 1)]
    cut, source_cut = (sizes[:, 0] - sizes[:, 1]) // 8, sizes[:, 1] // 8
    batch = Batch.of_sizes(
        np.stack(
            [sizes[:, 0] - cut - source_cut, sizes[:, 1] - source_cut, np.maximum(1, sizes[:, 2] - cut)], 1
        )
    )
    return replace(
        batch, tokens=np.resize(tokens, len(batch.tokens)), source=np.resize(tokens[::-1], len(batch.source))
    )


@contextmanager
def nudged(network: Network) -> Iterator[None]:
    """Gives adapters that are still zero the same small values each time.

    At zero they would hide the gradient of their other matrix, and a graph that kept its own copy of them.
    """
    ups = [up for _, up in network.adapters().values()]
    with torch.no_grad():
        norms = torch.stack(torch._foreach_norm(ups)).tolist() if ups else []
        fresh = [up for up, norm in zip(ups, norms, strict=True) if norm == 0]
    try:
        torch.manual_seed(0)
        for up in fresh:
            nn.init.normal_(up, std=_NUDGE)
        yield
    finally:
        for up in fresh:
            nn.init.zeros_(up)
