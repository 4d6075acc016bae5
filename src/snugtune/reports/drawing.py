"""Line charts as SVG with no style, script or user's text of their own, so that the page's theme rules."""

import math
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

import pygal
from pygal.style import Style

Point = tuple[float, float]
Look = Literal["solid", "faint", "dashed", "dotted"]

_MOST_POINTS = 240
_FONT_SIZE = 13


class Line(NamedTuple):
    label: str
    points: Sequence[Point]
    colour: int
    # A "dotted" line has a dot at each point.
    look: Look = "solid"


def thinned(points: Sequence[Point], combine: Any = fmean, most: int = _MOST_POINTS) -> list[Point]:
    """Neighbours are merged, so that a page's size does not grow with the run's length."""
    size = max(1, math.ceil(len(points) / most))
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), combine([y for _, y in group])) for group in groups]


def draw(lines: list[Line], x_is_whole: bool, from_zero: bool) -> str:
    xs, ys = ([point[axis] for line in lines for point in line.points] for axis in (0, 1))
    y_ticks = _ticks(0 if from_zero else min(ys), max(ys), 0)
    x_ticks = _ticks(0, max(xs), 1 if x_is_whole else 0)
    right = max(xs) or x_ticks[-1]
    chart = pygal.XY(
        width=520,
        height=240,
        margin=8,
        margin_right=20,
        style=Style(label_font_size=_FONT_SIZE, major_label_font_size=_FONT_SIZE),
        css=[],
        js=[],
        no_prefix=True,
        disable_xml_declaration=True,
        show_legend=False,
        truncate_label=-1,
        range=(y_ticks[0], y_ticks[-1]),
        xrange=(0, right),
        y_labels=[{"value": tick, "label": _label(tick)} for tick in y_ticks],
        x_labels=[{"value": tick, "label": _label(tick)} for tick in x_ticks if tick <= right],
    )
    for line in lines:
        has_dots = line.look == "dotted" or len(line.points) == 1
        chart.add("", list(line.points), show_dots=has_dots, dots_size=3.5 if len(line.points) < 40 else 1.5)
    chart.add_xml_filter(lambda root: _bare(root, lines))
    return re.sub(r"(\.\d)\d{4,}(?=[ \"])", r"\1", chart.render(is_unicode=True))


def _ticks(low: float, high: float, least_step: float) -> list[float]:
    """Round numbers, from at or below `low` to at or above `high`."""
    span = max(high - low, abs(high) * 1e-3) or 1
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = max(least_step, next(power * each for each in (1, 2, 5, 10) if power * each * 6 >= span))
    first = math.floor(low / step)
    return [step * each for each in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _label(value: float) -> str:
    return f"{value:,.0f}" if 10_000 <= abs(value) < 10**9 else f"{value:,.5g}"


def _bare(root: Any, lines: list[Line]) -> Any:
    del root.attrib["id"]
    for parent in list(root.iter()):
        for node in list(parent):
            classes = node.get("class", "") if isinstance(node.tag, str) else ""
            if node.tag not in ("g", "path", "text", "circle") or "tooltip-overlay" in classes:
                parent.remove(node)
            elif series := re.match(r"series serie-(\d+)", classes):
                line = lines[int(series[1])]
                node.set("class", f"series colour-{line.colour % 8} {line.look}")
    return root
