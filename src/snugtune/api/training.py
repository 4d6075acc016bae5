"""Training."""

import shutil
from collections.abc import Callable
from typing import Any

from snugtune.api.inputs import Name, open_model, rows_as_files
from snugtune.data.prepare import prepare
from snugtune.models.hub import quiet_libraries
from snugtune.planner.explain import why_nothing_fits
from snugtune.planner.planning import make_plan, plan_blind
from snugtune.planner.pricing import UntraceableError
from snugtune.planner.recorder import forget_operations
from snugtune.planner.stating import state_problems
from snugtune.spec.errors import DoesNotFitError, InputError
from snugtune.spec.request import Request, job_file_text
from snugtune.spec.results import Event, TrainResult
from snugtune.trainer.folder import RunFolder
from snugtune.trainer.reporter import Reporter
from snugtune.trainer.run import run


def train(
    model: Name, data: Any = None, *, on_event: Callable[[Event], None] | None = None, **options: Any
) -> TrainResult:
    """Plan, train, compare with the base model, and write a run folder.

    `model` is a hub name, a folder or a job file. `data` and `eval_data` are each a path, a hub name, a list
    of dicts, a DataFrame or a `Dataset`. Nothing is printed: `on_event` hears of progress and findings.
    """
    with quiet_libraries(), rows_as_files({"data": data, **options}) as (options, given_files):
        request = Request.of(model, options)
        if request.machine.gpu:
            raise InputError(
                "--gpu names another machine, which can be planned for but not trained on.", "Leave it out."
            )
        folder = RunFolder(request.out, request.job.model)
        emit = Reporter(folder, on_event)
        job, source = open_model(request.job)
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
