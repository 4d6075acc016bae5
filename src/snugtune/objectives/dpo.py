"""Direct preference optimization (Rafailov et al., 2023), with IPO's loss (Azar et al., 2023) as an option."""

import numpy as np
from torch import Tensor
from torch.nn import functional

from snugtune.data.packing import Batch
from snugtune.objectives.likelihood import Preference, given, of_answers
from snugtune.ops.device import Device
from snugtune.ops.loss import Head


class Dpo(Preference):
    """A batch has each pair's chosen answer before its rejected one. Its weights are those of the supervised term."""

    def __init__(self, beta: float, form: str) -> None:
        super().__init__(beta)
        self.form = form

    def count(self, batch: Batch) -> int:
        return int(batch.is_first_answer.sum())

    def loss(self, hidden_TD: Tensor, head: Head, batch: Batch, device: Device) -> Tensor:
        answers_B = of_answers(hidden_TD, head, batch, device)
        ratios_B = self.ratios(answers_B, batch, device)
        if self.form != "sigmoid":
            ratios_B = ratios_B / device.put(batch.trained_counts.astype(np.float32))
        ratios_P2 = ratios_B.view(self.count(batch), -1)
        margins_P = ratios_P2[:, 0] - ratios_P2[:, -1]
        if self.form == "ipo":
            losses_P = (margins_P - 1 / (2 * self.beta)).square()
        else:
            losses_P = functional.softplus(-self.beta * margins_P)
        return losses_P.sum() - (answers_B * given(batch.weights, answers_B, device)).sum()
