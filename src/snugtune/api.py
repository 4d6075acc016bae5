"""One function for each command. Options are the flags' names, with underscores."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snugtune.data.prepare import prepare
from snugtune.data.reading.rows import write_rows
from snugtune.data.tokens.limits import check_limits
from snugtune.models.hub import quiet_libraries
from snugtune.models.source import ModelSource
from snugtune.planner import detect
from snugtune.planner.catalogue import catalogue
from snugtune.planner.defaults import with_model_defaults
from snugtune.planner.explain import why_nothing_fits
from snugtune.planner.planning import make_plan, plan_blind, plan_longest
from snugtune.planner.pricing import UntraceableError
from snugtune.planner.recorder import forget_operations
from snugtune.planner.stating import state_problems
from snugtune.spec.data_report import DataReport
from snugtune.spec.errors import DoesNotFitError, InputError
from snugtune.spec.hardware import Gpu, Hardware
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine
from snugtune.spec.plan import Plan
from snugtune.spec.request import Request, job_file_text
from snugtune.spec.results import Event, TrainResult
from snugtune.trainer.folder import RunFolder
from snugtune.trainer.run import Reporter, run

Name = str | os.PathLike[str]


def train(
    model: Name, data: Any = None, *, on_event: Callable[[Event], None] | None = None, **options: Any
) -> TrainResult:
    """Plan, train, compare with the base model, and write a run folder.

    `model` is a hub name, a folder or a job file. `data` and `eval_data` are each a path, a hub name, a list
    of dicts, a DataFrame or a `Dataset`. Nothing is printed: `on_event` hears of progress and findings.
    """
    with quiet_libraries(), _rows_as_files({"data": data, **options}) as (options, given_files):
        request = Request.of(model, options)
        if request.machine.gpu:
            raise InputError(
                "--gpu names another machine, which can be planned for but not trained on.", "Leave it out."
            )
        folder = RunFolder(request.out, request.job.model)
        emit = Reporter(folder, on_event)
        job, source = _open_model(request.job)
        emit("stage", stage="Reading the data")
        prepared = prepare(job, source.facts)
        emit("stage", stage=f"Planning for {len(prepared.train):,} examples: {prepared.report.shape}")
        (problem,) = state_problems(job, request.machine, source, prepared)
        try:
            chosen = make_plan(problem, request.earlier_setup)
        except UntraceableError as error:
            if problem.has_fast_path:
                raise
            chosen = plan_blind(problem, error.message)
        forget_operations()
        emit("plan", plan=chosen)
        for finding in (*prepared.report.findings, *chosen.findings):
            emit("finding", finding=finding)
        if not chosen.fits:
            raise DoesNotFitError(*why_nothing_fits(chosen))

        def start() -> None:
            # Rows given in memory are kept with the run, so that its job file can reproduce it.
            kept = {
                key: folder.path.absolute() / "given-data" / path.name for key, path in given_files.items()
            }
            resolved = problem.job.model_copy(update={key: str(path) for key, path in kept.items()})
            folder.open(
                job_file_text(resolved, request.machine, chosen.setup), chosen.model_dump_json(indent=2)
            )
            for key, path in kept.items():
                path.parent.mkdir(exist_ok=True)
                shutil.copyfile(given_files[key], path)

        return run(problem, chosen, prepared, folder, start, emit)


def plan(
    model: Name, data: Any = None, *, examples: int | None = None, longest: bool = False, **options: Any
) -> Plan:
    """What fits, how fast, and why, from the model's config alone. If nothing fits, `fits` is false.

    With no data, there are `examples` examples, each as long as the length limits.
    """
    with quiet_libraries(), _rows_as_files({"data": data, **options}) as (options, _):
        request = Request.of(model, options)
        if request.job.data is not None and examples is not None:
            raise InputError("--examples stands in for data, and data was given.", "Leave one out.")
        job, source = _open_model(request.job)
        prepared = prepare(job, source.facts) if job.data is not None else None
        plans = []
        for problem in state_problems(job, request.machine, source, prepared, examples):
            made = plan_longest(problem) if longest else make_plan(problem, request.earlier_setup)
            of_limits = check_limits(
                problem.job.model_copy(update={"max_length": made.max_length}), source.facts
            )
            findings = dict.fromkeys(
                (*(prepared.report.findings if prepared else ()), *of_limits, *made.findings)
            )
            plans.append(made.model_copy(update={"findings": tuple(findings)}))
        forget_operations()
        return plans[0].model_copy(update={"comparison": tuple(plans)}) if len(plans) > 1 else plans[0]


def inspect_data(model: Name, data: Any = None, *, show: int = 0, **options: Any) -> DataReport:
    """What would be trained on, with the first `show` examples decoded."""
    with quiet_libraries(), _rows_as_files({"data": data, **options}) as (options, _):
        if show < 0:
            raise InputError(f"--show is {show}.", "Give the number of examples to show, or 0.")
        job = Request.of(model, options).job
        return prepare(job, ModelSource.open(job).facts, show=show).report


def hardware() -> Hardware:
    """The device that a run would use, and how much of it is free."""
    with quiet_libraries():
        return detect.detect(Machine())


def gpus() -> list[Gpu]:
    """The cards that `plan` knows by name."""
    return catalogue()


def _open_model(job: Job) -> tuple[Job, ModelSource]:
    source = ModelSource.open(job)
    return with_model_defaults(job, source), source


@contextmanager
def _rows_as_files(options: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Path]]]:
    keys = [
        key for key in ("data", "eval_data") if not isinstance(options.get(key), str | os.PathLike | None)
    ]
    if not keys:
        yield options, {}
        return
    with tempfile.TemporaryDirectory(prefix="snugtune-") as folder:
        files = {key: Path(folder) / f"{key}.jsonl" for key in keys}
        for key, path in files.items():
            write_rows(options[key], path)
        yield options | files, files
