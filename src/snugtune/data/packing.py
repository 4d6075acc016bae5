"""Packing a step's examples into micro-batches: flat runs of tokens with no padding."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from snugtune.data.corpus import Corpus

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    """Examples laid end to end. `tokens` is a causal model's input, or an encoder-decoder's target."""

    tokens: Ints
    lengths: Ints
    # Where in `tokens` the trained ones are.
    trained_at: Ints
    # The encoder's input; both are empty for a causal model.
    source: Ints
    source_lengths: Ints
    # It counts for nothing, and keeps a process in step with others that have more to do.
    is_filler: bool = False
    # Tokens that every example begins with, and that are computed once.
    shared: int = 0

    @property
    def token_count(self) -> int:
        return len(self.tokens) + len(self.source)

    @property
    def trained_count(self) -> int:
        return len(self.trained_at)

    @property
    def labels(self) -> Ints:
        return self.tokens[self.trained_at]

    def each_alone(self) -> Iterator["Batch"]:
        ends, sources = np.cumsum(self.lengths), np.split(self.source, np.cumsum(self.source_lengths))
        for number, (start, end) in enumerate(zip(ends - self.lengths, ends, strict=True)):
            trained_at = self.trained_at[(self.trained_at >= start) & (self.trained_at < end)] - start
            one, source = slice(number, number + 1), sources[number] if len(self.source) else self.source
            yield Batch(
                self.tokens[start:end], self.lengths[one], trained_at, source, self.source_lengths[one]
            )

    def halves(self) -> tuple["Batch", "Batch"]:
        count = len(self.lengths) // 2
        cut, source_cut = self.lengths[:count].sum(), self.source_lengths[:count].sum()
        trained = np.searchsorted(self.trained_at, cut)
        tokens, lengths = np.split(self.tokens, [cut]), np.split(self.lengths, [count])
        source, source_lengths = np.split(self.source, [source_cut]), np.split(self.source_lengths, [count])
        return (
            Batch(tokens[0], lengths[0], self.trained_at[:trained], source[0], source_lengths[0]),
            Batch(tokens[1], lengths[1], self.trained_at[trained:] - cut, source[1], source_lengths[1]),
        )

    def decoder_inputs(self, start_id: int | None) -> Ints:
        """An encoder-decoder's targets moved on by one. With no `start_id`, each begins with its own last token."""
        ends, previous = np.cumsum(self.lengths), np.roll(self.tokens, 1)
        previous[ends - self.lengths] = self.tokens[ends - 1] if start_id is None else start_id
        return previous

    def causal_inputs(self) -> tuple[Ints, Ints, Ints]:
        """Without each example's tokens from its last trained one on, which no prediction reads: the tokens,
        the examples' lengths, and the places whose predictions are trained."""
        starts = np.cumsum(self.lengths) - self.lengths
        example = np.searchsorted(starts, self.trained_at, side="right") - 1
        positions, lengths = self.trained_at - starts[example], np.zeros_like(self.lengths)
        np.maximum.at(lengths, example, positions)
        is_read = np.arange(len(self.tokens)) < np.repeat(starts + lengths, self.lengths)
        return self.tokens[is_read], lengths, (np.cumsum(lengths) - lengths)[example] + positions - 1

    @classmethod
    def of(cls, corpus: Corpus, indices: Sequence[int] | Ints, shared: int = 0) -> "Batch":
        return cls._join([corpus.example(index) for index in indices], corpus.sizes[indices, 1], shared)

    @classmethod
    def of_sizes(cls, sizes: Ints, shared: int = 0) -> "Batch":
        """A batch of zeros that costs what examples of these sizes (see `Corpus.sizes`) would."""
        examples = [
            (np.zeros(total, np.int32), np.arange(total) >= total - trained) for total, _, trained in sizes
        ]
        return cls._join(examples, sizes[:, 1], shared)

    @classmethod
    def filler(cls, is_seq2seq: bool) -> "Batch":
        return replace(cls.of_sizes(np.array([[2, int(is_seq2seq), 1]])), is_filler=True)

    @classmethod
    def _join(
        cls, examples: list[tuple[NDArray[np.int32], NDArray[np.bool_]]], cuts: Ints, shared: int
    ) -> "Batch":
        pairs = list(zip(examples, cuts, strict=True))
        return cls(
            tokens=np.concatenate([ids[cut:] for (ids, _), cut in pairs], dtype=np.int64),
            lengths=np.array([len(ids) - cut for (ids, _), cut in pairs], np.int64),
            trained_at=np.flatnonzero(np.concatenate([trained[cut:] for (_, trained), cut in pairs])),
            source=np.concatenate([ids[:cut] for (ids, _), cut in pairs], dtype=np.int64),
            source_lengths=cuts[cuts > 0].astype(np.int64),
            shared=shared if len(examples) > 1 else 0,
        )


