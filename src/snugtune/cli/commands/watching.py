"""The `watch` and `report` commands."""

from typing import Annotated

import typer

import snugtune
from snugtune.cli.options import Json
from snugtune.cli.streams import open_console

# Flags after the program's name are the program's.
WATCH_SETTINGS = {"allow_interspersed_args": False}
_STANDARD_ERROR = 2


def watch(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Any program, with its arguments.")
    ],
    json: Json = False,
) -> None:
    """Run any command, measure all its processes, and say what slows it down."""
    from snugtune.cli.watch_view import show_event, show_watch_result

    # Standard output is the command's own, so that it can be piped as usual.
    console = open_console(stderr=True)
    result = snugtune.watch(
        command, stdout=_STANDARD_ERROR if json else None, on_event=lambda event: show_event(console, event)
    )
    print(result.model_dump_json()) if json else show_watch_result(console, result)
    raise typer.Exit(result.exit_code)


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    out: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="The page, or its folder. Default: RUN/report.html; comparison.html for several.",
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Write one HTML page on a run. Several runs are overlaid."""
    from snugtune.cli.watch_view import show_report_result

    result = snugtune.report(*runs, out=out)
    print(result.model_dump_json()) if json else show_report_result(open_console(), runs, result)
