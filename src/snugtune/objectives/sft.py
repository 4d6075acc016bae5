"""Supervised fine-tuning: the cross-entropy of each trained token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugtune.data.packing import Batch
from snugtune.ops.device import Device
from snugtune.ops.loss import Head


@dataclass(frozen=True)
class Sft:
    smoothing: float = 0.0

    def count(self, batch: Batch) -> int:
        return batch.trained_count

    def loss(self, hidden_TD: Tensor, head: Head, batch: Batch, device: Device) -> Tensor:
        return head(hidden_TD, device.put(batch.labels), self.smoothing if head.training else 0.0)

    def padded_loss(self, hidden_ND: Tensor, head: Head, labels_N: Tensor, counts_N: Tensor) -> Tensor:
        """The same, where `counts_N` is zero for padding, whose label is token 0.

        Padding reaches the head as zeros, so all of it has one loss, which is taken off again.
        """
        smoothing = self.smoothing if head.training else 0.0
        # Of the head's parameters, zeros give a gradient to a bias alone.
        has_bias = head.output.bias is not None or bool(head.formula and head.formula.offset)
        with torch.set_grad_enabled(has_bias):
            blank = head(hidden_ND.new_zeros((1, hidden_ND.shape[1])), labels_N.new_zeros(1), smoothing)
        total = head(hidden_ND.masked_fill(counts_N[:, None] == 0, 0), labels_N, smoothing)
        return total - (len(counts_N) - counts_N.sum()) * blank
