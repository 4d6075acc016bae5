"""A run on a terminal: a live bar, or plain lines in a log, and then the result."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from snugtune.cli.evaluation_view import show_evaluation
from snugtune.cli.plan_view import show_plan
from snugtune.cli.text import finding_text, plain
from snugtune.reports.progress import Tracker
from snugtune.spec.results import Event, TrainResult
from snugtune.spec.units import format_duration, format_size

_SECONDS_BETWEEN_LINES = 10


class RunDisplay:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._tracker = Tracker()
        self._printed = time.monotonic()
        self._bar = Progress(
            BarColumn(bar_width=None), TextColumn("{task.description}"), console=console, expand=True
        )
        self._task = self._bar.add_task("", total=1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_bar()

    def __call__(self, event: Event) -> None:
        has_moved = self._tracker.hear(event)
        if event.stage:
            self._stop_bar()
            self._printed = time.monotonic()
            self._console.print(plain(event.stage, "dim"))
        elif event.finding:
            self._console.print(finding_text(event.finding))
        elif event.plan:
            show_plan(self._console, event.plan)
        elif has_moved:
            self._advance(event)

    def _advance(self, event: Event) -> None:
        share, line = self._tracker.share, "  ".join(self._tracker.figures)
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._bar.update(self._task, completed=share, description=line)
            self._bar.start()
        elif time.monotonic() - self._printed > _SECONDS_BETWEEN_LINES or (
            event.kind == "step" and (event.step == 1 or share == 1)
        ):
            self._printed = time.monotonic()
            self._console.print(line)

    def _stop_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def show_result(console: Console, result: TrainResult) -> None:
    if result.eval:
        show_evaluation(console, result.eval)
    plan = result.plan
    predicted_time = f" (predicted {format_duration(plan.seconds)})" if plan.seconds else ""
    predicted_peak = f" (predicted {format_size(plan.peak_bytes)})" if plan.peak_bytes else ""
    if result.reference_seconds:
        console.print(f"Scoring with the starting model took {format_duration(result.reference_seconds)}.")
    console.print(
        f"Measured: {result.steps:,} steps in {format_duration(result.train_seconds)}{predicted_time}, "
        f"{result.tokens / result.train_seconds:,.0f} tokens/s, "
        f"peak memory {format_size(result.peak_bytes)}{predicted_peak}."
    )
    console.print(
        plain(f"The run is in {result.out}, with report.html, and the tuned model in its folder `model`.")
    )
