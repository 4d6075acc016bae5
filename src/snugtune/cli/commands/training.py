"""The `train` command."""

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
from snugtune.spec.torchrun import is_follower


@with_flags([*JOB_FLAGS, ANSWERS, METRIC, *SAVING, TRACK])
def train(
    model: Model,
    data: Data = None,
    more_data: MoreData = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one in runs/.")
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Plan, train, compare with the base model, and write a run folder."""
    from snugtune.cli.run_view import RunDisplay, show_result

    options = checked(model, options | {"data": sources_of(data, more_data), "out": out})
    if not is_follower():
        say_at_once(f"Preparing to train {model}")
    with clock_running(), stdout_kept_clean(), RunDisplay(open_console(stderr=True)) as display:
        result = snugtune.train(model, on_event=display, **options)
    if not is_follower():
        print(result.model_dump_json()) if json else show_result(open_console(), result)
