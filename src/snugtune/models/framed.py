"""A micro-batch padded to a frame. All that depends on its examples is worked out on the host, as arrays whose
sizes the frame alone decides."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from snugtune.data.frames import Frame, grown
from snugtune.data.packing import Batch, Ints
from snugtune.ops.attention.framed import FramedLengths
from snugtune.ops.attention.layout import positions_of, starts_of

_TENSORS_OF_LENGTHS = 5


@dataclass(frozen=True)
class FramedBatch:
    # A causal model's input, or a decoder's.
    tokens_T: Tensor
    positions_T: Tensor
    # The places that predict a trained token, and after them others, each once.
    wanted_N: Tensor
    labels_N: Tensor
    # One for a trained token, and zero for padding.
    counts_N: Tensor
    lengths: FramedLengths
    source_T: Tensor | None = None
    source_lengths: FramedLengths | None = None

    @classmethod
    def of(cls, tensors: Sequence[Tensor], frame: Frame) -> "FramedBatch":
        """From the device's copies of what `padded` gives."""
        rest = iter(tensors)
        tokens_T, positions_T, wanted_N, labels_N, counts_N = itertools.islice(rest, 5)
        target = tokens_T, positions_T, wanted_N, labels_N, counts_N, _lengths(rest, frame.longest)
        if not frame.source_tokens:
            return cls(*target)
        return cls(*target, next(rest), _lengths(rest, frame.longest_source))


def padded(batch: Batch, frame: Frame, start_id: int | None, is_flat: bool) -> list[Ints]:
    """For a frame that holds the batch. Attention that `is_flat` takes flat tokens."""
    if frame.source_tokens:
        tokens, lengths, predicting_at = batch.decoder_inputs(start_id), batch.lengths, batch.trained_at
    else:
        tokens, lengths, predicting_at = batch.causal_inputs()
    held, shown, origins = _spread(lengths, frame.examples, frame.tokens, frame.longest)
    wanted = np.repeat(starts_of(held)[: len(lengths)], lengths) + positions_of(lengths)
    wanted, is_free = wanted[predicting_at], np.ones(frame.tokens, bool)
    is_free[wanted] = False
    spare = frame.trained - len(wanted)
    arrays = [
        tokens[origins],
        positions_of(lengths)[origins],
        np.append(wanted, np.flatnonzero(is_free)[:spare]),
        np.append(batch.labels, np.zeros(spare, np.int64)),
        (np.arange(frame.trained) < len(wanted)).astype(np.int64),
        *FramedLengths.indices(held, shown, frame.longest, is_flat),
    ]
    if frame.source_tokens:
        sizes = frame.examples, frame.source_tokens, frame.longest_source
        held, shown, origins = _spread(batch.source_lengths, *sizes)
        arrays += [batch.source[origins], *FramedLengths.indices(held, shown, frame.longest_source, is_flat)]
    return arrays


def _spread(lengths: Ints, count: int, total: int, longest: int) -> tuple[Ints, Ints, Ints]:
    """Each example's length with its padding and without, and the real token that each place has or repeats.

    Padding repeats a real token at its own position, so that it is as finite as that is.
    """
    spare = np.zeros(count - len(lengths), np.int64)
    shown, starts = np.append(lengths, spare + 1), np.append(starts_of(lengths), spare)
    held = grown(shown, total, longest)
    return held, shown, np.repeat(starts, held) + np.minimum(positions_of(held), np.repeat(shown - 1, held))


def _lengths(tensors: Iterator[Tensor], longest: int) -> FramedLengths:
    return FramedLengths(longest, *itertools.islice(tensors, _TENSORS_OF_LENGTHS))
