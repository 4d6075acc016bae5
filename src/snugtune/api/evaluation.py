"""Evaluating a run."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugtune.api.inputs import passing_on, rows_as_files
from snugtune.data.held_out import HeldOut, held_out_of, read_held_out
from snugtune.data.prepare import prepare
from snugtune.inference.contest import Contest
from snugtune.inference.loaded import venue_of
from snugtune.models.hub import quiet_libraries
from snugtune.spec.disk import require_disk
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine
from snugtune.spec.options import Name, Options
from snugtune.spec.results import Evaluation, Event
from snugtune.spec.using import Answering, Decoding
from snugtune.use.saved import Saved

_OPTIONS = (
    *("prompt", "response", "max_length", "max_target_length", "skip_bad_rows", "eval_data"),
    *("answers", "max_new_tokens", "beams", "repetition_penalty", "quantize", "memory", "ram", "set"),
)
# The limits that each finding shows to have cut the run's own examples.
_CUT_BY = {
    "max_length": {"answer-cut-away", "truncated", "source-truncated", "split-into-windows"},
    "max_target_length": {"target-truncated"},
}


def evaluate(
    run: Name,
    data: Any = None,
    *,
    answers: int | None = None,
    out: Name | None = None,
    on_event: Callable[[Event], None] | None = None,
    **options: Any,
) -> Evaluation:
    """Compare a run's model with its base on `data`, or else on the rows that the run held out.

    `answers` is how many rows both models answer, by default all of `data`, and `out` is a new file for those answers.
    """
    with quiet_libraries(), rows_as_files({**options, "eval_data": data, "answers": answers}) as (options, _):
        given = Options("eval", options, _OPTIONS)
        machine, decoding, answering = given.take(Machine), given.take(Decoding), given.take(Answering)
        if out is not None:
            if os.path.lexists(out) or not Path(out).absolute().parent.is_dir():
                problem = "already exists" if os.path.lexists(out) else "is in a folder that does not exist"
                raise InputError(f"{out} {problem}.", "Give another --out.")
            require_disk(Path(out), 2**20, "Saving the answers", "Free some space, or give another --out.")
        saved, emit = Saved.open(os.fspath(run), needs_run=True), passing_on(on_event)
        venue = venue_of(saved, machine)
        emit("stage", stage="Reading the data")
        held_out = _held_out(saved, given)
        contest = Contest(saved, held_out, decoding, emit, given.given.get("quantize"))
        contest.choose(answering.answers)
        contest.plan(venue)
        for entrant in contest.entrants:
            entrant.fitting("--max-length or --max-new-tokens")
        contest.announce("--answers N asks for fewer.")
        return contest.run(Path(out) if out else None)


def _held_out(saved: Saved, given: Options) -> HeldOut:
    assert saved.request is not None
    job, facts = saved.request.job, saved.source.facts
    if "eval_data" in given.given:
        # A limit that cut nothing came from the training data, and says nothing about other data.
        codes = {each.get("code") for each in saved.summary.get("findings") or () if isinstance(each, dict)}
        unbound = {name: None for name, cuts in _CUT_BY.items() if saved.summary and not cuts & codes}
        asked = given.take(Job, **dict(job) | unbound)
        held_out, data = (
            read_held_out(asked, saved.prompter.encoder.tokenizer, facts),
            Path(asked.eval_data or ""),
        )
        is_seen = data.is_file() and data.resolve() == Path(job.data or "").resolve()
        message = f"The run was trained on {data}, so these scores say little about new rows."
    else:
        asked = given.take(Job, **dict(job) | {"tokenizer": saved.name, "repair_tokenizer": False})
        prepared = prepare(asked, facts) if job.eval else None
        if prepared is None or prepared.held_out is None:
            raise InputError(
                f"The run {saved.run} held no rows out.", "Name the data to evaluate on, after the run."
            )
        held_out, earlier = held_out_of(asked, prepared, facts), saved.summary.get("eval") or {}
        has_changed = earlier.get("examples") not in (None, len(held_out.corpus))
        is_seen = prepared.report.held_out_is_split and has_changed
        message = (
            f"{job.data} now splits otherwise than in the run, which may have been trained on these rows."
        )
    overlap = Finding(code="eval-overlap", severity="warning", message=message, fix="Name other data.")
    return replace(held_out, findings=(*held_out.findings, overlap)) if is_seen else held_out
