"""Attention over a micro-batch that is padded to a frame: its shapes are fixed, and its lengths are on the device.

Padding follows each example's real tokens, and whole examples of it follow the real ones. No real token sees any,
so it changes no result and gets no gradient.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from snugtune.ops.attention.layout import Gathers, Grouping, Ints, starts_of
from snugtune.ops.device import Device


@dataclass(frozen=True)
class FramedLengths:
    longest: int
    # Where each example starts among the flat tokens, and where the last ends.
    ends: Tensor
    # The keys that each example shows: its real ones, or for an example of padding its first.
    shown_B: Tensor
    # Between the flat tokens and one rectangle of all the examples. Flash attention needs none, and they are empty.
    row_of_slot: Tensor
    slot_of_row: Tensor
    spare_slots: Tensor

    @staticmethod
    def indices(held: Ints, shown: Ints, longest: int, is_flat: bool) -> list[Ints]:
        """Its tensors, in order, for examples that hold so many tokens with their padding."""
        lengths = [np.append(0, held.cumsum()), shown]
        if is_flat:
            return lengths + [held[:0]] * 3
        place = np.arange(longest)
        rows, is_own = starts_of(held)[:, None] + np.minimum(place, held[:, None] - 1), place < held[:, None]
        return [*lengths, rows.ravel(), np.flatnonzero(is_own), np.flatnonzero(~is_own)]

    def max(self) -> int:
        return self.longest

    def is_padding(self, device: Device) -> Tensor:
        return device.arange(0, self.longest) >= self.shown_B[:, None, None, None]


Lengths = Ints | FramedLengths


class FramedGrouping(Grouping):
    """One rectangle, whose indices are on the device already."""

    def __init__(self, lengths: FramedLengths) -> None:
        self.shapes = [(len(lengths.shown_B), lengths.longest)]
        self._by_head, self._needs_gathers = False, len(lengths.spare_slots) > 0
        self._gathers = {1: Gathers(lengths.row_of_slot, lengths.slot_of_row, lengths.spare_slots, [])}
