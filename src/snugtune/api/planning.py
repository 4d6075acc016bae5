"""Looking before training: at the plan, the data and the machine."""

from dataclasses import replace
from typing import Any

from snugtune.api.inputs import rows_as_files
from snugtune.data.prepare import Prepared, prepare
from snugtune.data.tokens.limits import check_limits
from snugtune.machine import detect
from snugtune.machine.catalogue import catalogue
from snugtune.models.hub import quiet_libraries
from snugtune.models.source import ModelSource
from snugtune.planner.planning import make_plan, plan_longest
from snugtune.planner.problem import Problem
from snugtune.planner.search.holding import limits_that_fit
from snugtune.planner.search.remedies import at_length
from snugtune.planner.stating import state_problems
from snugtune.planner.trace.recorder import forget_operations
from snugtune.spec.data_report import DataReport
from snugtune.spec.errors import InputError
from snugtune.spec.hardware import Gpu, Hardware
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine
from snugtune.spec.options import Name
from snugtune.spec.plan import Plan
from snugtune.spec.request import Request
from snugtune.trainer.continuing import from_earlier_run, open_model
from snugtune.trainer.sizing import sized_to_time


def new_plan(request: Request, examples: int | None, longest: bool, is_paced: bool) -> Plan:
    def problems(job: Job, data: Prepared | None) -> list[Problem]:
        stated = state_problems(job, request.machine, source, data, examples)
        return [replace(each, is_paced=is_paced) for each in stated]

    with quiet_libraries():
        job, source = open_model(request.job)
        prepared = prepare(job, source.facts) if job.data is not None else None
        plans = []
        for number, problem in enumerate(problems(job, prepared)):
            made = plan_longest(problem) if longest else make_plan(problem, request.earlier_setup)
            kept = prepared
            if prepared and not longest and (limits := limits_that_fit(job, problem, made)):
                kept = prepare(shorter := job.model_copy(update=limits), source.facts)
                problem = problems(shorter, kept)[number]
                made = make_plan(problem)
            if longest and job.time:
                # The steps that fit into the time are those at the length that was found.
                problem = at_length(problem, made.max_length, stretch=True)
            made = sized_to_time(problem, made, kept, request).plan
            of_limits = check_limits(
                problem.job.model_copy(update={"max_length": made.max_length}), source.facts
            )
            findings = dict.fromkeys((*(kept.report.findings if kept else ()), *of_limits, *made.findings))
            plans.append(made.model_copy(update={"findings": tuple(findings)}))
        forget_operations()
        return plans[0].model_copy(update={"comparison": tuple(plans)}) if len(plans) > 1 else plans[0]


def inspect_data(model: Name, data: Any = None, *, show: int = 0, **options: Any) -> DataReport:
    """What would be trained on, with the first `show` examples decoded."""
    with quiet_libraries(), rows_as_files({"data": data, **options}) as (options, _):
        if show < 0:
            raise InputError(f"--show cannot be {show}.", "Give the number of examples to show, or 0.")
        job = from_earlier_run(Request.of(model, options).job)
        source = ModelSource.open(job)
        return prepare(job.model_copy(update={"revision": source.commit}), source.facts, show=show).report


def hardware() -> Hardware:
    """The device that a run would use, and how much of it is free."""
    with quiet_libraries():
        return detect.detect(Machine())


def gpus() -> list[Gpu]:
    """The cards that `plan` knows by name."""
    return catalogue()
