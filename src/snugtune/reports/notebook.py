"""Results and live progress as pieces of HTML for a notebook. They need no script and no widget."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from snugtune.reports.page import template
from snugtune.reports.record import Comparison
from snugtune.spec.base import Spec

# A longer curve is averaged down to this many points, since it is sent anew twice a second.
_MOST_POINTS, _WIDTH, _HEIGHT = 200, 600, 90


def result_html(result: Spec) -> str:
    """By the macro that has the name of the result's class."""
    return _shown(type(result).__name__, result)


def progress_html(view: Any) -> str:
    return _shown("Progress", view)


def _shown(macro: str, value: Any) -> str:
    return template("notebook.html.jinja").render(macro=macro, value=value, curve=_curve, compared=_compared)


def _compared(evaluation: Spec) -> Comparison:
    return Comparison.model_validate(evaluation.model_dump())


def _curve(losses: Sequence[float]) -> dict[str, Any]:
    """The points of a line in SVG, and the range that they span."""
    size = -(-len(losses) // _MOST_POINTS)
    means = [fmean(losses[start : start + size]) for start in range(0, len(losses), size)]
    low, high = min(means), max(means)
    points = (
        f"{_WIDTH * place / (len(means) - 1):.1f},{_HEIGHT * (high - mean) / (high - low or 1):.1f}"
        for place, mean in enumerate(means)
    )
    return {"points": " ".join(points), "low": low, "high": high, "width": _WIDTH, "height": _HEIGHT}
