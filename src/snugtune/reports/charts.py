"""Which charts a page has, and what is in each."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from snugtune.reports.drawing import Line, Point, draw, thinned
from snugtune.reports.record import Run
from snugtune.spec.readings import GpuReading

_GIB = 2**30
_SMOOTH_POINTS = 40


class Chart(NamedTuple):
    title: str
    unit: str
    x_title: str
    lines: list[Line]
    svg: str


def charts(runs: list[Run]) -> list[Chart]:
    """One run's curves differ in colour. With several, the colour is the run's."""
    longest = max((run.log.readings[-1][0] for run in runs if run.log.readings), default=0)
    clock, scale = (
        ("hours", 3600) if longest > 3 * 3600 else ("minutes", 60) if longest > 180 else ("seconds", 1)
    )
    made = []
    for title, unit, by_step, from_zero, lines_of in _KINDS:
        lines = [
            line._replace(
                points=line.points if by_step else [(x / scale, y) for x, y in line.points],
                colour=index if len(runs) > 1 else line.colour,
            )
            for index, run in enumerate(runs)
            for line in lines_of(run)
            if line.points and not (len(runs) > 1 and line.look == "faint")
        ]
        if any(line.look != "dashed" for line in lines):
            unit = unit if title != "Loss" or all(map(_is_supervised, runs)) else "of the objective"
            made.append(
                Chart(title, unit, "step" if by_step else clock, lines, draw(lines, by_step, from_zero))
            )
    return made


def _points(pairs: Iterable[tuple[float, float | None]], unit: float = 1) -> list[Point]:
    return [(x, y / unit) for x, y in pairs if y is not None and math.isfinite(y)]


def _by_step(run: Run, name: str, unit: float = 1) -> list[Point]:
    return _points(((row.step, getattr(row, name)) for row in run.log.steps), unit)


def _noisy(label: str, points: list[Point]) -> Iterator[Line]:
    if len(points) > 2 * _SMOOTH_POINTS:
        yield Line("", thinned(points), 0, "faint")
        yield Line(f"{label}, smoothed", thinned(points, most=_SMOOTH_POINTS), 0)
    else:
        yield Line(label, points, 0)


def _level(label: str, value: float | None, along: list[Point]) -> Line:
    return Line(label, [(0, value), (along[-1][0], value)] if value and along else [], 2, "dashed")


def _loss(run: Run) -> Iterator[Line]:
    yield from _noisy("training", _by_step(run, "loss"))
    held_out = run.log.held_out
    # The evaluation's loss is the supervised one, whatever was trained.
    if not held_out and _is_supervised(run):
        yield from _at_both_ends(run, "loss")
    yield Line("held-out", thinned(list(held_out.items())), 1, "dotted")


def _is_supervised(run: Run) -> bool:
    return run.settings.get("objective", "sft") == "sft"


def _at_both_ends(run: Run, name: str) -> Iterator[Line]:
    """The base model's held-out score and the tuned one's. A line would claim to know what lay between them."""
    if run.summary and (scores := run.summary.eval):
        ends = ((0, scores.base.get(name)), (run.summary.steps, scores.tuned.get(name)))
        yield from (Line("held-out", [(x, y)], 1, "dotted") for x, y in ends if isinstance(y, float))


def _of_feedback(name: str) -> Callable[[Run], Iterator[Line]]:
    def lines(run: Run) -> Iterator[Line]:
        if not _is_supervised(run):
            yield from _noisy("training", _by_step(run, name))
            yield from _at_both_ends(run, name)

    return lines


def _speed(run: Run) -> Iterator[Line]:
    points = _by_step(run, "tokens_per_second")
    yield from _noisy("measured", points)
    yield _level("predicted", run.plan.tokens_per_second, points)


def _memory(run: Run) -> Iterator[Line]:
    points = _by_step(run, "memory_bytes", _GIB)
    yield Line("measured after each step", thinned(points, max), 0)
    yield _level("predicted peak", (run.plan.peak_bytes or 0) / _GIB, points)


def _host_ram(run: Run) -> Iterator[Line]:
    ram = _points(((time, each.ram_bytes) for time, each in run.log.readings), _GIB)
    yield Line("measured", thinned(ram, max), 0)
    swap = _points(((time, each.swap_bytes) for time, each in run.log.readings), _GIB)
    if any(size for _, size in swap):
        yield Line("in swap", thinned(swap, max), 1, "dotted")
    yield _level("predicted peak", (run.plan.host_ram_bytes or 0) / _GIB, ram)


def _of_gpus(value: Callable[[GpuReading], float | None], unit: float = 1) -> Callable[[Run], Iterator[Line]]:
    def lines(run: Run) -> Iterator[Line]:
        cards: dict[int, list[tuple[float, float | None]]] = {}
        for time, reading in run.log.readings:
            for gpu in reading.gpus:
                cards.setdefault(gpu.index, []).append((time, value(gpu)))
        for colour, (index, pairs) in enumerate(sorted(cards.items())):
            yield Line(f"GPU {index}", thinned(_points(pairs, unit)), colour)

    return lines


def _plain(name: str) -> Callable[[Run], Iterator[Line]]:
    return lambda run: iter([Line("", thinned(_by_step(run, name)), 0)])


# Title, unit, whether it runs by step and not by time, whether it starts at zero, and its lines.
_KINDS: list[tuple[str, str, bool, bool, Callable[[Run], Iterator[Line]]]] = [
    ("Reward", "mean of the answers", True, False, _of_feedback("reward")),
    ("Preference accuracy", "share ranked correctly", True, False, _of_feedback("preference_accuracy")),
    ("Reward margin", "chosen minus rejected", True, False, _of_feedback("margin")),
    ("Answer length", "tokens", True, True, _of_feedback("answer_tokens")),
    ("Loss", "per trained token", True, False, _loss),
    ("Speed", "tokens a second", True, True, _speed),
    ("Memory", "GiB on the device", True, True, _memory),
    ("Host RAM", "GiB in all processes", False, True, _host_ram),
    ("Power", "W", False, True, _of_gpus(lambda gpu: gpu.watts)),
    ("Temperature", "°C", False, True, _of_gpus(lambda gpu: gpu.celsius)),
    ("GPU busy", "% of the time", False, True, _of_gpus(lambda gpu: gpu.utilization, 0.01)),
    ("Learning rate", "", True, True, _plain("lr")),
    ("Gradient norm", "before clipping", True, True, _plain("grad_norm")),
]
