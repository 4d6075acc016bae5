"""The `doctor` command."""

from typing import Annotated, Any

import typer

import snugtune
from snugtune.cli.options import DATA, MACHINE, OTHER_MACHINE, Flag, Json, with_flags
from snugtune.cli.streams import open_console, stdout_kept_clean
from snugtune.spec.errors import SnugtuneError

_SHARED = ("tokenizer", "prompt", "response", "max_target_length", "memory", "ram", "os")
_FLAGS = [
    Flag("gpu", str, "The card that the script runs on, such as A100-40GB or 8xV100-32GB.", "NAME"),
    Flag("model", str, "The model, or a folder with its config.json, in place of the script's.", "NAME"),
    Flag("data", str, "The training data, for its lengths and its size.", "FILE"),
    Flag("max_length", int, "Most tokens in an example, or in an encoder-decoder's source."),
    Flag("examples", int, "How many training examples there are."),
    Flag("processes", int, "How many processes the launcher starts."),
    *(flag for flag in (*DATA, *MACHINE, *OTHER_MACHINE) if flag.name in _SHARED),
    Flag(
        "emit", str, "Write the job for snugtune to this new file, and list what it leaves out.", "JOB.yaml"
    ),
]


@with_flags(_FLAGS)
def doctor(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Scripts, notebooks, launch commands, configs and logs."),
    ],
    json: Json = False,
    **options: Any,
) -> None:
    """Why a training script is slow, out of memory or NaN. It is read, and never run."""
    from snugtune.cli.doctor_view import show_diagnosis

    with stdout_kept_clean():
        result = snugtune.diagnose(*files, **options)
    print(result.model_dump_json()) if json else show_diagnosis(open_console(), result, options["emit"])
    if any(finding.severity == "error" for finding in result.findings):
        raise typer.Exit(SnugtuneError.exit_code)
