"""One tensor of a model's files, read whole or in pieces, and widened if the files hold it quantized."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from snugtune.models.weights.checkpoint import READ_PIECE_BYTES, Checkpoint, Entry
from snugtune.models.weights.packed import Packed, packed_at, weight_name
from snugtune.ops.formats import Mxfp4, Shape

Pieces = Iterator[tuple[slice, Tensor]]


@dataclass(frozen=True)
class Stored:
    name: str
    shape: Shape
    dtype: torch.dtype
    checkpoint: Checkpoint
    # The tensor in the files that it is, if it is one.
    entry: Entry | None
    # For one that cannot be read as it lies.
    make: Callable[[], Tensor] | None = None
    packed: Packed | None = None
    # For a stack that is quantized or is many tensors: an expert's matrices, whose rows lie end to end.
    by_expert: Callable[[int], Sequence["Stored"]] | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint, entry: Entry) -> "Stored":
        if (packed := packed_at(checkpoint, entry)) is None:
            return cls(entry.name, entry.shape, entry.dtype, checkpoint, entry)
        first = cls._of_packed(checkpoint, entry, packed)
        if len(entry.shape) <= 2:
            return first

        def by_expert(expert: int) -> list[Stored]:
            return [cls._of_packed(checkpoint, entry, packed_at(checkpoint, entry, expert) or packed)]

        shape = entry.shape[0], *first.shape
        return cls(first.name, shape, torch.float32, checkpoint, entry, by_expert=by_expert)

    @classmethod
    def _of_packed(cls, checkpoint: Checkpoint, entry: Entry, packed: Packed) -> "Stored":
        shape = packed.shape[::-1] if isinstance(packed.format, Mxfp4) else packed.shape
        return cls(
            weight_name(checkpoint, entry.name),
            shape,
            torch.float32,
            checkpoint,
            entry,
            packed.widened,
            packed,
        )

    @property
    def is_by_expert(self) -> bool:
        return self.by_expert is not None

    @property
    def _plain_entry(self) -> Entry | None:
        return self.entry if self.make is None and self.by_expert is None else None

    def read(self) -> Tensor:
        if self.make is not None:
            return self.make()
        self.read_into(tensor := torch.empty(self.shape, dtype=self.dtype))
        return tensor

    def read_into(self, target: Tensor) -> None:
        if entry := self._plain_entry:
            self.checkpoint.read_into(entry, target)
        elif self.is_by_expert:
            for expert, matrix in enumerate(target):
                self.read_expert(expert, matrix)
        else:
            target.copy_(self.read())

    def rows(self, rows: range) -> Tensor:
        if entry := self._plain_entry:
            return self.checkpoint.read_rows(entry, rows)
        return self.read()[rows.start : rows.stop : rows.step].clone()

    def pieces(self) -> Pieces:
        if entry := self._plain_entry:
            return pieces(self.checkpoint, entry)
        return cut(self.read())

    def matrices(self, expert: int) -> Sequence["Stored"]:
        assert self.by_expert is not None
        return self.by_expert(expert)

    def expert(self, expert: int) -> Tensor:
        """One matrix of a stack."""
        self.read_expert(expert, matrix := torch.empty(self.shape[1:], dtype=self.dtype))
        return matrix

    def read_expert(self, expert: int, target: Tensor) -> None:
        if entry := self._plain_entry:
            target.copy_(self.checkpoint.read_one(expert, entry))
        elif not self.is_by_expert:
            target.copy_(self._whole[expert])
        else:
            matrices = self.matrices(expert)
            for matrix, rows in zip(
                matrices, target.split([each.shape[0] for each in matrices]), strict=True
            ):
                matrix.read_into(rows)

    @cached_property
    def _whole(self) -> Tensor:
        return self.read()

    def equals(self, other: "Stored") -> bool:
        both = zip(self.pieces(), other.pieces(), strict=True)
        return self.shape == other.shape and all(torch.equal(a.float(), b.float()) for (_, a), (_, b) in both)


def pieces(checkpoint: Checkpoint, entry: Entry) -> Pieces:
    """Runs of whole rows, each with its place. Tensors of one shape are cut alike, whatever their dtypes."""
    if not entry.shape:
        yield slice(None), checkpoint.read(entry)[None]
        return
    for rows in _runs(entry.shape):
        yield slice(rows.start, rows.stop), checkpoint.read_rows(entry, rows)


def cut(tensor: Tensor) -> Pieces:
    """As `pieces` does."""
    tensor = torch.atleast_1d(tensor)
    for rows in _runs(tuple(tensor.shape)):
        yield slice(rows.start, rows.stop), tensor[rows.start : rows.stop]


def _runs(shape: Shape) -> Iterator[range]:
    count = max(1, READ_PIECE_BYTES // 4 // max(1, math.prod(shape[1:])))
    return (range(start, min(start + count, shape[0])) for start in range(0, shape[0], count))
