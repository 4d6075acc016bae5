"""Who attends to whom in one micro-batch. A pattern is made once, and serves every layer."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from snugtune.ops.attention import kernels
from snugtune.ops.attention.direct import Direct
from snugtune.ops.attention.framed import FramedGrouping, FramedLengths, Lengths
from snugtune.ops.attention.kernels import Scoring
from snugtune.ops.attention.layout import Grouping, Ints, Repeats, group_neighbours
from snugtune.ops.device import Device
from snugtune.spec.setup import AttentionKernel

# Scores for each head that an example may hold at once. A longer one goes in blocks of queries, each
# computed again in backward, which keeps memory linear in length.
BLOCK_SCORES = 2**19
_LEAST_BLOCK_QUERIES = 64
# Padding that costs as much as another kernel call. A GPU pays far more for a launch than for a score.
_SPARE_SCORES = {"cpu": 2**12, "math": 2**13, "efficient": 2**18}


def padded_sizes(query_lengths: Ints, key_lengths: Ints, kernel: str) -> tuple[int, int]:
    """Queries and keys with their padding, and the scores that each head would keep for backward."""
    slots = scores = 0
    if kernel in _SPARE_SCORES:
        for group in group_neighbours(query_lengths, key_lengths, _SPARE_SCORES[kernel]):
            count, rows, columns = (
                group.stop - group.start,
                query_lengths[group].max(),
                key_lengths[group].max(),
            )
            slots += count * (rows + columns)
            scores += count * rows * columns if rows * columns <= BLOCK_SCORES else 0
    return slots, scores if kernel == "math" else 0


class Pattern(Protocol):
    def attend(self, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, scoring: Scoring) -> Tensor: ...


@dataclass(frozen=True)
class PatternMaker:
    kernel: AttentionKernel
    device: Device
    dtype: torch.dtype

    def causal(self, lengths: Lengths, window: int | None = None, shared: Repeats = 0) -> Pattern:
        """The flat tokens hold only once the `shared` ones that an example begins with like the one before it."""
        longest = int(lengths.max())
        if self.kernel == "flash":
            if isinstance(lengths, FramedLengths):
                return _Flat(None, lengths.ends.int(), longest, window)
            each_alone = [slice(number, number + 1) for number in range(len(lengths))]
            ends = self.device.put(np.cumsum([0, *lengths], dtype=np.int32))
            return _Flat(Grouping(lengths, each_alone, self.device, shared), ends, longest, window)
        if window is not None and window >= longest:
            window = None
        if self.kernel == "c":
            return self._direct(lengths, lengths, causal=True, window=window, shared=shared)
        by_distance = None
        if window is not None or self.kernel == "math":
            by_distance = self._hide_by_distance(lengths, window)
        return _Grouped(self, lengths, lengths, by_distance, causal=True, window=window, shared=shared)

    def biased(self, lengths: Lengths, by_distance_HN: Tensor, causal: bool) -> Pattern:
        """With a bias for each head and each key position less query position, from 1 - longest upward."""
        by_distance_HN = by_distance_HN.to(self.dtype).contiguous()
        if self.kernel == "c":
            return self._direct(lengths, lengths, by_distance_HN=by_distance_HN, causal=causal)
        if causal:
            by_distance_HN = by_distance_HN + self._hide_by_distance(lengths, None)
        return _Grouped(self, lengths, lengths, by_distance_HN, causal=causal)

    def around(self, lengths: Lengths, window: int) -> Pattern:
        """Each query sees `window` tokens back and as many forward, its own included."""
        distance = self._distances(lengths)
        return self.biased(lengths, self.hiding((distance >= window) | (distance <= -window)), causal=False)

    def cross(self, query_lengths: Lengths, key_lengths: Lengths) -> Pattern:
        if self.kernel == "c":
            return self._direct(query_lengths, key_lengths)
        return _Grouped(self, query_lengths, key_lengths, None, causal=False)

    def _direct(self, query_lengths: Lengths, key_lengths: Lengths, **options: Any) -> Pattern:
        assert isinstance(query_lengths, np.ndarray) and isinstance(key_lengths, np.ndarray)
        return Direct(self.device, query_lengths, key_lengths, **options)

    def hiding(self, hidden: np.ndarray | Tensor) -> Tensor:
        # Finite, even when two are added, since kernels turn infinities into NaN.
        far_below = -3e4 if self.dtype == torch.float16 else -1e9
        if isinstance(hidden, Tensor):
            return hidden.to(self.dtype).mul_(far_below)
        return self.device.put(np.where(hidden, far_below, 0).astype(np.float32)).to(self.dtype)

    def rectangles(
        self, query_lengths: Lengths, key_lengths: Lengths, causal: bool, shared: Repeats
    ) -> tuple[Grouping, Grouping, list[Tensor | None]]:
        """Of the queries and of the keys, with a bias for each that hides its padding.

        A causal query never looks as far as the padding, which comes last.
        """
        if isinstance(query_lengths, FramedLengths) or isinstance(key_lengths, FramedLengths):
            assert isinstance(query_lengths, FramedLengths) and isinstance(key_lengths, FramedLengths)
            bias = None if causal else self.hiding(key_lengths.is_padding(self.device))
            return FramedGrouping(query_lengths), FramedGrouping(key_lengths), [bias]
        groups = group_neighbours(query_lengths, key_lengths, _SPARE_SCORES[self.kernel])
        grouping = partial(
            Grouping, groups=groups, device=self.device, shared=shared, by_head=self.kernel == "math"
        )
        queries = grouping(query_lengths)
        keys = queries if key_lengths is query_lengths else grouping(key_lengths)
        biases: list[Tensor | None] = []
        for group, (_, width) in zip(groups, keys.shapes, strict=True):
            padding = np.arange(width) >= key_lengths[group, None, None, None]
            biases.append(self.hiding(padding) if padding.any() and not causal else None)
        return queries, keys, biases

    def _hide_by_distance(self, lengths: Lengths, window: int | None) -> Tensor:
        distance = self._distances(lengths)
        return self.hiding((distance > 0) | (distance <= -(window or int(lengths.max()))))

    def _distances(self, lengths: Lengths) -> np.ndarray | Tensor:
        """A graph can copy nothing from the host."""
        longest, arange = int(lengths.max()), self.device.arange
        return (arange if isinstance(lengths, FramedLengths) else np.arange)(1 - longest, longest)[None]


@dataclass(frozen=True)
class _Flat:
    # None where the tokens hold no shared prefix, and are used as they are.
    grouping: Grouping | None
    ends: Tensor
    longest: int
    window: int | None

    def attend(self, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, scoring: Scoring) -> Tensor:
        if self.grouping:
            q_THD, k_THD, v_THD = map(self.grouping.spread, (q_THD, k_THD, v_THD))
        mixed_THD = kernels.flash(
            q_THD, k_THD, v_THD, self.ends, self.longest, self.window, scoring.scale, scoring.dropout.rate
        )
        return self.grouping.collect(mixed_THD, q_THD.shape[1]) if self.grouping else mixed_THD


class _Grouped:
    def __init__(
        self,
        maker: PatternMaker,
        query_lengths: Lengths,
        key_lengths: Lengths,
        by_distance_HN: Tensor | None,
        causal: bool,
        window: int | None = None,
        shared: Repeats = 0,
    ) -> None:
        self._kernel = kernels.KERNELS[maker.kernel]
        self._by_distance_HN, self._causal, self._window = by_distance_HN, causal, window
        self._holds_scores = by_distance_HN is not None or maker.kernel == "math"
        self._queries, self._keys, self._padding_B11S = maker.rectangles(
            query_lengths, key_lengths, causal, shared
        )
        self._whole_biases: dict[int, Tensor | None] = {}
        for index, ((_, rows), (_, columns)) in enumerate(
            zip(self._queries.shapes, self._keys.shapes, strict=True)
        ):
            if rows * columns <= BLOCK_SCORES or not self._holds_scores:
                bias = self._bias(index, range(rows), range(columns))
                needs_alignment = bias is not None and maker.kernel == "efficient"
                self._whole_biases[index] = (
                    kernels.aligned(bias) if bias is not None and needs_alignment else bias
                )

    def attend(self, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, scoring: Scoring) -> Tensor:
        groups = zip(
            self._queries.split(q_THD), self._keys.split(k_THD), self._keys.split(v_THD), strict=True
        )
        outputs = []
        for index, (q, k, v) in enumerate(groups):
            if index in self._whole_biases:
                masks_itself = self._causal and self._by_distance_HN is None
                outputs.append(self._kernel(q, k, v, self._whole_biases[index], masks_itself, scoring, index))
            else:
                outputs.append(self._attend_in_blocks(index, q, k, v, scoring))
        return self._queries.join(outputs)

    def _attend_in_blocks(self, index: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        size = max(_LEAST_BLOCK_QUERIES, BLOCK_SCORES // k.shape[2])
        k, v = k.contiguous(), v.contiguous()

        def block(q_block: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
            rows = range(start, start + q_block.shape[2])
            first = max(0, start - self._window + 1) if self._window else 0
            columns = range(first, rows.stop if self._causal else k.shape[2])
            if len(columns) < k.shape[2]:
                k, v = k[:, :, first : columns.stop], v[:, :, first : columns.stop]
            part = (start + 1) * len(self._padding_B11S) + index
            return self._kernel(q_block, k, v, self._bias(index, rows, columns), False, scoring, part)

        blocks = [
            checkpoint(block, q_block, k, v, number * size, use_reentrant=False)
            for number, q_block in enumerate(q.split(size, 2))
        ]
        return torch.cat(blocks, 2)

    def _bias(self, index: int, rows: range, columns: range) -> Tensor | None:
        padding_B11S = self._padding_B11S[index]
        if self._by_distance_HN is None:
            return padding_B11S
        # Each row is the one below it moved by one, so windows over the distances give the rows, last first.
        zero = self._by_distance_HN.shape[1] // 2
        distances_HN = self._by_distance_HN[
            :, zero + columns.start - rows[-1] : zero + columns.stop - rows.start
        ]
        last_first = torch.arange(
            len(rows) - 1, -1, -1, out=distances_HN.new_empty(len(rows), dtype=torch.int64)
        )
        bias_1HLS = distances_HN.unfold(1, len(columns), 1)[None, :, last_first].contiguous()
        return bias_1HLS if padding_B11S is None else bias_1HLS + padding_B11S
