"""A corpus as people read it."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from snugtune.data.corpus import Corpus
from snugtune.data.tokens.encoder import Encoder
from snugtune.spec.data_report import LengthBin, Segment, ShownExample

_BINS = 10


def shown_example(encoder: Encoder, corpus: Corpus, index: int) -> ShownExample:
    sides = corpus.sequences(index)
    tokens, trained = sides[0]
    has_source, is_bad = bool(corpus.sizes[index, 1]), bool(corpus.bad[index])
    segments = _segments(encoder, tokens, trained, has_source, is_bad)
    answers = [encoder.decode(ids[is_trained].tolist()) for ids, is_trained in sides]
    for rival in sides[1:]:
        segments += _segments(encoder, *rival, has_source, is_bad=True)[1:]
    return ShownExample(
        context=encoder.decode(tokens[~trained].tolist()),
        trained="" if is_bad else answers[0],
        rejected=answers[-1] if is_bad or len(sides) > 1 else None,
        segments=tuple(segments),
    )


def _segments(
    encoder: Encoder, tokens: NDArray[np.int32], trained: NDArray[np.bool_], has_source: bool, is_bad: bool
) -> list[Segment]:
    edges = [0, *(np.flatnonzero(trained[1:] != trained[:-1]) + 1).tolist(), len(tokens)]
    segments = []
    for start, end in pairwise(edges):
        text = encoder.decode(tokens[start:end].tolist())
        if start and not has_source:
            # Decoded alone, a SentencePiece segment would lose its leading space.
            before = encoder.decode(tokens[start - 1 : start].tolist())
            continued = encoder.decode(tokens[start - 1 : end].tolist())
            text = continued.removeprefix(before) if continued.startswith(before) else text
        segments.append(Segment(text=text, trained=bool(trained[start]), is_rejected=is_bad))
    return segments


def histogram(lengths: NDArray[np.int32]) -> tuple[LengthBin, ...]:
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = -(-(longest - shortest + 1) // _BINS)
    counts = np.bincount((lengths - shortest) // width).tolist()
    starts = range(shortest, longest + 1, width)
    return tuple(
        LengthBin(shortest=start, longest=min(start + width - 1, longest), examples=count)
        for start, count in zip(starts, counts, strict=True)
    )
