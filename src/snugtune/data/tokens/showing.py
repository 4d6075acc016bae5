"""A corpus as people read it."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from snugtune.data.corpus import Corpus
from snugtune.data.tokens.encoder import Encoder
from snugtune.spec.data_report import LengthBin, Segment, ShownExample

_BINS = 10


def shown_example(encoder: Encoder, corpus: Corpus, index: int) -> ShownExample:
    tokens, trained = corpus.example(index)
    edges = [0, *(np.flatnonzero(trained[1:] != trained[:-1]) + 1).tolist(), len(tokens)]
    is_pair = corpus.source_lengths[corpus.rows[index]] > 0
    segments = []
    for start, end in pairwise(edges):
        text = encoder.decode(tokens[start:end].tolist())
        if start and not is_pair:
            # Decoded alone, a SentencePiece segment would lose its leading space.
            before = encoder.decode(tokens[start - 1 : start].tolist())
            continued = encoder.decode(tokens[start - 1 : end].tolist())
            text = continued.removeprefix(before) if continued.startswith(before) else text
        segments.append(Segment(text=text, trained=bool(trained[start])))
    return ShownExample(
        context=encoder.decode(tokens[~trained].tolist()),
        trained=encoder.decode(tokens[trained].tolist()),
        segments=tuple(segments),
    )


def histogram(lengths: NDArray[np.int32]) -> tuple[LengthBin, ...]:
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = -(-(longest - shortest + 1) // _BINS)
    counts = np.bincount((lengths - shortest) // width).tolist()
    starts = range(shortest, longest + 1, width)
    return tuple(
        LengthBin(shortest=start, longest=min(start + width - 1, longest), examples=count)
        for start, count in zip(starts, counts, strict=True)
    )
