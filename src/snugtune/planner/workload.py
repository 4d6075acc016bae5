"""The micro-batches of a whole run, boiled down to the few that are worth tracing."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from snugtune.data.frames import Frame, choose_frames
from snugtune.data.packing import Batch, Ints, deal, pack, unforked
from snugtune.data.prepare import Prepared
from snugtune.data.schedule import Checks, Schedule
from snugtune.ops.attention.pattern import padded_sizes
from snugtune.spec.job import Job
from snugtune.spec.setup import Setup

# A longer run is judged by this many examples' worth of its steps, and by its heaviest steps.
_SAMPLED_EXAMPLES, _HEAVIEST_STEPS = 20_000, 20
# The heaviest are looked for this far into the run. Each epoch costs a shuffle, however few its steps.
_MOST_STEPS_SEARCHED, _MOST_EPOCHS_SEARCHED = 200_000, 1000
_STEPS_AT_ONCE, _LEAST_REHEARSED = 1000, 8
# Each graph takes several passes to make, so a short run gets fewer.
_LEAST_FRAMES, _MOST_FRAMES, _BATCHES_FOR_A_FRAME = 2, 8, 16


@dataclass(frozen=True)
class Sample:
    """Micro-batches, each as the `Corpus.sizes` of its examples."""

    typical: Ints
    worst: tuple[Ints, ...]
    held_out: Ints | None
    # Whether some step has several micro-batches, so that gradients exist during a forward pass.
    accumulates: bool
    # Whether every micro-batch has the same number of tokens.
    is_uniform: bool
    micro_batches: float
    # The whole run as a multiple of the typical micro-batch: in tokens, trained tokens and attention scores.
    multiples: tuple[float, float, float]
    shared_prefix: int = 0
    # For graphs. The micro-batches above then each fill one of these exactly.
    frames: tuple[Frame, ...] = ()

    def batch(self, sizes: Ints) -> Batch:
        return Batch.of_sizes(sizes, self.shared_prefix)

    @property
    def is_all_alike(self) -> bool:
        return all(np.array_equal(each, self.typical) for each in self.worst)

    @property
    def is_worth_rehearsing(self) -> bool:
        """A shorter run meets its worst batch about as soon as a rehearsal would."""
        return self.micro_batches >= _LEAST_REHEARSED


class Workload:
    def __init__(
        self,
        sizes: Ints,
        schedule: Schedule,
        held_out: Ints | None = None,
        processes: int = 1,
        shared_prefix: int = 0,
    ) -> None:
        """`sizes` may be a single row that stands for every example."""
        self.sizes, self.schedule, self.held_out, self.processes = sizes, schedule, held_out, processes
        self.shared_prefix = shared_prefix
        self._samples: dict[tuple[int, bool, int, bool, str, bool], Sample] = {}

    @classmethod
    def of(cls, job: Job, data: Prepared) -> "Workload":
        return cls(
            data.planned_sizes,
            Schedule.of(job, len(data.train)),
            data.held_out.sizes if data.held_out else None,
            shared_prefix=data.train.shared_prefix,
        )

    def on(self, processes: int) -> "Workload":
        """Its micro-batches are then those of one process: the busiest for time, and any for memory."""
        return (
            self
            if processes == self.processes
            else Workload(self.sizes, self.schedule, self.held_out, processes, self.shared_prefix)
        )

    def checks(self, job: Job) -> Checks | None:
        return Checks.of(job, self.schedule.steps, self.tokens, self.held_out)

    @property
    def longest_example(self) -> int:
        return int(self.sizes[:, 0].max())

    @cached_property
    def longest_in_run(self) -> int:
        """A short run may never reach the longest example."""
        first, heavy, _ = self._steps
        return max(int(step[:, 0].max()) for step in (*first, *heavy))

    def whole_step_tokens(self, padded: bool) -> int:
        """The size of micro-batch that holds a process's share of any step whole."""
        return max(int(_measure(share, padded)[0]) for shares in self._shares for share in shares)

    @property
    def tokens(self) -> int:
        return self._steps[2]

    def at_length(self, length: int, stretch: bool) -> "Workload":
        """With sources, or a causal model's examples, cut to this length, or with `stretch` all made so long."""

        def resized(sizes: Ints) -> Ints:
            if sizes.shape[1] > 3:
                return forked(resized(unforked(sizes)), stretch)
            total, source, trained = sizes.T
            if stretch:
                total, source, trained = sizes.max(0, keepdims=True).T
                total = source + trained if source.any() else total
            change = length - np.where(source > 0, source, total)
            change = change if stretch else np.minimum(change, 0)
            if source.any():
                return np.stack([total + change, source + change, trained], axis=1)
            total = total + change
            return np.stack([total, source, total - 1 if stretch else np.minimum(trained, total - 1)], axis=1)

        held_out = None if self.held_out is None else resized(self.held_out)
        sizes = resized(self.sizes)
        shared = min(self.shared_prefix, int((sizes[:, 0] - sizes[:, 2]).min()))
        return Workload(sizes, self.schedule, held_out, self.processes, shared)

    def with_batch_size(self, batch_size: int) -> "Workload":
        return Workload(
            self.sizes,
            replace(self.schedule, batch_size=batch_size),
            self.held_out,
            self.processes,
            self.shared_prefix,
        )

    def sample(self, setup: Setup, quick: bool = False) -> Sample:
        """A `quick` one is the largest micro-batch alone, which then stands for the typical one too."""
        key = (
            setup.micro_batch_tokens,
            setup.pads,
            setup.shared_prefix,
            quick,
            setup.attention,
            setup.cuda_graphs,
        )
        if key not in self._samples:
            self._samples[key] = self._sample(*key)
        return self._samples[key]

    @cached_property
    def _steps(self) -> tuple[list[Ints], list[Ints], int]:
        """The run's first steps, its heaviest later ones, and its tokens in all."""
        schedule = self.schedule
        per_epoch = -(-schedule.examples // schedule.batch_size)
        if len(self.sizes) == 1:
            epochs, rest = divmod(schedule.steps, per_epoch)
            seen = epochs * schedule.examples + rest * schedule.batch_size
            step = np.repeat(
                self.sizes, min(schedule.batch_size, schedule.examples, _SAMPLED_EXAMPLES), axis=0
            )
            return [step.repeat(schedule.copies, 0)], [], seen * schedule.copies * int(self.sizes[0, 0])
        steps = list(itertools.islice(schedule, min(_MOST_STEPS_SEARCHED, _MOST_EPOCHS_SEARCHED * per_epoch)))
        totals, longest = _totals_and_longest(self.sizes[:, 0], steps)
        first = max(1, _SAMPLED_EXAMPLES // schedule.batch_size // schedule.copies)
        heavy = {
            index + first
            for each in (totals, longest)
            for index in np.argsort(each[first:])[-_HEAVIEST_STEPS:]
        }
        tokens = int(totals.sum()) * schedule.steps // len(steps)
        return (
            [self.sizes[step] for step in steps[:first]],
            [self.sizes[steps[i]] for i in sorted(heavy)],
            tokens,
        )

    @cached_property
    def _shares(self) -> tuple[list[Ints], list[Ints]]:
        """The largest share of each of the first steps, and every other share that is looked at."""
        first, heavy, _ = self._steps
        dealt = [
            sorted(
                (step[share] for share in deal(step, self.processes) if len(share)),
                key=lambda rows: -rows[:, 0].sum(),
            )
            for step in (*first, *heavy)
        ]
        others = [share for number, shares in enumerate(dealt) for share in shares[number < len(first) :]]
        return [shares[0] for shares in dealt[: len(first)]], others

    def _sample(
        self, token_limit: int, padded: bool, shared: int, quick: bool, kernel: str, is_framed: bool
    ) -> Sample:
        def packed(step: Ints, shared: int = shared) -> list[Ints]:
            return [step[indices] for indices in pack(step, token_limit, padded=padded, shared=shared)]

        def measured(batches: list[Ints], shared: int = shared) -> np.ndarray:
            return np.array([_measure(batch, padded, shared) for batch in batches], float)

        (first, heavy), (whole_steps, _, tokens) = self._shares, self._steps
        usual = [batch for step in first for batch in packed(step)]
        every = usual + [batch for step in heavy for batch in packed(step)]
        count = len(usual) * tokens / sum(int(step[:, 0].sum()) for step in whole_steps)
        accumulates, frames = len(every) > len(first) + len(heavy), list[Frame]()
        if is_framed:
            most = min(_MOST_FRAMES, max(_LEAST_FRAMES, int(count) // _BATCHES_FOR_A_FRAME))
            frames, taken = choose_frames(every, self.sizes, most, kernel == "flash")
            full, order = [each.sizes() for each in frames], [*taken, *range(len(frames))]
            every = [full[number] for number in order]
            figures = np.hstack([measured(full), [_rectangles(each, kernel) for each in frames]])[order]
        else:
            figures = np.hstack(
                [measured(every), [(0, 0, 0) if quick else _padding(each, kernel) for each in every]]
            )
        mean = figures[: len(usual), :4].mean(0)
        typical = int(np.argmin(np.abs(figures[: len(usual), :4] / mean - 1) @ [4, 1, 1, 1]))
        worst = _heaviest(figures)
        if 1 < count < _LEAST_REHEARSED and len(every) > 1 and not (accumulates or quick or is_framed):
            # With no rehearsal, the first step's batch never meets the optimizer's state.
            typical, worst = 0, [index + 1 for index in _heaviest(figures[1:])]
        held_out = None if self.held_out is None or quick else packed(self.held_out, 0)
        if self.schedule.copies > 1:
            # Reading the prompts to sample from holds no more than scoring this would.
            held_out = [every[worst[0]]]
        if quick:
            typical, worst = worst[0], []
        multiples = count * mean / figures[typical, :4]
        return Sample(
            typical=every[typical],
            worst=tuple(every[index] for index in worst),
            held_out=None if held_out is None else held_out[int(np.argmax(measured(held_out, 0)[:, 3]))],
            accumulates=accumulates,
            is_uniform=bool((figures[:, 0] == figures[0, 0]).all()),
            micro_batches=count,
            multiples=(multiples[0], multiples[1], multiples[2]),
            shared_prefix=shared,
            frames=tuple(frames),
        )


def forked(sides: Ints, is_one_for_both: bool = False) -> Ints:
    """The sizes of preference pairs, from those of their sides in turn."""
    first, second = (sides, sides) if is_one_for_both else (sides[::2], sides[1::2])
    trained = first[:, 2], second[:, 2]
    return np.stack([first[:, 0] + trained[1], first[:, 1], sum(trained), np.maximum(*trained)], axis=1)


def _totals_and_longest(lengths: Ints, steps: list[Ints]) -> tuple[Ints, Ints]:
    """For each step, its tokens in all and those of its longest example."""
    totals, longest = [], []
    for first in range(0, len(steps), _STEPS_AT_ONCE):
        some = steps[first : first + _STEPS_AT_ONCE]
        flat, starts = lengths[np.concatenate(some)], np.cumsum([0, *map(len, some[:-1])])
        totals.append(np.add.reduceat(flat, starts))
        longest.append(np.maximum.reduceat(flat, starts))
    return np.concatenate(totals), np.concatenate(longest)


def _heaviest(figures: np.ndarray) -> list[int]:
    """Memory follows tokens. Attention, the loss, an encoder or a decoder can still peak on another batch."""
    worst = [int(np.lexsort((figures[:, 2], figures[:, 3]))[-1])]
    for column, lead in ((2, 1.5), (1, 1.5), (4, 1.05), (5, 1.05), (6, 1.05), (7, 1.1), (8, 1.1)):
        rival = int(np.argmax(figures[:, column]))
        if figures[rival, column] > lead * figures[worst, column].max():
            worst.append(rival)
    return worst


def _padding(sizes: Ints, kernel: str) -> tuple[int, int, int]:
    """Several short examples can hold more inside attention than one long one, which goes in blocks."""
    is_forked, sizes = sizes.shape[1] > 3, unforked(sizes)
    sources, targets = sizes[:, 1], sizes[:, 0] - sizes[:, 1]
    pairs = [(targets, targets), (sources, sources), (targets, sources)][: 3 if sources.any() else 1]
    slots, scores = zip(*(padded_sizes(*pair, kernel) for pair in pairs), strict=True)
    # Some models embed padded rows, which matters only where nearly all of them is padding.
    rows = len(sizes) * int(sources.max() + targets.max())
    # Attention gives each answer of a pair its own copy of the prompt.
    return (
        max(sum(slots), is_forked * int(sizes[:, 0].sum())),
        sum(scores),
        rows * (rows > 8 * int(sizes[:, 0].sum())),
    )


def _rectangles(frame: Frame, kernel: str) -> tuple[int, int, int]:
    """As `_padding`, for a frame, whose attention pads every example to the longest."""
    slots = frame.examples * (frame.longest + frame.longest_source)
    return (
        slots * (kernel != "flash"),
        slots * max(frame.longest, frame.longest_source) * (kernel != "flash"),
        0,
    )


def _measure(sizes: Ints, padded: bool, shared: int = 0) -> tuple[float, ...]:
    """Tokens, trained tokens, attention scores, tokens weighted by their memory, and those of each stack."""
    if sizes.shape[1] > 3:
        sides = _measure(unforked(sizes), padded)
        once = sides if padded else _measure(sizes[:, :3], padded, shared)
        return *once[:2], sides[2], *once[3:]
    sources, targets, trained = sizes[:, 1], sizes[:, 0] - sizes[:, 1], sizes[:, 2]
    if padded:
        sources, targets = np.full_like(sources, sources.max()), np.full_like(targets, targets.max())
        trained = targets
    scores = (sources**2 + targets**2 + sources * targets).sum()
    # The repeats of a shared prefix exist only inside attention.
    repeats = shared * (len(sizes) - 1)
    tokens = sources.sum() + targets.sum() - repeats
    weighted = sources.sum() + 1.2 * targets.sum() - 0.9 * repeats
    return tokens, trained.sum(), scores, weighted, sources.sum(), tokens - sources.sum()
