"""Frames: the few fixed sizes to which a run's micro-batches are padded, so that a CUDA graph can replay them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugtune.data.packing import Batch, Ints

# Products are quicker when their sides are a multiple of this.
_ALIGNMENT = 8
# Against a token's way through the layers: a trained position's through the head, and a slot of attention's rectangle.
_TRAINED_COST, _SLOT_COST = 0.3, 0.1
# Another frame must save this share of the run's work.
_LEAST_SAVING = 0.01


class Frame(NamedTuple):
    """Tokens are those that the model reads. A causal model has no source, and reads no example's last token."""

    examples: int
    tokens: int
    longest: int
    source_tokens: int
    longest_source: int
    trained: int

    @classmethod
    def of(cls, sizes: Ints) -> "Frame":
        """What examples of these sizes (see `Corpus.sizes`) fill exactly."""
        sources = sizes[:, 1]
        lengths = sizes[:, 0] - np.maximum(sources, 1)
        figures = len(sizes), lengths.sum(), lengths.max(), sources.sum(), sources.max(), sizes[:, 2].sum()
        return cls(*map(int, figures))

    def holds(self, other: "Frame") -> bool:
        return bool((_needs(other) <= _needs(self)).all())

    def sizes(self) -> Ints:
        """Of examples that fill it exactly."""
        lengths = _lengths(self.examples, self.tokens, self.longest)
        if self.source_tokens:
            sources = _lengths(self.examples, self.source_tokens, self.longest_source)
            return np.stack([sources + lengths, sources, lengths], axis=1)
        trained = grown(np.ones_like(lengths), self.trained, lengths)
        return np.stack([lengths + 1, 0 * lengths, trained], axis=1)


def grown(lengths: Ints, total: int, most: Ints | int) -> Ints:
    """Lengthened to this sum, the first ones first, and none beyond `most`."""
    room = most - lengths
    return lengths + np.clip(total - lengths.sum() - (np.cumsum(room) - room), 0, room)


def choose_frames(
    batches: Sequence[Ints], every_example: Ints, most: int, is_flat: bool
) -> tuple[list[Frame], Ints]:
    """At most so many, the cheapest first, that hold these micro-batches and any one example with little padding.
    With them, the number of the one that each micro-batch takes.

    Attention that `is_flat` pads no example to the longest.
    """
    total, sources, trained = every_example.T
    largest = [[sources.max() + (total - sources).max(), sources.max(), trained.max()]]
    needs = np.array([_needs(Frame.of(each)) for each in (*batches, np.array(largest))])
    # It would get a frame of its own, which is wasted if some micro-batch's holds it.
    if (needs[:-1] >= needs[-1]).all(1).any():
        needs = needs[:-1]
    groups, cuts, least = [needs], [_best_cut(needs, is_flat)], _LEAST_SAVING * _cost(needs, is_flat).sum()
    while len(groups) < most:
        number = max(range(len(cuts)), key=lambda each: cuts[each][0])
        if cuts[number][0] < least:
            break
        del groups[number]
        for half in cuts.pop(number)[1]:
            groups.append(half)
            cuts.append(_best_cut(half, is_flat))
    distinct = {_aligned(group.max(0)) for group in groups}
    frames = sorted(distinct, key=lambda frame: (_cost(_needs(frame), is_flat), frame))
    return frames, (needs[: len(batches), None] <= np.array([_needs(each) for each in frames])).all(2).argmax(
        1
    )


def fitted(batch: Batch, frames: Sequence[Frame]) -> Iterator[tuple[Batch, Frame]]:
    """With the first frame that holds it. One that none holds goes in halves."""
    own = _filled_by(batch)
    if frame := next((each for each in frames if each.holds(own)), None):
        yield batch, frame
        return
    assert own.examples > 1, "some frame holds any one example"
    for half in batch.halves():
        yield from fitted(half, frames)


def _filled_by(batch: Batch) -> Frame:
    sources = batch.source_lengths if len(batch.source) else 0 * batch.lengths
    sizes = np.stack([batch.lengths + sources, sources, 0 * sources], axis=1)
    return Frame.of(sizes)._replace(trained=batch.trained_count)


def _needs(frame: Frame) -> Ints:
    """Figures that a frame must match one by one. An example of padding has a token, so first tokens count apart."""
    count, tokens, longest, source_tokens, longest_source, trained = frame
    return np.array([count, tokens - count, longest, max(0, source_tokens - count), longest_source, trained])


def _aligned(needs: Ints) -> Frame:
    count, later, longest, later_source, longest_source, trained = needs.tolist()

    def up(size: int) -> int:
        return -(-size // _ALIGNMENT) * _ALIGNMENT

    tokens = min(up(count + later), count * longest)
    source_tokens = min(up(count + later_source), count * longest_source)
    trained = tokens if longest_source else min(up(max(trained, count)), tokens)
    return Frame(count, tokens, longest, source_tokens, longest_source, trained)


def _cost(needs: Ints, is_flat: bool) -> NDArray[np.float64]:
    count, later, longest, later_source, longest_source, trained = needs.T
    slots = 0 if is_flat else count * (longest + longest_source)
    return count + later + later_source + _TRAINED_COST * trained + _SLOT_COST * slots


def _best_cut(needs: Ints, is_flat: bool) -> tuple[float, list[Ints]]:
    """The work that two frames save against one, and the micro-batches of each."""
    best, counts = (0.0, list[Ints]()), np.arange(1, len(needs))
    whole = float(_cost(needs.max(0), is_flat)) * len(needs)
    for figure in (*needs.T, _cost(needs, is_flat)) if len(needs) > 1 else ():
        ordered = needs[np.argsort(figure, kind="stable")]
        below, above = (_cost(np.maximum.accumulate(each), is_flat)[:-1] for each in (ordered, ordered[::-1]))
        savings = whole - counts * below - counts[::-1] * above[::-1]
        if (saving := float(savings.max())) > best[0]:
            best = saving, np.split(ordered, [savings.argmax() + 1])
    return best


def _lengths(count: int, total: int, longest: int) -> Ints:
    """One is the longest, and the others about equal."""
    share, extra = divmod(total - longest, max(1, count - 1))
    return np.array([longest, *(share + (np.arange(count - 1) < extra))], np.int64)
