"""Regrouping flat tokens by example, which happens only inside attention. Indices are made on the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugtune.ops.device import Device

Ints = NDArray[np.int64]
# How many tokens an example begins with that the one before it has too: one count for all, or one for each.
Repeats = Ints | int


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


def without_repeats(lengths: Ints, shared: Repeats) -> NDArray[np.bool_]:
    """The tokens that are left when no example keeps the `shared` ones that the one before it begins with too."""
    return positions_of(lengths) >= np.repeat(repeats_of(lengths, shared), lengths)


def places_of(lengths: Ints, shared: Repeats) -> Ints:
    """For each token, its place among those that `without_repeats` leaves."""
    places, starts = np.cumsum(without_repeats(lengths, shared)) - 1, starts_of(lengths).tolist()
    for earlier, start, count in zip(
        starts, starts[1:], repeats_of(lengths, shared)[1:].tolist(), strict=False
    ):
        places[start : start + count] = places[earlier : earlier + count]
    return places


def repeats_of(lengths: Ints, shared: Repeats) -> Ints:
    """One count for each example. The first has none before it to repeat."""
    return shared * (np.arange(len(lengths)) > 0)


@dataclass(frozen=True)
class Gathers:
    """Between rows of flat tokens and slots of rectangles. A row has one slot of its own."""

    row_of_slot: Tensor
    slot_of_row: Tensor
    # Padding, and repeats of a shared prefix.
    spare_slots: Tensor
    # Rows that are repeated equally often, and under each the slots of its repeats.
    repeats: list[tuple[Tensor, Tensor]]


class Grouping:
    """Turns flat queries or keys into one padded rectangle for each group, and back.

    The flat tokens hold a `shared` prefix once, and each example gets a copy. With `by_head`, each head of a
    rectangle is contiguous, which batched products need.
    """

    def __init__(
        self, lengths: Ints, groups: list[slice], device: Device, shared: Repeats = 0, by_head: bool = False
    ) -> None:
        self.shapes = [(len(lengths[group]), int(lengths[group].max())) for group in groups]
        self._lengths, self._device, self._shared, self._by_head = (
            lengths,
            device,
            repeats_of(lengths, shared),
            by_head,
        )
        self._widths = np.concatenate([np.full(count, width) for count, width in self.shapes])
        self._needs_gathers = by_head or self._shared.any() or (self._widths != lengths).any()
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
            slot_of_row = np.empty_like(own_slots)
            slot_of_row[rows[own_slots]] = own_slots
            put = self._device.put
            self._gathers[heads] = Gathers(
                put(rows),
                put(slot_of_row),
                put(np.flatnonzero(~is_own)),
                [(put(own), put(slots)) for own, slots in _by_count(rows, np.flatnonzero(is_repeat))],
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
        lengths, widths = self._lengths, self._widths
        example, place = np.repeat(np.arange(len(widths)), widths), positions_of(widths)
        # Padding repeats the example's last token, so that it is finite and leaks nothing.
        token = starts_of(lengths)[example] + np.minimum(place, lengths[example] - 1)
        is_repeat = place < self._shared[example]
        is_own, ends = (place < lengths[example]) & ~is_repeat, np.cumsum(np.prod(self.shapes, axis=1))[:-1]

        def for_each_head(values: NDArray[Any]) -> NDArray[Any]:
            groups = zip(np.split(values, ends), self.shapes, strict=True)
            return np.concatenate([each.reshape(shape).repeat(heads, 0).ravel() for each, shape in groups])

        return (
            for_each_head(places_of(lengths, self._shared)[token]),
            np.repeat(np.tile(np.arange(heads), len(widths)), np.repeat(widths, heads)),
            for_each_head(is_own),
            for_each_head(is_repeat),
        )


def _by_count(rows: Ints, repeats: Ints) -> Iterator[tuple[Ints, Ints]]:
    """A common prefix has one count of repeats, and prompts with several answers have a few others."""
    repeats = repeats[np.argsort(rows[repeats], kind="stable")]
    repeated, firsts, counts = np.unique(rows[repeats], return_index=True, return_counts=True)
    for count in np.unique(counts):
        yield repeated[counts == count], repeats[firsts[counts == count] + np.arange(count)[:, None]]


class _Spread(torch.autograd.Function):
    """Padding gets no gradient, so backward is a gather too, in place of a zero fill and a scatter."""

    @staticmethod
    def forward(ctx: Any, x_THD: Tensor, grouping: Grouping) -> Tensor:
        ctx.gathers, ctx.shape = grouping.gathers(x_THD.shape[1]), x_THD.shape
        return grouping.gather(x_THD)

    @staticmethod
    def backward(ctx: Any, dslots: Tensor) -> tuple[Tensor, None]:
        drows = dslots.index_select(0, ctx.gathers.slot_of_row)
        for rows, repeats in ctx.gathers.repeats:
            # A sum, since a GPU's scatter adds in no fixed order.
            drepeats = dslots.index_select(0, repeats.flatten()).unflatten(0, repeats.shape)
            drows.index_add_(0, rows, drepeats.sum(0))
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
