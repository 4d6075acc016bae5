"""The program: its commands, and how an error ends it."""

import atexit
import gc
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import snugtune
from snugtune.cli.commands import doctor, planning, sweeping, training, using, watching
from snugtune.cli.restart import restart_to_train_on_cpu
from snugtune.cli.streams import open_console
from snugtune.spec.collector import own_the_process
from snugtune.spec.errors import InputError, SnugtuneError


def _setting(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """An unknown flag that another library has gets the name that it has here."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            # typer does not export the class of this error.
            if flag := getattr(error, "option_name", None):
                from snugtune.spec.other_names import hint_for

                params = self.commands[ctx.invoked_subcommand].params
                known = [_setting(each) for param in params for each in param.opts if each.startswith("--")]
                # One of ours that lacks its value, or is spelled with underscores, is best left to typer.
                if _setting(flag) not in known and (hint := hint_for(_setting(flag), known, as_flag=True)):
                    raise InputError(f"There is no such flag: {flag}.", hint.strip()) from None
            raise


# Plain help, since Rich would take longer to import than everything else together.
app = typer.Typer(
    cls=_Commands,
    rich_markup_mode=None,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

app.command()(training.train)
app.command()(sweeping.sweep)
app.command()(planning.plan)
app.command()(planning.data)
app.command("eval")(using.evaluate)
app.command()(using.generate)
app.command()(using.export)
app.command()(doctor.doctor)
app.command()(watching.report)
app.command(context_settings=watching.WATCH_SETTINGS)(watching.watch)
app.command()(planning.hardware)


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


def main() -> None:
    restart_to_train_on_cpu()
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if hasattr(stream, "reconfigure"):
            # JSON is UTF-8, whatever a Windows pipe's code page is.
            stream.reconfigure(errors=errors, encoding="utf-8" if "--json" in sys.argv else None)
    # Threads that spin while they wait make a step ten times slower when another program wants a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    # Python would look through all of torch's objects for cycles on its way out, which takes over a second.
    atexit.register(gc.freeze)
    own_the_process()
    try:
        app(prog_name="snugtune")
    except SnugtuneError as error:
        from snugtune.cli.text import plain

        console = open_console(stderr=True)
        console.print(plain("error: ", "bold red") + plain(str(error)), soft_wrap=True)
        sys.exit(error.exit_code)
