"""Regrouping flat tokens by example, which happens only inside attention. Indices are made on the host."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugtune.ops.device import Device

Ints = NDArray[np.int64]


def starts_of(lengths: Ints) -> Ints:
    return np.cumsum(lengths) - lengths


def positions_of(lengths: Ints) -> Ints:
    """Each token's place in its own example."""
    return np.arange(lengths.sum()) - np.repeat(starts_of(lengths), lengths)


def group_neighbours(query_lengths: Ints, key_lengths: Ints, spare_scores: int) -> list[slice]:
    """Runs of examples that share a kernel call, padded to the longest of them.

    A run grows while its padding wastes at most `spare_scores` scores, about the price of one more call,
    and while it is at most half padding.
    """
    groups: list[slice] = []
    start = rows = columns = real_rows = real_columns = real_scores = 0
    for index, (queries, keys) in enumerate(zip(query_lengths.tolist(), key_lengths.tolist(), strict=True)):
        rows, columns = max(rows, queries), max(columns, keys)
        real_rows, real_columns, real_scores = (
            real_rows + queries,
            real_columns + keys,
            real_scores + queries * keys,
        )
        count = index - start + 1
        mostly_padding = count * rows > 2 * real_rows or count * columns > 2 * real_columns
        if mostly_padding or count * rows * columns - real_scores > spare_scores:
            groups.append(slice(start, index))
            start, rows, columns = index, queries, keys
            real_rows, real_columns, real_scores = queries, keys, queries * keys
    return [*groups, slice(start, len(query_lengths))]


@dataclass(frozen=True)
class _Gathers:
    token_of_slot: Tensor
    slot_of_token: Tensor
    padding_slots: Tensor


class Grouping:
    """Turns flat queries or keys into one padded rectangle for each group, and back."""

    def __init__(self, lengths: Ints, groups: list[slice], device: Device) -> None:
        self.shapes = [(len(lengths[group]), int(lengths[group].max())) for group in groups]
        widths = np.concatenate([np.full(count, width) for count, width in self.shapes])
        self._gathers = None
        if (widths != lengths).any():
            place, length = positions_of(widths), np.repeat(lengths, widths)
            # Padding repeats the example's last token, so that it is finite and leaks nothing.
            token_of_slot = np.repeat(starts_of(lengths), widths) + np.minimum(place, length - 1)
            indices = token_of_slot, np.flatnonzero(place < length), np.flatnonzero(place >= length)
            self._gathers = _Gathers(*map(device.put, indices))

    def split(self, x_THD: Tensor) -> list[Tensor]:
        """One tensor of (examples, heads, length, width) for each group."""
        if self._gathers is not None:
            x_THD = _Pad.apply(x_THD, self._gathers)
        sizes = [count * width for count, width in self.shapes]
        pieces = x_THD.split(sizes) if len(sizes) > 1 else (x_THD,)
        return [
            piece.unflatten(0, shape).transpose(1, 2)
            for piece, shape in zip(pieces, self.shapes, strict=True)
        ]

    def join(self, groups_BHLD: list[Tensor]) -> Tensor:
        pieces = [group.transpose(1, 2).flatten(0, 1) for group in groups_BHLD]
        x_THD = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        return x_THD if self._gathers is None else _Unpad.apply(x_THD, self._gathers)


class _Pad(torch.autograd.Function):
    """Padding gets no gradient, so backward is a gather too, in place of a zero fill and a scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gathers: _Gathers) -> Tensor:
        ctx.gathers = gathers
        return x.index_select(0, gathers.token_of_slot)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy.index_select(0, ctx.gathers.slot_of_token), None


class _Unpad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gathers: _Gathers) -> Tensor:
        ctx.gathers = gathers
        return x.index_select(0, gathers.slot_of_token)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy.index_select(0, ctx.gathers.token_of_slot).index_fill_(
            0, ctx.gathers.padding_slots, 0
        ), None
