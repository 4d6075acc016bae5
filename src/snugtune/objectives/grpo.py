"""Group relative policy optimization (Shao et al., 2024), with every sampled token weighted alike, as in DAPO."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from snugtune.data.packing import Batch, Floats
from snugtune.objectives.likelihood import given, of_tokens
from snugtune.ops.device import Device
from snugtune.ops.loss import Head

# As in TRL, so that a group whose rewards differ only by rounding gets no large advantages.
_LEAST_SPREAD = 1e-4


@dataclass(frozen=True)
class Grpo:
    """A batch's weights are its answers' advantages, and its reference has each trained token."""

    beta: float

    def count(self, batch: Batch) -> int:
        return batch.trained_count

    def loss(self, hidden_TD: Tensor, head: Head, batch: Batch, device: Device) -> Tensor:
        tokens_T = of_tokens(hidden_TD, head, batch, device)
        advantages = None if batch.weights is None else np.repeat(batch.weights, batch.trained_counts)
        costs_T = -given(advantages, tokens_T, device)
        if self.beta:
            # With no reference, as in a rehearsal, the gaps must stay finite.
            gaps_T = (given(batch.reference, tokens_T, device) - tokens_T) * (batch.reference is not None)
            costs_T = costs_T + self.beta * (gaps_T.exp() - gaps_T - 1)
        # These very weights sampled the answers, so the ratio to the sampling policy is one and is never clipped.
        return (costs_T * (tokens_T - tokens_T.detach()).exp()).sum()


def advantages_of(rewards_PG: Floats) -> Floats:
    """Each answer's reward against those of its own group. All are zero in a group with no spread."""
    centred_PG = rewards_PG - rewards_PG.mean(1, keepdims=True)
    scaled_PG = centred_PG / (rewards_PG.std(1, ddof=1, keepdims=True) + _LEAST_SPREAD)
    return np.where(np.ptp(rewards_PG, axis=1, keepdims=True) > 0, scaled_PG, 0.0)
