"""How likely the model finds a batch's answers, which is what every objective but the supervised one builds on."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from snugtune.data.packing import Batch, Floats
from snugtune.ops.device import Device
from snugtune.ops.loss import Head


class Objective(Protocol):
    def count(self, batch: Batch) -> int:
        """What a step's loss is divided by, once it is summed over micro-batches and processes."""

    def loss(self, hidden_TD: Tensor, head: Head, batch: Batch, device: Device) -> Tensor:
        """`hidden_TD` has the positions that predict a trained token."""


class Likelihood:
    """For scoring only: its "loss" is each trained token's log-probability."""

    def count(self, batch: Batch) -> int:
        return batch.trained_count

    def loss(self, hidden_TD: Tensor, head: Head, batch: Batch, device: Device) -> Tensor:
        return of_tokens(hidden_TD, head, batch, device)


def of_tokens(hidden_TD: Tensor, head: Head, batch: Batch, device: Device) -> Tensor:
    return -head(hidden_TD, device.put(batch.labels), each=True)


def of_answers(hidden_TD: Tensor, head: Head, batch: Batch, device: Device) -> Tensor:
    # Summed in padded rows, since a GPU's scatter adds in no fixed order.
    counts, tokens_T = batch.trained_counts, of_tokens(hidden_TD, head, batch, device)
    places_T = device.put(np.flatnonzero(np.arange(counts.max()) < counts[:, None]))
    rows = tokens_T.new_zeros(len(counts) * int(counts.max())).index_put_((places_T,), tokens_T)
    return rows.view(len(counts), -1).sum(1)


def given(values: Floats | None, like: Tensor, device: Device) -> Tensor:
    """What the trainer has put into a batch. One that is only traced or rehearsed has none, and gets zeros."""
    return device.put(np.zeros(len(like), np.float32) if values is None else values.astype(np.float32))


class Preference:
    """An objective over whole answers, each against the reference model's log-probability of it."""

    def __init__(self, beta: float) -> None:
        self.beta = beta
        # The implicit reward of each answer in the latest micro-batches, until the trainer takes them.
        self.rewards: list[Tensor] = []

    def ratios(self, answers_B: Tensor, batch: Batch, device: Device) -> Tensor:
        ratios_B = answers_B - given(batch.reference, answers_B, device)
        if batch.reference is not None and torch.is_grad_enabled():
            self.rewards.append(self.beta * ratios_B.detach())
        return ratios_B
