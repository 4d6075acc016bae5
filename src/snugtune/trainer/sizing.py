"""Sizing a run for `--time`: how many steps it starts out for, and how many rows its evaluation answers."""

import bisect
import math
import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from snugtune.data.prepare import Prepared
from snugtune.data.prompting import answer_lengths, answer_limit
from snugtune.data.schedule import Schedule
from snugtune.inference.evaluation.evaluator import usual_answer_count
from snugtune.inference.evaluation.verdict import FEWEST_ROWS
from snugtune.inference.serving.footprint import Demand
from snugtune.inference.serving.planning import Deployment, plan_serving
from snugtune.planner.planning import make_plan
from snugtune.planner.problem import Problem
from snugtune.planner.workload import Workload
from snugtune.spec.clock import elapsed_seconds
from snugtune.spec.findings import Finding
from snugtune.spec.job import MOST_STEPS, Job
from snugtune.spec.plan import Plan
from snugtune.spec.setup import DTYPE_BYTES
from snugtune.spec.units import format_duration
from snugtune.trainer.feeds.preferences import STRETCH
from snugtune.trainer.pacing import Deadline

# Answers get at most these shares of the time: for rows that were split off, and for those of --eval-data.
_ANSWERING_SHARES = {False: 0.1, True: 0.35}
# For the tokenizer, the scores and the report.
_SAVING_SECONDS, _SCORING_SECONDS = 1.0, 3.0
# The setup is searched for again if the run is so many times longer or shorter, and has the time for that.
_OTHER_LENGTH, _LEAST_SECONDS_TO_PLAN_TWICE = 3, 600
_MANY_EPOCHS = 10


class Sized(NamedTuple):
    problem: Problem
    plan: Plan
    answers: int | None
    deadline: Deadline | None = None


def sized_to_time(
    problem: Problem,
    plan: Plan,
    data: Prepared | None,
    answers: int | None,
    spent_seconds: float | None = None,
    runs: float = 1.0,
) -> Sized:
    """A run that has `spent_seconds` behind it keeps its steps. A sweep shares the time among so many `runs`."""
    job = problem.job
    if job.time is None or not plan.fits:
        return Sized(problem, plan, answers)
    answers, ending = _ending(problem, plan, data, answers)
    left = job.time - elapsed_seconds(spent_seconds or 0)
    most = MOST_STEPS
    if job.epochs or job.max_steps:
        most = Schedule.of(job.model_copy(update={"time": None}), problem.workload.schedule.examples).steps
    if spent_seconds is None:
        training = (left - ending - _loading_seconds(problem)) / runs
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
    return Sized(problem, plan, answers, deadline)


def as_it_went(job: Job, resized: dict[int, int]) -> Job:
    """The job that takes the very steps of a timed run again, with no clock."""
    if job.time is None or not resized:
        return job
    steps = resized[max(resized)]
    return job.model_copy(update={"time": None, "epochs": None, "max_steps": steps, "resized": resized})


def _step_seconds(plan: Plan) -> float:
    # A model that cannot be traced has no prediction, and its first step corrects this one.
    return plan.seconds / plan.steps if plan.seconds else 10.0


def _loading_seconds(problem: Problem) -> float:
    return problem.source.parameter_count * DTYPE_BYTES[problem.source.saved_dtype] / problem.rates.disk_bytes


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


def _ending(
    problem: Problem, plan: Plan, data: Prepared | None, answers: int | None
) -> tuple[int | None, float]:
    """How many rows to answer, and the seconds from the last step to the end of the command."""
    job, sizes = problem.job, problem.workload.held_out
    saving = _SAVING_SECONDS + (plan.disk_bytes or 0) / problem.rates.disk_bytes
    if sizes is None:
        return answers, saving
    scoring = saving + _SCORING_SECONDS + _loading_seconds(problem) * (1 if job.method == "lora" else 2)
    # Both models pass the rows forward, which is a third of training on them.
    scoring += 2 / 3 * int(sizes[:, 0].sum()) / (plan.tokens_per_second or math.inf)
    if data is None or data.held_out is None or answers == 0 or not data.is_chat or plan.seconds is None:
        return answers, scoring

    mean_answer = float(np.mean(answer_lengths(data.held_out)))
    prompts, limit = sizes[:, 0] - sizes[:, 2], max(answer_limit(data.train), answer_limit(data.held_out))
    serving = plan_serving(
        problem.source,
        job.model_copy(update={"quantize": plan.setup.quantize, "adapter": None}),
        problem.new_token_ids,
        Demand(sizes, prompts, limit),
        Deployment((plan.hardware,), problem.rates, {}, plan.setup.storage),
    )

    def answering(count: int) -> float:
        chosen = prompts[np.arange(count) * len(prompts) // max(1, count)]
        return 2 * serving.answering_seconds(chosen, round(count * mean_answer), limit, 1) if count else 0.0

    if answers is None:
        is_named = job.eval_data is not None
        usual = min(len(prompts), usual_answer_count(len(prompts), mean_answer, is_named))
        allowed = _ANSWERING_SHARES[is_named] * (job.time or 0)
        answers = bisect.bisect_right(range(usual + 1), allowed, key=answering) - 1
        answers = answers if answers >= min(FEWEST_ROWS, usual) else 0
    return answers, scoring + answering(min(answers, len(prompts)))


def _explained(plan: Plan, problem: Problem, ending: float, most: int, is_late: bool) -> Plan:
    schedule, given = problem.workload.schedule, format_duration(problem.job.time or 0)
    epochs = plan.steps / math.ceil(schedule.examples / schedule.batch_size)
    reason = (
        f"{given} leave room for about {plan.steps:,} steps, or {epochs:.2g} epochs, with "
        f"{format_duration(ending)} kept for saving and evaluating. The count follows the measured pace."
    )
    if plan.steps == most:
        reason = f"The {plan.steps:,} steps that the job allows are predicted to fit into {given}."
    findings = []
    if is_late:
        message = (
            f"--time gives {given}, and one step with the loading, saving and evaluating around it is "
            "predicted to take longer than what is left of that. The run takes a step all the same."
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
