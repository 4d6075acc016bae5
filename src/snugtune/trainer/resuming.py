"""Resuming: where a run stopped, and whether the command that goes on with it is still that run."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from snugtune.data.prepare import Prepared
from snugtune.data.reading.rows import shown_name
from snugtune.models.source import ModelSource
from snugtune.models.weights.identity import what_changed
from snugtune.planner.defaults import with_time_defaults
from snugtune.planner.problem import Problem
from snugtune.reports.record import read_checked
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.request import Request
from snugtune.spec.results import Emit, TrainResult
from snugtune.spec.setup import Setup
from snugtune.trainer.checkpoints import Checkpoints
from snugtune.trainer.state import DataStamp, RunState

# The data's stamp covers what these give, wherever the files now lie.
_READ_BY_CONTENT = {"data", "eval_data", "tokenizer", "encoding"}
# Left out, these come from the data, and a change in that is the thing to tell.
_FROM_THE_DATA = {"max_length", "max_target_length", "epochs"}
_KEEP_OR_START_ANEW = "Resume with the same {}, or start a new run with another --out."
_IF_UNCHANGED = " If the data is the same, an earlier snugtune tokenized it differently: see the changelog."


class ResumePoint(NamedTuple):
    """How far a run has come. Every field is None if it starts from its first step."""

    # The name of a verified checkpoint, if training is to go on from one.
    checkpoint: str | None = None
    # The last state, if the model is saved and only the evaluation is left.
    finished: RunState | None = None
    # The summary, if nothing is left.
    result: TrainResult | None = None
    # The setup that took the steps so far.
    setup: Setup | None = None
    # Of `--time`, up to the checkpoint.
    spent_seconds: float | None = None


def find_resume_point(
    folder: Path, earlier: Request, problem: Problem, stamp: DataStamp, emit: Emit
) -> ResumePoint:
    """Refuses a job, data or base model other than those that the run in `folder` began with."""
    checkpoints, has_model = Checkpoints(folder), (folder / "model").exists()
    finished = checkpoints.finished() if has_model else None
    checkpoint = None if finished else checkpoints.latest(lambda finding: emit("finding", finding=finding))
    so_far = checkpoints.state(checkpoint) if checkpoint else finished
    _require_same_run(earlier, so_far.data if so_far else None, problem.job, stamp)
    if (folder / "summary.json").exists():
        return ResumePoint(result=read_checked(TrainResult, folder / "summary.json"))
    if has_model and finished is None:
        raise InputError(
            f"{folder} has its model, and checkpoints/finished.json is missing or damaged.",
            f"There is nothing left to train. To evaluate it, run: snugtune eval {folder}",
        )
    _require_same_base(so_far, problem.source)
    emit("stage", phase="resuming", stage=f"Going on from step {so_far.steps if so_far else 0}")
    if so_far is None:
        return ResumePoint()
    return ResumePoint(checkpoint, finished, setup=earlier.earlier_setup, spent_seconds=so_far.spent_seconds)


def stamp_of(data: Prepared) -> DataStamp:
    digest = hashlib.sha256()
    for corpus in filter(None, (data.train, data.held_out)):
        feedback = (each for each in (corpus.forks, corpus.is_bad) if each is not None)
        for array in (
            corpus.tokens,
            corpus.trained,
            corpus.offsets,
            corpus.source_lengths,
            corpus.rows,
            *feedback,
        ):
            # In pieces, since a mapped array may not be contiguous.
            for start in range(0, len(array), 2**20):
                digest.update(array[start : start + 2**20].tobytes())
    return DataStamp(
        examples=len(data.train),
        held_out=len(data.held_out or ()),
        tokens=int(data.train.sizes[:, 0].sum()),
        digest=digest.hexdigest(),
    )


def as_it_began(request: Request, earlier: Request) -> Request:
    """A command that is given again means the commit, split, date, limits and targets that it meant the first time."""
    job, changes = request.job, dict[str, object]()
    if job.revision is None and job.model == earlier.job.model:
        changes["revision"] = earlier.job.revision
    if "split" not in job.model_fields_set:
        changes["split"] = earlier.job.split
    if job.objective == "auto" and earlier.job.objective == "sft":
        changes["objective"] = "sft"
    if job.template_date is None:
        changes["template_date"] = earlier.job.template_date
    settled = ("max_length", "max_target_length", "targets", "set_aside")
    changes |= {name: getattr(earlier.job, name) for name in settled if getattr(job, name) is None}
    if earlier.job.drop_long == "all" and job.max_length is None:
        changes["drop_long"] = "all"
    if job.time and earlier.job.resized:
        changes["resized"] = earlier.job.resized
        if earlier.job.time is None:
            # Its steps are all taken, and its job file has those in place of the time.
            changes |= {"time": None, "epochs": None, "max_steps": earlier.job.max_steps}
            changes["dropout"] = with_time_defaults(job).dropout
    answers = earlier.answers if job.time and request.answers is None else request.answers
    return replace(request, job=job.model_copy(update=changes), answers=answers)


def _require_same_base(state: RunState | None, source: ModelSource) -> None:
    if state and state.base and (change := what_changed(state.base, source, is_training=True)):
        raise InputError(
            f"The base model {source.name} has changed since this run began: {change}.",
            _KEEP_OR_START_ANEW.format("model"),
        )


def _require_same_run(earlier: Request, then: DataStamp | None, job: Job, now: DataStamp) -> None:
    """`then` is unknown for a run that wrote no checkpoint, and has nothing to lose."""
    changes = {
        name: f"--{name.replace('_', '-')} was {_shown(getattr(earlier.job, name))} and is now {_shown(value)}"
        for name, value in job
        if name not in _READ_BY_CONTENT
        and _meaning(name, value) != _meaning(name, getattr(earlier.job, name))
    }
    if earlier.job.revision is None:
        # A run of format 1 names no commit.
        changes.pop("revision", None)
    if earlier.job.template_date is None:
        # Nor a date. If it began on another day, the stamp shows that.
        changes.pop("template_date", None)
    has_data_changed = then is not None and then != now
    if changes.keys() - (_FROM_THE_DATA if has_data_changed else set()):
        message = f"The job has changed since this run began: {'; '.join(changes.values())}."
        raise InputError(message, _KEEP_OR_START_ANEW.format("settings"))
    if then is not None and has_data_changed:
        counts = [
            f"{name.replace('_', '-')} {getattr(then, name):,} then and {getattr(now, name):,} now"
            for name in ("examples", "held_out", "tokens")
            if getattr(then, name) != getattr(now, name)
        ]
        difference = (
            "; ".join([*counts, *changes.values()])
            or "the counts are the same, but the text or its order is not"
        )
        names = ", ".join(map(shown_name, job.sources))
        message = f"The data in {names} has changed since this run began: {difference}."
        raise InputError(message, _KEEP_OR_START_ANEW.format("data") + _IF_UNCHANGED)


def _meaning(name: str, value: object) -> object:
    return Path(str(value)).resolve() if name in ("model", "adapter") else value


def _shown(value: object) -> str:
    return (
        "not given"
        if value is None
        else ",".join(map(str, value))
        if isinstance(value, tuple)
        else str(value)
    )
