"""Packing a step's examples into micro-batches: flat runs of tokens with no padding."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from snugtune.data.corpus import Corpus, Tokens

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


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
    # Where a prompt has several answers, each is an example above, and these count those of each prompt.
    answers: Ints | None = None
    # The corpus's examples that it was made of.
    indices: Ints | None = None
    # For the objective: a weight for each example, and the reference model's log-probabilities.
    weights: Floats | None = None
    reference: Floats | None = None

    @property
    def token_count(self) -> int:
        return len(self.tokens) + len(self.source)

    @property
    def trained_count(self) -> int:
        return len(self.trained_at)

    @property
    def labels(self) -> Ints:
        return self.tokens[self.trained_at]

    @property
    def trained_counts(self) -> Ints:
        """Of each example."""
        return np.diff(np.searchsorted(self.trained_at, np.cumsum(self.lengths)), prepend=0)

    @property
    def is_first_answer(self) -> NDArray[np.bool_]:
        answers = np.ones_like(self.lengths) if self.answers is None else self.answers
        return np.isin(np.arange(len(self.lengths)), np.cumsum(answers) - answers)

    def summed(self, of_trained: Floats) -> Floats:
        """From a figure for each trained token to a row for each of `indices`, with a sum for each of its answers."""
        counts = self.trained_counts
        return np.add.reduceat(of_trained, np.cumsum(counts) - counts).reshape(self.is_first_answer.sum(), -1)

    def repeats(self) -> Ints:
        """How many tokens each of a causal model's examples begins with that the one before it has too."""
        starts = np.cumsum(self.lengths) - self.lengths
        if self.answers is None:
            return self.shared * (starts > 0)
        prompts = self.trained_at[np.searchsorted(self.trained_at, starts)] - starts
        return np.where(self.is_first_answer, self.shared * (starts > 0), prompts)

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
        examples = [each for index in indices for each in corpus.sequences(index)]
        return replace(cls._join(examples, corpus.sizes[indices], shared), indices=np.asarray(indices))

    @classmethod
    def of_sizes(cls, sizes: Ints, shared: int = 0) -> "Batch":
        """A batch of zeros that costs what examples of these sizes (see `Corpus.sizes`) would."""
        examples = [
            (np.zeros(total, np.int32), np.arange(total) >= total - trained)
            for total, _, trained in unforked(sizes)
        ]
        return cls._join(examples, sizes, shared)

    @classmethod
    def filler(cls, is_seq2seq: bool) -> "Batch":
        return replace(cls.of_sizes(np.array([[2, int(is_seq2seq), 1]])), is_filler=True)

    @classmethod
    def _join(cls, examples: list[Tokens], sizes: Ints, shared: int) -> "Batch":
        answers = len(examples) // len(sizes)
        cuts = np.repeat(sizes[:, 1], answers)
        pairs = list(zip(examples, cuts, strict=True))
        return cls(
            tokens=np.concatenate([ids[cut:] for (ids, _), cut in pairs], dtype=np.int64),
            lengths=np.array([len(ids) - cut for (ids, _), cut in pairs], np.int64),
            trained_at=np.flatnonzero(np.concatenate([trained[cut:] for (_, trained), cut in pairs])),
            source=np.concatenate([ids[:cut] for (ids, _), cut in pairs], dtype=np.int64),
            source_lengths=cuts[cuts > 0].astype(np.int64),
            shared=shared if len(examples) > 1 else 0,
            answers=np.full(len(sizes), answers) if answers > 1 else None,
        )


def unforked(sizes: Ints) -> Ints:
    """The same sizes, with a row for each side of a preference pair."""
    if sizes.shape[1] == 3:
        return sizes
    total, source, trained, longer = sizes.T
    longer = np.minimum(longer, trained - 1)
    answers = np.stack([longer, trained - longer], axis=1).ravel()
    return np.stack([np.repeat(total - trained, 2) + answers, np.repeat(source, 2), answers], axis=1)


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
        # A pair takes two rows, each as wide as its longer side.
        rows = unforked(sizes).reshape(len(sizes), -1, 3)
        targets = rows[:, 0, 0] - sources
        return _fill_rectangles(order, sources.tolist(), targets.tolist(), token_limit // rows.shape[1])
    return _fill_evenly(order, (totals - shared).tolist(), max(1, token_limit - shared))


def pack_in_order(sizes: Ints, token_limit: int) -> list[Ints]:
    """As `pack`, but neighbours stay together."""
    cuts, load = [], 0
    for index, size in enumerate(sizes[:, 0].tolist()):
        if load and load + size > token_limit:
            cuts.append(index)
            load = 0
        load += size
    return np.split(np.arange(len(sizes)), cuts)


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
