"""The `sweep` command."""

from typing import Annotated, Any

import typer

import snugtune
from snugtune.cli.options import (
    ANSWERS,
    JOB_FLAGS,
    METRIC,
    SAVING,
    TRACK,
    Data,
    Json,
    Model,
    MoreData,
    checked,
    sources_of,
    with_flags,
)
from snugtune.cli.streams import open_console, say_at_once, stdout_kept_clean
from snugtune.spec.clock import clock_running

_TRY_HELP = "A setting and its values, such as lr=1e-4,1e-3. Repeat it to try every combination."


@with_flags([*JOB_FLAGS, METRIC, ANSWERS, *SAVING, TRACK])
def sweep(
    model: Model,
    data: Data = None,
    tries: Annotated[list[str] | None, typer.Option("--try", metavar="KEY=A,B", help=_TRY_HELP)] = None,
    more_data: MoreData = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="The sweep's folder. Default: a new one in runs/.")
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Try settings against each other, stop the losers early, and finish the winner's run."""
    from snugtune.cli.run_view import RunDisplay
    from snugtune.cli.sweep_view import show_sweep
    from snugtune.spec.sweep import checked_tries, grid_of

    options = checked(model, options | {"data": sources_of(data, more_data), "out": out})
    if values := checked_tries(tries, options):
        grid_of(values)
    say_at_once(f"Preparing to try settings for {model}")
    with clock_running(), stdout_kept_clean(), RunDisplay(open_console(stderr=True)) as display:
        result = snugtune.sweep(model, tries=values, on_event=display, **options)
    print(result.model_dump_json()) if json else show_sweep(open_console(), result)
