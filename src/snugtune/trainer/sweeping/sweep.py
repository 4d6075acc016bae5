"""A sweep from its request to its report, and `--lr auto`, which is a sweep inside a run folder."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugtune.models.adapter import starting_source
from snugtune.planner.defaults import rates_to_try
from snugtune.reports.record import read_run
from snugtune.spec.clock import clock_running
from snugtune.spec.errors import InputError, StoppedError
from snugtune.spec.findings import Finding
from snugtune.spec.folder_lock import locked
from snugtune.spec.request import Request
from snugtune.spec.results import Emit, Event, TrainResult
from snugtune.spec.sweep import LEDGER_FILE, SweepResult, Tries, grid_of, settings_text
from snugtune.spec.torchrun import torchrun_place
from snugtune.trainer.continuing import open_model
from snugtune.trainer.folder import RunFolder
from snugtune.trainer.signals import unwinding_on_sigterm
from snugtune.trainer.sweeping.judging import trials_of, verdict_text
from snugtune.trainer.sweeping.ledger import Ledger, trial_folder
from snugtune.trainer.sweeping.racing import race
from snugtune.trainer.training import carry_out

_GO_ON = "The same command with --resume goes on from what was saved."
# Gives the command's request with these settings on top.
RequestWith = Callable[[dict[str, Any]], Request]
OnEvent = Callable[[Event], None] | None


def sweep(request_with: RequestWith, tries: Tries, files: dict[str, Path], on_event: OnEvent) -> SweepResult:
    request = request_with({})
    # The default name is a run's.
    folder = RunFolder(request.out, request.job.model, request.saving.resume).path
    return _sweep_in(folder, None, request_with, tries, files, on_event)


def train_finding_lr(request_with: RequestWith, files: dict[str, Path], on_event: OnEvent) -> TrainResult:
    """The winner becomes the run, and the other trials stay in its folder `sweep`."""
    request = request_with({})
    with (run := RunFolder(request.out, request.job.model, request.saving.resume)).claimed():
        if run.holds_run and not (run.path / "sweep" / LEDGER_FILE).exists():
            raise InputError(f"The run in {run.path} did not begin with --lr auto.", "Leave that out.")
    return _sweep_in(run.path / "sweep", run.path, request_with, {}, files, on_event).run


def _sweep_in(
    folder: Path,
    home: Path | None,
    request_with: RequestWith,
    tries: Tries,
    files: dict[str, Path],
    on_event: OnEvent,
) -> SweepResult:
    """The winner moves to `home`, if there is one."""
    if torchrun_place():
        raise InputError("A sweep starts its own processes.", "Leave out torchrun, and give --processes.")

    if request_with({}).job.objective == "grpo":
        raise InputError(
            "A sweep and --lr auto choose by the loss on rows that are set aside, and GRPO has no such loss.",
            "Train once with each setting, and compare the runs with `snugtune report`.",
        )

    def emit(kind: Any, **fields: Any) -> None:
        if on_event:
            on_event(Event(kind=kind, time=time.time(), **fields))

    request = request_with({})
    begun = trial_folder(folder, 0) / "job.yaml"
    if request.saving.resume and not request.job.revision and begun.is_file():
        request = request_with({"revision": Request.of(begun, {}).job.revision})
    try:
        with clock_running(), _claimed(folder), unwinding_on_sigterm():
            job, source = open_model(request.job, checks_base=True)
            grid = grid_of(({"lr": rates_to_try(job)} if request.finds_lr else {}) | tries)
            ledger = Ledger.of(folder, grid, request.saving.resume)
            with clock_running(earlier_seconds=ledger.spent_seconds):
                if ledger.winner is None:
                    sources = {job.dropout: source} | {
                        rate: starting_source(job.model_copy(update={"dropout": rate}))
                        for rate in tries.get("dropout", ())
                    }
                    race(ledger, list(map(request_with, grid)), sources, files, folder, emit)
                assert ledger.winner is not None
                out, best = home or trial_folder(folder, ledger.winner), grid[ledger.winner]
                if home:
                    _move(trial_folder(folder, ledger.winner), home)
                emit("stage", phase="resuming", stage=f"{settings_text(best)} has won, and finishes its run")
                winner = request_with(best)
                saving = winner.saving.model_copy(update={"resume": True})
                trained = carry_out(replace(winner, out=str(out), saving=saving), files, on_event)
            trials = trials_of(ledger, folder, out)
            result = SweepResult(
                trials=trials,
                best=best,
                out=str(out),
                rows=ledger.rows,
                verdict_text=verdict_text(trials, ledger.rows),
                report=str(folder / "report.html"),
                run=trained,
            )
            _write_report(result, emit)
            return result
    except StoppedError as error:
        raise StoppedError(error.message, _GO_ON, error.exit_code - 128) from None


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    with ExitStack() as held:
        try:
            held.enter_context(locked(folder, f"Another sweep or run is using {folder}."))
        except OSError as error:
            raise InputError(f"{folder} cannot be made: {error.strerror}.", "Give another --out.") from error
        yield


def _move(trial: Path, home: Path) -> None:
    """The job file goes first, since it marks the folder as a run. After a kill, the rest follows."""
    for name in ("job.yaml", "plan.json", "events.jsonl", "checkpoints"):
        if (trial / name).exists() and not (home / name).exists():
            (trial / name).rename(home / name)
    with suppress(OSError):
        trial.rmdir()


def _write_report(result: SweepResult, emit: Emit) -> None:
    from snugtune.reports.page import write_page

    order = sorted(result.trials, key=lambda each: not each.is_best)
    try:
        runs = [read_run(Path(each.out), settings_text(each.settings)) for each in order]
        write_page(runs, Path(result.report), result)
    except InputError as error:
        message = f"The sweep's report was not written. {error.message}"
        emit("finding", finding=Finding(code="report-failed", severity="warning", message=message))
