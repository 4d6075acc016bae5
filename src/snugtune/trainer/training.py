"""A run from its request to its summary: read the data, plan, train and evaluate, or as much as is left."""

import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from snugtune.data.prepare import Prepared, prepare
from snugtune.data.rewards.reward import Reward
from snugtune.inference.evaluation.after_training import evaluate_after_training
from snugtune.inference.evaluation.metrics import load_metrics
from snugtune.models.generation_config import check_generation_config
from snugtune.planner.cost.pricing import UntraceableError
from snugtune.planner.explain import why_nothing_fits
from snugtune.planner.planning import learning_alike, make_plan, plan_blind
from snugtune.planner.problem import Problem
from snugtune.planner.search.holding import limits_that_fit
from snugtune.planner.stating import state_problems
from snugtune.planner.trace.recorder import forget_operations
from snugtune.reports.record import read_checked
from snugtune.spec.clock import clock_running
from snugtune.spec.errors import DoesNotFitError
from snugtune.spec.plan import Plan
from snugtune.spec.request import Request
from snugtune.spec.results import Emit, Event, TrainResult
from snugtune.spec.setup import Setup
from snugtune.spec.torchrun import torchrun_place
from snugtune.step.engines.zero_config import zero_config
from snugtune.trainer.continuing import open_model
from snugtune.trainer.draft import drafted
from snugtune.trainer.folder import RunFolder
from snugtune.trainer.lineage import rows_before
from snugtune.trainer.reporter import Reporter
from snugtune.trainer.resuming import ResumePoint, as_it_began, find_resume_point, stamp_of
from snugtune.trainer.run import fetch_base, run
from snugtune.trainer.signals import unwinding_on_sigterm
from snugtune.trainer.sizing import as_it_went, sized_to_time
from snugtune.trainer.state import Order

if TYPE_CHECKING:
    from snugtune.trainer.ranks.serving import Leader


def carry_out(
    request: Request, given_files: dict[str, Path], on_event: Callable[[Event], None] | None
) -> TrainResult:
    """`given_files` hold the rows that were given in memory, by the setting that names each."""

    def train_here(leader: "Leader | None") -> TrainResult:
        folder = RunFolder(request.out, request.job.model, request.saving.resume)
        with (
            clock_running(),
            folder.claimed(),
            Reporter(folder, on_event, request.track) as emit,
            unwinding_on_sigterm("The same command with --resume goes on from what was saved."),
        ):
            return _train_in(folder, request, given_files, emit, leader)

    if (place := torchrun_place()) is None:
        return train_here(None)
    from snugtune.trainer.ranks import serving

    if place.rank:
        return serving.follow(place, {key: str(path) for key, path in given_files.items()})
    return serving.Leader(place).lead(train_here)