def as_rows(flat: Ints, lengths: Ints, filler: int) -> Ints:
    """A row for each example, with its padding last."""
    rows = np.full((len(lengths), lengths.max()), filler, np.int64)
    rows[np.arange(lengths.max()) < lengths[:, None]] = flat
    return rows


def pack(sizes: Ints, token_limit: int, *, padded: bool = False, shared: int = 0) -> list[Ints]:
    """Split examples into micro-batches of at most `token_limit` tokens, as indices into `sizes`.

    An example over the limit gets a micro-batch to itself. Within each, examples are ordered longest first,
    so that attention can group neighbours. With `padded`, the limit counts padding too. A `shared` prefix
    counts once.
    """
    totals, sources = sizes[:, 0], sizes[:, 1]
    order = np.lexsort((-totals, -sources))
    if padded:
        return _fill_rectangles(order, sources.tolist(), (totals - sources).tolist(), token_limit)
    return _fill_evenly(order, (totals - shared).tolist(), max(1, token_limit - shared))


def deal(sizes: Ints, hands: int) -> list[Ints]:
    """Shares of about as many tokens each, as indices into `sizes`. A share may be empty."""
    if hands == 1:
        return [np.arange(len(sizes))]
    shares: list[list[int]] = [[] for _ in range(hands)]
    loads = [(0, hand) for hand in range(hands)]
    for index in np.argsort(-sizes[:, 0], kind="stable").tolist():
        load, hand = loads[0]
        shares[hand].append(index)
        heapq.heapreplace(loads, (load + int(sizes[index, 0]), hand))
    return [np.array(share, np.int64) for share in shares]


def share_of(
    corpus: Corpus, rows: Ints, token_limit: int, padded: bool, rank: int, ranks: int, shared: int = 0
) -> Iterator[Batch]:
    """One process's micro-batches of these rows, with fillers up to the count of the busiest process."""
    shares = [rows[share] for share in deal(corpus.sizes[rows], ranks)]
    shared = shared and min(shared, corpus.shared_prefix)
    packed = [
        pack(corpus.sizes[share], token_limit, padded=padded, shared=shared) if len(share) else []
        for share in shares
    ]
    for group in packed[rank]:
        yield Batch.of(corpus, shares[rank][group], shared)
    for _ in range(max(map(len, packed)) - len(packed[rank])):
        yield Batch.filler(is_seq2seq=bool(corpus.sizes[0, 1]))


def _fill_evenly(order: Ints, totals: list[int], token_limit: int) -> list[Ints]:
    # Aiming at equal shares leaves no tiny last micro-batch, and lowers the peak for the same count.
    all_tokens = sum(totals)
    share = all_tokens / -(-all_tokens // token_limit)
    batches: list[list[int]] = []
    loads: list[int] = []
    first_open = 0
    for index in order.tolist():
        size = totals[index]
        while first_open < len(loads) and loads[first_open] >= share:
            first_open += 1
        # Looking back only so far keeps packing linear in the number of examples.
        for slot in range(max(first_open, len(loads) - 32), len(loads)):
            if loads[slot] < share and loads[slot] + size <= token_limit:
                batches[slot].append(index)
                loads[slot] += size
                break
        else:
            batches.append([index])
            loads.append(size)
    return [np.array(batch, np.int64) for batch in batches]


def _fill_rectangles(order: Ints, sources: list[int], targets: list[int], token_limit: int) -> list[Ints]:
    batches: list[list[int]] = []
    source_width = target_width = 0
    for index in order.tolist():
        source_width, target_width = max(source_width, sources[index]), max(target_width, targets[index])
        if batches and (len(batches[-1]) + 1) * (source_width + target_width) <= token_limit:
            batches[-1].append(index)
        else:
            batches.append([index])
            source_width, target_width = sources[index], targets[index]
    return [np.array(batch, np.int64) for batch in batches]
