"""Watching any command, and reporting on runs."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

from snugtune.monitor.watching import watch_command
from snugtune.spec.errors import InputError
from snugtune.spec.options import Name, as_name, flattened
from snugtune.spec.readings import WatchResult
from snugtune.spec.results import Event, ReportResult


def watch(
    command: Sequence[Name],
    *,
    stdout: int | IO[Any] | None = None,
    on_event: Callable[[Event], None] | None = None,
) -> WatchResult:
    """Run a program with its arguments, and measure it with all the processes that it starts.

    `stdout` is where its output goes, as a file or a descriptor. `on_event` hears of readings and findings.
    """
    if isinstance(command, str | os.PathLike) or not command:
        raise InputError(
            "The command must be a list of a program and its arguments.",
            'Write it as ["python", "train.py"].',
        )
    return watch_command([os.fspath(word) for word in command], stdout, on_event)


def report(run: Name | Sequence[Name], *others: Name, out: Name | None = None) -> ReportResult:
    """Write one HTML page on a run, finished or not, or on several overlaid.

    By default it is the run's `report.html`, or for several `comparison.html` in the working folder.
    """
    # Imported here, so that `watch` starts its command without waiting for the plotting library.
    from snugtune.reports.page import write_page
    from snugtune.reports.record import differences, read_run

    folders = [Path(as_name(each, "run")) for each in flattened((run, *others))]
    if not folders:
        raise InputError(
            "The list of runs is empty.", "Give the folder of a run, or the result of snugtune.train."
        )
    are_several = len(folders) > 1
    names = [Path(os.path.abspath(folder)).name for folder in folders]  # noqa: PTH100
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    runs = [read_run(folder, name) for folder, name in zip(folders, names, strict=True)]
    path = Path(out) if out is not None else Path() if are_several else folders[0]
    if os.path.isdir(path) or not path.suffix:  # noqa: PTH112
        path /= "comparison.html" if are_several else "report.html"
    write_page(runs, path)
    return ReportResult(out=str(path), differences=differences(runs))