def _train_in(
    folder: RunFolder, request: Request, given_files: dict[str, Path], emit: Reporter, leader: "Leader | None"
) -> TrainResult:
    metrics = load_metrics(request.metric)
    earlier = Request.of(folder.path / "job.yaml", {}) if folder.holds_run else None
    request = as_it_began(request, earlier) if earlier else request
    job, source = open_model(request.job, checks_base=True)
    if job.objective == "grpo":
        # So that one which is missing or cannot be loaded costs no waiting.
        Reward(job.reward)
    emit("stage", phase="reading", stage="Reading the data")
    data = prepare(job, source.facts)
    check_generation_config(source, data.stop_ids)
    seen_before, doubts = rows_before(job)
    (problem,) = state_problems(job, request.machine, source, data)
    trained, stamp = data.added_to(seen_before, problem.job), stamp_of(data)
    point = find_resume_point(folder.path, earlier, problem, stamp, emit) if earlier else ResumePoint()
    if point.result:
        return point.result
    if point.setup:
        problem = learning_alike(problem, point.setup)
    for finding in doubts if data.held_out else ():
        emit("finding", finding=finding)

    if earlier and point.finished:
        # The summary keeps the plan that trained, and the evaluation takes the machine as it is now.
        plan, state = read_checked(Plan, folder.path / "plan.json"), point.finished
        here, most_rows = plan.model_copy(update={"hardware": problem.hardware}), None
        _announce(here, data, emit)
        # Nothing more is trained, so a run that names no commit gets none now.
        as_trained = problem.job.model_copy(update={"revision": earlier.job.revision})
        _open_folder(folder, replace(request, job=as_trained), given_files, emit, plan)
    else:
        plan = planned(problem, data, point.setup if point.checkpoint else request.earlier_setup, emit)
        if limits := limits_that_fit(job, problem, plan):
            data = prepare(job := job.model_copy(update=data.settled | limits), source.facts)
            (problem,) = state_problems(job, request.machine, source, data)
            trained, stamp = data.added_to(seen_before, problem.job), stamp_of(data)
            plan = planned(problem, data, None, emit)
        problem, plan, answers, deadline, most_rows = sized_to_time(
            problem, plan, data, request, point.spent_seconds
        )
        request = replace(request, answers=answers)
        _announce(plan, data, emit)
        order = Order(
            job=problem.job,
            plan=plan,
            saving=request.saving,
            out=str(folder.path),
            data=stamp,
            base=fetch_base(problem, plan, folder.path, emit),
            start_from=point.checkpoint,
            deadline=deadline,
        )
        open_folder = partial(_open_folder, folder, replace(request, job=problem.job), given_files, emit)
        with drafted(order, source, data, trained):
            plan, state = run(order, problem, data, open_folder, emit, leader)
        here = plan
    if job.time:
        went = replace(request, job=as_it_went(problem.job, state.resized))
        _open_folder(folder, went, given_files, emit, plan)

    has_trained = point.finished is None
    evaluation = evaluate_after_training(
        folder.path, data, trained, here, problem.rates, emit, has_trained, metrics, most_rows
    )
    result = state.result(str(folder.path), plan).model_copy(
        update={
            "eval": evaluation,
            "peak_bytes": max(state.peak_bytes, (evaluation and evaluation.peak_bytes) or 0),
            "findings": tuple(emit.findings),
        }
    )
    folder.write("summary.json", result.model_dump_json(indent=2))
    emit("end")
    return result


def _open_folder(
    folder: RunFolder, request: Request, given_files: dict[str, Path], emit: Reporter, plan: Plan
) -> None:
    # Rows given in memory are kept with the run, so that its job file can reproduce it.
    kept = {key: folder.path.absolute() / "given-data" / path.name for key, path in given_files.items()}
    job = request.job.model_copy(update={key: str(path) for key, path in kept.items()})
    files = {
        "job.yaml": replace(request, job=job).text(plan.setup),
        "plan.json": plan.model_dump_json(indent=2),
    }
    if plan.setup.engine == "deepspeed":
        files["deepspeed.json"] = json.dumps(zero_config(job, plan.setup), indent=2)
    folder.open(files)
    for key, path in kept.items():
        path.parent.mkdir(exist_ok=True)
        shutil.copyfile(given_files[key], path)
    emit.begin()


def planned(problem: Problem, data: Prepared, earlier_setup: Setup | None, emit: Emit) -> Plan:
    emit("stage", phase="planning", stage=f"Planning for {len(data.train):,} examples: {data.report.shape}")
    try:
        plan = make_plan(problem, earlier_setup)
    except UntraceableError as error:
        plan = plan_blind(problem, error.message)
    forget_operations()
    return plan


def _announce(plan: Plan, data: Prepared, emit: Reporter) -> None:
    emit("plan", plan=plan)
    for finding in (*data.report.findings, *plan.findings):
        emit("finding", finding=finding)
    if not plan.fits:
        raise DoesNotFitError(*why_nothing_fits(plan))
