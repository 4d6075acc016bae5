"""Sorting tokens by expert on the device, into blocks of rows whose number does not depend on the routing."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from snugtune.ops.labels import repeated

# A card multiplies about this many rows by a weight in the time that it takes to copy or dequantize it.
_ROWS_FOR_A_COPY = 256
# Numbers of an expert's larger weight that a group of blocks holds at once.
_GROUP_NUMBERS = 2**26
# An expert that gets more rows takes them in turns, which bounds the memory of the worst routing.
_MOST_ROWS = 1024


class Group(NamedTuple):
    """One expert with its rows, or several blocks of rows with an expert for each."""

    experts: int | Tensor
    rows: slice
    # The slot and the token of each row. A row of padding has those that follow the last.
    slots: Tensor
    tokens: Tensor

    def of(self, stacked: Tensor) -> Tensor:
        if isinstance(self.experts, int):
            return stacked[self.experts]
        return stacked.index_select(0, self.experts)


class Routing:
    """Each expert's slots fill whole blocks. There are as many blocks as the worst routing needs, the spare first."""

    def __init__(self, experts_TK: Tensor, count: int, block: int) -> None:
        slots, device = experts_TK.numel(), experts_TK.device
        self.block, self.blocks = block, (slots + min(count, slots) * (block - 1)) // block
        self._shape, self._count = experts_TK.shape, count
        sorted_S, order_S = experts_TK.flatten().sort(stable=True)
        bounds = torch.searchsorted(sorted_S, torch.arange(count + 1, device=device))
        starts_E, ends_E = bounds[:-1], bounds[1:]
        sizes_E = (ends_E - starts_E + (block - 1)) // block
        self._first_E = self.blocks - sizes_E.flip(0).cumsum(0).flip(0)
        numbers_N = torch.arange(self.blocks, device=device)
        self._experts_N = (torch.searchsorted(self._first_E, numbers_N, right=True) - 1).clamp_min_(0)
        first_N, start_N, end_N = (
            each.index_select(0, self._experts_N)[:, None] for each in (self._first_E, starts_E, ends_E)
        )
        places_NB = start_N + (numbers_N[:, None] - first_N) * block + torch.arange(block, device=device)
        is_padding = (places_NB < start_N) | (places_NB >= end_N)
        self._slots_NB = order_S[places_NB.clamp_(0, slots - 1)].masked_fill_(is_padding, slots)
        self._tokens_NB = self._slots_NB // experts_TK.shape[1]
        self._is_traced = experts_TK.is_meta or isinstance(experts_TK, FakeTensor)

    def in_blocks(self, numbers: int) -> Iterator[Group]:
        """The host learns nothing of the routing. `numbers` is the size of an expert's larger weight."""
        turns = -(-self.blocks * numbers // max(numbers, _GROUP_NUMBERS))
        size = -(-self.blocks // turns)
        spans = [(start, min(start + size, self.blocks), 1) for start in range(0, self.blocks, size)]
        if self._is_traced and len(spans) > 2:
            spans = [(0, size, len(spans) - 1), spans[-1]]
        for start, stop, times in spans:
            experts, rows = self._experts_N[start:stop], slice(start * self.block, stop * self.block)
            with repeated(times):
                yield Group(experts, rows, self._slots_NB[start:stop], self._tokens_NB[start:stop])

    def by_expert(self) -> Iterator[Group]:
        """The host waits once, to learn where each expert's rows begin."""
        slots_R, tokens_R = self._slots_NB.view(-1), self._tokens_NB.view(-1)
        for expert, rows, times in self._worst_spans() if self._is_traced else self._spans():
            with repeated(times):
                yield Group(expert, rows, slots_R[rows], tokens_R[rows])

    def _spans(self) -> Iterator[tuple[int, slice, int]]:
        bounds = [self.block * first for first in (*self._first_E.tolist(), self.blocks)]
        for expert, (start, stop) in enumerate(itertools.pairwise(bounds)):
            for first in range(start, stop, _MOST_ROWS):
                yield expert, slice(first, min(stop, first + _MOST_ROWS)), 1

    def _worst_spans(self) -> Iterator[tuple[int, slice, int]]:
        """For memory, one expert gets every token. For time, the other slots are spread over all the rest."""
        most = min(_MOST_ROWS, _whole(self._shape[0], self.block))
        yield 0, slice(0, most), 1
        if (rest := math.prod(self._shape) - most) > 0:
            times = max(min(self._count - 1, rest), -(-rest // most))
            yield min(1, self._count - 1), slice(0, _whole(round(rest / times), self.block)), times


def block_rows(experts_TK: Tensor, count: int) -> int:
    """Every block costs a copy of its expert's weights, and every expert costs a block of padding."""
    best = math.sqrt(experts_TK.numel() / count * _ROWS_FOR_A_COPY)
    return min(len(experts_TK), _whole(round(best), 32))


def _whole(rows: int, block: int) -> int:
    return -(-rows // block) * block
