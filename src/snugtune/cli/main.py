"""The commands."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

import snugtune
from snugtune.cli.options import DATA, INEXACT, LEARNING, MACHINE, OTHER_MACHINE, with_flags
from snugtune.spec.errors import DoesNotFitError, InputError, SnugtuneError

if TYPE_CHECKING:
    from rich.console import Console

# Plain help, since Rich would take longer to import than everything else together.
app = typer.Typer(
    rich_markup_mode=None, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, a model's folder, or a job file.")]
Data = Annotated[str | None, typer.Argument(metavar="[DATA]", help="A file, a folder or a hub data set.")]
Json = Annotated[
    bool, typer.Option("--json", help="Print one JSON object, and nothing else, to standard output.")
]
_JOB_FLAGS = [*LEARNING, *INEXACT, *DATA, *MACHINE]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"snugtune {snugtune.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Fine-tune the biggest language model a machine can hold, as fast as it can go."""


@app.command()
@with_flags(_JOB_FLAGS)
def train(
    model: Model,
    data: Data = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one in runs/.")
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Plan, train, compare with the base model, and write a run folder."""
    from snugtune.cli.run_view import RunDisplay, show_result

    options = _checked(model, options | {"data": data, "out": out})
    with _stdout_kept_clean(), RunDisplay(_console(stderr=True)) as display:
        result = snugtune.train(model, on_event=display, **options)
    print(result.model_dump_json()) if json else show_result(_console(), result)


@app.command()
@with_flags(_JOB_FLAGS + OTHER_MACHINE)
def plan(
    model: Model,
    data: Data = None,
    examples: Annotated[
        int | None, typer.Option(help="With no DATA, how many examples there are. Default: 1,000.")
    ] = None,
    longest: Annotated[bool, typer.Option("--longest", help="Find the longest length that fits.")] = False,
    json: Json = False,
    **options: Any,
) -> None:
    """What fits, how fast, and why. Needs only the model's config.json."""
    from snugtune.cli.plan_view import show_plans

    options = _checked(model, options | {"data": data})
    with _stdout_kept_clean():
        result = snugtune.plan(model, examples=examples, longest=longest, **options)
    print(result.model_dump_json()) if json else show_plans(_console(), result, longest)
    if not any(each.fits for each in result.comparison or [result]):
        raise typer.Exit(DoesNotFitError.exit_code)


@app.command()
@with_flags(DATA)
def data(
    model: Model,
    data: Data = None,
    show: Annotated[
        int, typer.Option(metavar="N", help="Examples to show, with the trained part marked.")
    ] = 2,
    json: Json = False,
    **options: Any,
) -> None:
    """What would be trained on: counts, lengths, findings and examples."""
    from snugtune.cli.data_view import show_data_report

    options = _checked(model, options | {"data": data})
    with _stdout_kept_clean():
        report = snugtune.inspect_data(model, show=show, **options)
    print(report.model_dump_json()) if json else show_data_report(_console(), report)


@app.command()
def hardware(
    list_gpus: Annotated[bool, typer.Option("--list", help="Print the cards that --gpu knows.")] = False,
    json: Json = False,
) -> None:
    """What was detected on this machine."""
    from snugtune.cli.hardware_view import catalogue_json, show_catalogue, show_hardware

    if list_gpus:
        print(catalogue_json()) if json else show_catalogue(_console())
    else:
        found = snugtune.hardware()
        print(found.model_dump_json()) if json else show_hardware(_console(), found)


def _checked(model: str, options: dict[str, Any]) -> dict[str, Any]:
    """Refuses bad options at once, before the seconds that importing torch takes."""
    from snugtune.spec.request import Request

    pins: dict[str, str] = {}
    for pin in options.get("set") or ():
        key, equals, value = (part.strip() for part in pin.partition("="))
        key = key.replace("-", "_")
        if not equals:
            raise InputError(f"--set {pin} has no value.", "Write it as KEY=VALUE, such as --set dtype=fp32.")
        if pins.setdefault(key, value) != value:
            raise InputError(f"--set gives {key} both {pins[key]} and {value}.", "Leave one out.")
    options = options | {"set": pins or None, "gpu": options.get("gpu") or None}
    Request.of(model, options)
    return options


def _console(stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    # In a log or a pipe, a wrapped line would break a flag or a path that someone wants to copy.
    return Console(file=stream, highlight=False, markup=False, emoji=False, soft_wrap=not stream.isatty())


@contextlib.contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    with contextlib.redirect_stdout(sys.stderr):
        yield


def main() -> None:
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if hasattr(stream, "reconfigure"):
            # JSON is UTF-8, whatever a Windows pipe's code page is.
            stream.reconfigure(errors=errors, encoding="utf-8" if "--json" in sys.argv else None)
    # Threads that spin while they wait make a step ten times slower when another program wants a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    try:
        app(prog_name="snugtune")
    except SnugtuneError as error:
        from snugtune.cli.text import plain

        console = _console(stderr=True)
        console.print(plain("error: ", "bold red") + plain(str(error)), soft_wrap=True)
        sys.exit(error.exit_code)
