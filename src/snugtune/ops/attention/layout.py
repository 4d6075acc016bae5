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


def without_repeats(lengths: Ints, shared: int) -> NDArray[np.bool_]:
    """The tokens that are left when only the first example keeps the `shared` ones that all begin with."""
    is_kept = positions_of(lengths) >= shared
    is_kept[:shared] = True
    return is_kept


def places_of(lengths: Ints, shared: int) -> Ints:
    """For each token, its place among those that `without_repeats` leaves."""
    is_kept = without_repeats(lengths, shared)
    return np.where(is_kept, np.cumsum(is_kept) - 1, positions_of(lengths))


@dataclass(frozen=True)
class Gathers:
    """Between rows of flat tokens and slots of rectangles. A row has one slot of its own."""

    row_of_slot: Tensor
    slot_of_row: Tensor
    # Padding, and repeats of a shared prefix.
    spare_slots: Tensor
    # The prefix's slots in each example but the first.
    repeats: Tensor | None


class Grouping:
    """Turns flat queries or keys into one padded rectangle for each group, and back.

    The flat tokens hold a `shared` prefix once, and each example gets a copy. With `by_head`, each head of a
    rectangle is contiguous, which batched products need.
    """

    def __init__(
        self, lengths: Ints, groups: list[slice], device: Device, shared: int = 0, by_head: bool = False
    ) -> None:
        self.shapes = [(len(lengths[group]), int(lengths[group].max())) for group in groups]
        self._lengths, self._device, self._shared, self._by_head = lengths, device, shared, by_head
        self._widths = np.concatenate([np.full(count, width) for count, width in self.shapes])
        self._needs_gathers = by_head or shared or (self._widths != lengths).any()
        self._gathers: dict[int, Gathers] = {}
        self._strided_rows: dict[tuple[int, ...], Tensor] = {}

    def split(self, x_THD: Tensor) -> list[Tensor]:
        """One tensor of (examples, heads, length, width) for each group."""
        heads, slots = x_THD.shape[1], self.spread(x_THD)
        sizes = [count * length * (heads if self._by_head else 1) for count, length in self.shapes]
        pieces = zip(slots.split(sizes) if len(sizes) > 1 else (slots,), self.shapes, strict=True)
        if self._by_head:
            return [piece.view(count, heads, length, -1) for piece, (count, length) in pieces]
        return [piece.unflatten(0, shape).transpose(1, 2) for piece, shape in pieces]

    def join(self, groups_BHLD: list[Tensor]) -> Tensor:
        heads, width = groups_BHLD[0].shape[1], groups_BHLD[0].shape[3]
        pieces = [
            group.flatten(0, 2) if self._by_head else group.transpose(1, 2).flatten(0, 1)
            for group in groups_BHLD
        ]
        rows = self.collect(torch.cat(pieces) if len(pieces) > 1 else pieces[0], heads)
        return rows.view(-1, heads, width) if self._by_head else rows

    def spread(self, x_THD: Tensor) -> Tensor:
        """The slots of all groups, end to end."""
        return _Spread.apply(x_THD, self) if self._needs_gathers else x_THD

    def collect(self, slots: Tensor, heads: int) -> Tensor:
        return _Collect.apply(slots, self.gathers(heads)) if self._needs_gathers else slots

    def gathers(self, heads: int) -> Gathers:
        """A row is a token, or with `by_head` one head of a token."""
        heads = heads if self._by_head else 1
        if heads not in self._gathers:
            token, head, is_own, is_repeat = self._slots(heads)
            rows, own_slots = token * heads + head, np.flatnonzero(is_own)
            repeats = np.flatnonzero(is_repeat).reshape(-1, max(1, self._shared * heads))
            put = self._device.put
            self._gathers[heads] = Gathers(
                put(rows),
                put(own_slots[np.argsort(rows[own_slots])]),
                put(np.flatnonzero(~is_own)),
                put(repeats[:, np.argsort(rows[repeats[0]])].copy()) if repeats.size else None,
            )
        return self._gathers[heads]

    def gather(self, x_THD: Tensor) -> Tensor:
        """The slots' values, read in place even where `x_THD` is a few heads of a wider tensor."""
        tokens, heads, width = x_THD.shape
        if not self._by_head:
            return x_THD.index_select(0, self.gathers(1).row_of_slot)
        if x_THD.stride(2) != 1 or x_THD.stride(0) % width or x_THD.stride(1) % width:
            x_THD = x_THD.contiguous()
        per_token, per_head = x_THD.stride(0) // width, x_THD.stride(1) // width
        if (key := (heads, per_token, per_head)) not in self._strided_rows:
            token, head, *_ = self._slots(heads)
            self._strided_rows[key] = self._device.put(token * per_token + head * per_head)
        span = (tokens - 1) * per_token + (heads - 1) * per_head + 1
        return x_THD.as_strided((span, width), (width, 1)).index_select(0, self._strided_rows[key])

    def _slots(self, heads: int) -> tuple[Ints, Ints, NDArray[np.bool_], NDArray[np.bool_]]:
        """Each slot's token and head, whether it is that row's own, and whether it repeats the prefix."""
        lengths, widths = self._lengths, np.repeat(self._widths, heads)
        example, head = np.divmod(np.repeat(np.arange(len(widths)), widths), heads)
        place = positions_of(widths)
        # Padding repeats the example's last token, so that it is finite and leaks nothing.
        token = starts_of(lengths)[example] + np.minimum(place, lengths[example] - 1)
        is_repeat = (place < self._shared) & (example > 0)
        return (
            places_of(lengths, self._shared)[token],
            head,
            (place < lengths[example]) & ~is_repeat,
            is_repeat,
        )


class _Spread(torch.autograd.Function):
    """Padding gets no gradient, so backward is a gather too, in place of a zero fill and a scatter."""

    @staticmethod
    def forward(ctx: Any, x_THD: Tensor, grouping: Grouping) -> Tensor:
        ctx.gathers, ctx.shape = grouping.gathers(x_THD.shape[1]), x_THD.shape
        return grouping.gather(x_THD)

    @staticmethod
    def backward(ctx: Any, dslots: Tensor) -> tuple[Tensor, None]:
        drows, repeats = dslots.index_select(0, ctx.gathers.slot_of_row), ctx.gathers.repeats
        if repeats is not None:
            # A sum, since a GPU's scatter adds in no fixed order.
            drepeats = dslots.index_select(0, repeats.flatten()).unflatten(0, repeats.shape)
            drows[: repeats.shape[1]].add_(drepeats.sum(0))
        return drows.view(ctx.shape), None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slots: Tensor, gathers: Gathers) -> Tensor:
        ctx.gathers = gathers
        return slots.index_select(0, gathers.slot_of_row)

    @staticmethod
    def backward(ctx: Any, drows: Tensor) -> tuple[Tensor, None]:
        dslots = drows.index_select(0, ctx.gathers.row_of_slot)
        return dslots.index_fill_(0, ctx.gathers.spare_slots, 0), None
