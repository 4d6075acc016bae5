"""Sizing a run for `--time`: how many steps it starts out for."""

import math
import time
from dataclasses import replace
from typing import NamedTuple

from snugtune.data.prepare import Prepared
from snugtune.data.schedule import Schedule
from snugtune.planner.planning import make_plan
from snugtune.planner.problem import Problem
from snugtune.planner.workload import Workload
from snugtune.spec.clock import elapsed_seconds
from snugtune.spec.findings import Finding
from snugtune.spec.job import MOST_STEPS, Job
from snugtune.spec.plan import Plan
from snugtune.spec.request import Request
from snugtune.spec.units import format_duration
from snugtune.trainer.ending import loading_seconds, plan_ending
from snugtune.trainer.feeds.preferences import STRETCH
from snugtune.trainer.pacing import Deadline

# The search is repeated if the run is this many times longer or shorter than first planned, and lasts this long.
_OTHER_LENGTH, _LEAST_SECONDS_TO_PLAN_TWICE = 3, 600
_MANY_EPOCHS = 10


class Sized(NamedTuple):
    problem: Problem
    plan: Plan
    answers: int | None
    deadline: Deadline | None = None
    # How many held-out rows there is time to score. None for all.
    rows: int | None = None


def sized_to_time(
    problem: Problem,
    plan: Plan,
    data: Prepared | None,
    request: Request,
    spent_seconds: float | None = None,
    runs: float = 1.0,
) -> Sized:
    """A run that has `spent_seconds` behind it keeps its steps. A sweep shares the time among so many `runs`."""
    job = problem.job
    if job.time is None or not plan.fits:
        return Sized(problem, plan, request.answers)
    ending, answers, rows = plan_ending(problem, plan, data, request.answers, bool(request.metric))
    left = job.time - elapsed_seconds(spent_seconds or 0)
    most = MOST_STEPS
    if job.epochs or job.max_steps:
        most = Schedule.of(job.model_copy(update={"time": None}), problem.workload.schedule.examples).steps
    if spent_seconds is None:
        training = (left - ending - loading_seconds(problem)) / runs
        if plan.seconds and plan.reference_seconds:
            # Each step of the first epoch has its rows scored beforehand.
            schedule = problem.workload.schedule
            epoch = math.ceil(schedule.examples / schedule.batch_size)
            scoring = plan.reference_seconds / min(plan.steps, epoch)
            training -= scoring * min(epoch, STRETCH * training / (_step_seconds(plan) + STRETCH * scoring))
        problem, plan = _with_steps_for(training, most, problem, plan)
        plan = _explained(plan, problem, ending, most, is_late=training < _step_seconds(plan))
    deadline = Deadline(
        seconds=job.time,
        ends_at=time.monotonic() + job.time - elapsed_seconds(spent_seconds or 0),
        step_seconds=_step_seconds(plan),
        ending_seconds=ending,
        most_steps=most,
    )
    return Sized(problem, plan, answers, deadline, rows)


def as_it_went(job: Job, resized: dict[int, int]) -> Job:
    """The job that takes the very steps of a timed run again, with no clock."""
    if job.time is None or not resized:
        return job
    steps = resized[max(resized)]
    return job.model_copy(update={"time": None, "epochs": None, "max_steps": steps, "resized": resized})


def _step_seconds(plan: Plan) -> float:
    # A model that cannot be traced has no prediction, and its first step corrects this one.
    return plan.seconds / plan.steps if plan.seconds else 10.0


def _with_steps_for(seconds: float, most: int, problem: Problem, plan: Plan) -> tuple[Problem, Plan]:
    def sized(plan: Plan) -> Problem:
        steps = min(max(1, int(seconds / _step_seconds(plan))), most)
        old = problem.workload
        workload = Workload(
            old.sizes, replace(old.schedule, steps=steps), old.held_out, old.processes, old.shared_prefix
        )
        return replace(problem, job=problem.job.model_copy(update={"resized": {0: steps}}), workload=workload)

    ratio = sized(plan).workload.schedule.steps / plan.steps
    if plan.seconds and max(ratio, 1 / ratio) > _OTHER_LENGTH and seconds > _LEAST_SECONDS_TO_PLAN_TWICE:
        plan = again if (again := make_plan(sized(plan))).fits else plan
    workload = (problem := sized(plan)).workload
    ratio = workload.schedule.steps / plan.steps
    changes = {
        "steps": workload.schedule.steps,
        "tokens": workload.tokens,
        "seconds": plan.seconds and ratio * plan.seconds,
        "seconds_range": plan.seconds_range and tuple(ratio * each for each in plan.seconds_range),
    }
    return problem, plan.model_copy(update=changes)


def _explained(plan: Plan, problem: Problem, ending: float, most: int, is_late: bool) -> Plan:
    schedule, given = problem.workload.schedule, format_duration(problem.job.time or 0)
    epochs = plan.steps / math.ceil(schedule.examples / schedule.batch_size)
    reason = (
        f"About {plan.steps:,} steps, or {epochs:{'.2g' if epochs < 10 else ',.0f'}} epochs, fit into {given}, with "
        f"{format_duration(ending)} kept for saving and evaluating. The run adjusts that count to its measured pace."
    )
    if plan.steps == most:
        reason = f"The {plan.steps:,} steps that the job allows are predicted to fit into {given}."
    findings = []
    if is_late:
        message = (
            f"--time is {given}, which is predicted to be too short to load the model, take one step, "
            "save and evaluate. The run still takes one step, and may end late."
        )
        fix = "Give more time, or add --no-eval."
        findings.append(Finding(code="time-too-short", severity="warning", message=message, fix=fix))
    elif epochs > _MANY_EPOCHS and plan.steps < most:
        message = (
            f"Filling {given} takes about {epochs:,.0f} epochs, so the model may learn the rows by heart."
        )
        fix = "Add --epochs 3 to end sooner, or train on more data."
        findings.append(Finding(code="time-repeats-data", severity="note", message=message, fix=fix))
    return plan.model_copy(
        update={"reasons": (reason, *plan.reasons), "findings": (*plan.findings, *findings)}
    )
