"""Kahneman-Tversky optimization (Ethayarajh et al., 2024), for answers that are each labelled good or bad."""

from torch import Tensor

from snugtune.data.packing import Batch
from snugtune.objectives.likelihood import Preference, given, of_answers
from snugtune.ops.device import Device
from snugtune.ops.loss import Head


class Kto(Preference):
    """A bad answer has a negative weight. The batch's reference already includes the step's estimate of the KL."""

    def count(self, batch: Batch) -> int:
        return len(batch.lengths)

    def loss(self, hidden_TD: Tensor, head: Head, batch: Batch, device: Device) -> Tensor:
        ratios_B = self.ratios(of_answers(hidden_TD, head, batch, device), batch, device)
        weights_B = given(batch.weights, ratios_B, device)
        return (weights_B.abs() * (-self.beta * weights_B.sign() * ratios_B).sigmoid()).sum()
