"""The trials of a sweep, each planned as a run of its own, over one reading of the data."""

import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snugtune.data.objective import with_objective
from snugtune.data.prepare import Prepared, prepare
from snugtune.data.schedule import Schedule
from snugtune.models.generation_config import check_generation_config
from snugtune.models.source import ModelSource
from snugtune.planner.defaults import with_model_defaults
from snugtune.planner.explain import why_nothing_fits
from snugtune.planner.planning import learning_alike
from snugtune.planner.problem import Problem
from snugtune.planner.search.holding import limits_that_fit
from snugtune.planner.stating import state_problems
from snugtune.reports.log import STOPPED
from snugtune.spec.errors import DoesNotFitError
from snugtune.spec.findings import Finding
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan
from snugtune.spec.request import Request
from snugtune.spec.results import Emit, Event
from snugtune.spec.sweep import RECIPE_SETTINGS
from snugtune.spec.using import BaseIdentity
from snugtune.trainer.checkpoints import Checkpoints
from snugtune.trainer.continuing import from_earlier_run
from snugtune.trainer.folder import RunFolder
from snugtune.trainer.resuming import as_it_began, find_resume_point, stamp_of
from snugtune.trainer.run import run
from snugtune.trainer.sizing import Sized, sized_to_time
from snugtune.trainer.state import Order
from snugtune.trainer.sweeping.judging import cost_in_runs
from snugtune.trainer.sweeping.ledger import Score, trial_folder
from snugtune.trainer.training import planned

# Rows set aside: this share of the examples that a run takes, within these counts and this share of the data.
_SHARE_OF_RUN, _FEWEST_ROWS, _MOST_ROWS, _MOST_OF_DATA = 0.04, 48, 480, 0.2
# One model, by its own dropout, which is part of its config.
Sources = dict[float | None, ModelSource]


@dataclass
class Runner:
    """One trial. Its folder is that of an ordinary run, which `snugtune train --resume` can finish."""

    request: Request
    problem: Problem
    plan: Plan
    folder: RunFolder

    def write_down(self, kept_files: dict[str, str]) -> None:
        job = self.problem.job.model_copy(update=kept_files)
        self.folder.path.mkdir(exist_ok=True)
        text = replace(self.request, job=job).text(self.plan.setup)
        self.folder.open({"job.yaml": text, "plan.json": self.plan.model_dump_json(indent=2)})

    def advance(self, share: float, data: Prepared, base: BaseIdentity, emit: Emit) -> Score:
        """Trains on from its checkpoint until it has done this share of its run."""

        def hear(kind: Any, **fields: Any) -> None:
            if kind not in ("plan", "progress", "stage"):
                self.folder.log(Event(kind=kind, time=time.time(), **fields))
            if kind != "stage":
                emit(kind, **fields)

        order = Order(
            job=self.problem.job,
            plan=self.plan,
            saving=self.request.saving.model_copy(update={"keep_checkpoints": 1}),
            out=str(self.folder.path),
            data=stamp_of(data),
            base=base,
            start_from=Checkpoints(self.folder.path).latest(lambda found: hear("finding", finding=found)),
            pause_at=math.ceil(round(share * self.plan.steps, 6)),
        )
        self.plan, state = run(order, self.problem, data, lambda _: None, hear, None)
        return Score(step=state.steps, blocks=state.block_losses)

    def retire(self, why: str) -> None:
        """Its checkpoint goes, since after full fine-tuning each is several times the model's size."""
        finding = Finding(code=STOPPED, severity="note", message=why)
        self.folder.log(Event(kind="finding", time=time.time(), finding=finding))
        shutil.rmtree(Checkpoints(self.folder.path).path, ignore_errors=True)


def line_up(
    requests: list[Request], sources: Sources, folder: Path, emit: Emit
) -> tuple[list[Runner], Prepared]:
    """All are planned before the model is loaded, since a plan counts the memory that is in use."""
    source = next(iter(sources.values()))
    folders = [RunFolder(str(trial_folder(folder, number)), "") for number in range(len(requests))]
    earlier = [Request.of(each.path / "job.yaml", {}) if each.holds_run else None for each in folders]
    requests = [as_it_began(now, then) if then else now for now, then in zip(requests, earlier, strict=True)]
    jobs = [
        with_model_defaults(
            with_objective(from_earlier_run(each.job)).model_copy(update={"revision": source.commit}), source
        )
        for each in requests
    ]
    # The largest goes first, and the others take its setup if they can, so that they share its loaded model.
    order = sorted(range(len(jobs)), key=lambda number: _hunger(jobs[number]), reverse=True)
    first, machine = jobs[order[0]], requests[0].machine

    def problem_of(job: Job) -> Problem:
        return state_problems(job.model_copy(update=common), machine, sources[job.dropout], data)[0]

    emit("stage", phase="reading", stage="Reading the data")
    data, common = prepare(first, source.facts), dict[str, Any]()
    check_generation_config(source, data.stop_ids)
    common["set_aside"] = first.set_aside or _rows_to_choose_on(problem_of(first).job, len(data.train))
    data = data.setting_aside(first.model_copy(update=common))

    runners, plans = dict[int, Runner](), dict[str, Sized]()
    for number in order:
        problem, then = problem_of(jobs[number]), earlier[number]
        setup = next((each.plan.setup for each in plans.values()), requests[number].earlier_setup)
        if then:
            find_resume_point(folders[number].path, then, problem, stamp_of(data), _only_findings(emit))
            setup = then.earlier_setup
            problem = learning_alike(problem, setup) if setup else problem
        if (shape := problem.job.model_dump_json(exclude=set(RECIPE_SETTINGS))) not in plans:
            plan = planned(problem, data, setup, emit)
            if not plans and (limits := limits_that_fit(jobs[number], problem, plan)):
                common |= data.settled | limits
                data = prepare(first.model_copy(update=common), source.facts)
                plan = planned(problem := problem_of(jobs[number]), data, None, emit)
            if not plan.fits:
                emit("plan", plan=plan)
                raise DoesNotFitError(*why_nothing_fits(plan))
            runs, spent = cost_in_runs(len(jobs), is_timed=True), 0.0 if then else None
            sized = sized_to_time(problem, plan, data, requests[number], spent, runs)
            plans[shape] = plans[problem.job.model_dump_json(exclude=set(RECIPE_SETTINGS))] = sized
        sized = plans[shape]
        job = problem.job.model_copy(update={"resized": sized.problem.job.resized})
        request, problem = replace(requests[number], answers=sized.answers), replace(sized.problem, job=job)
        runners[number] = Runner(request, problem, sized.plan, folders[number])
    return [runners[number] for number in sorted(runners)], data


def _hunger(job: Job) -> tuple[Any, ...]:
    return job.method != "lora", job.batch_size, job.dora, job.rank or 0


def _rows_to_choose_on(job: Job, examples: int) -> int:
    schedule = Schedule.of(job, examples)
    wanted = min(max(_SHARE_OF_RUN * schedule.steps * schedule.batch_size, _FEWEST_ROWS), _MOST_ROWS)
    # The length of a timed run is not known yet, and it may be a small part of an epoch.
    return max(1, int(min(2 * _FEWEST_ROWS if job.time else wanted, _MOST_OF_DATA * examples)))


def _only_findings(emit: Emit) -> Callable[..., None]:
    return lambda kind, **fields: emit(kind, **fields) if kind == "finding" else None
