"""Evaluating a run."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugtune.api.inputs import passing_on, rows_as_files
from snugtune.api.live import on_the_whole_device
from snugtune.data.held_out import HeldOut, held_out_of, read_held_out
from snugtune.data.objective import for_scoring
from snugtune.data.prepare import prepare
from snugtune.data.rewards.reward import naming_reward
from snugtune.data.tokens.templates import set_template_arguments
from snugtune.inference.evaluation.evaluator import Evaluator
from snugtune.inference.evaluation.metrics import load_metrics
from snugtune.inference.saved import Saved
from snugtune.inference.serving.loaded import deployment_of
from snugtune.models.hub import quiet_libraries
from snugtune.monitor.peak import own_peak
from snugtune.spec.disk import require_disk
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine
from snugtune.spec.options import Name, Options, as_name
from snugtune.spec.results import Evaluation, Event
from snugtune.spec.using import Answering, Decoding
from snugtune.trainer.lineage import rows_of

_OPTIONS = (
    *("prompt", "response", "max_length", "max_target_length", "skip_bad_rows", "encoding", "eval_data"),
    *("answers", "max_new_tokens", "beams", "repetition_penalty", "quantize", "memory", "ram", "set"),
    *("template_arg", "hold_to_labels", "metric", "reward"),
)
# For each limit, the findings which show that it cut some of the run's own examples.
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
    """Compare a run's model, or a PEFT adapter, with its base on `data`, or else on the rows that the run held out.

    `answers` is how many rows both models answer, by default all of `data`, and `out` is a new file for those answers.
    `metric` is a function of an answer and the expected answer, or its name as "FILE.py:FUNCTION", or a list of those.
    """
    if data is None:
        data = options.get("eval_data")
    elif options.get("eval_data") is not None:
        raise InputError("data and eval_data both name the rows to evaluate on.", "Leave one out.")
    with (
        on_the_whole_device(on_event) as on_event,
        own_peak(),
        quiet_libraries(),
        naming_reward(options) as options,
        rows_as_files({**options, "eval_data": data, "answers": answers}) as (options, _),
    ):
        given = Options("eval", options, _OPTIONS)
        machine, decoding, answering = given.take(Machine), given.take(Decoding), given.take(Answering)
        metrics = load_metrics(given.given.get("metric"))
        if metrics and answering.answers == 0:
            raise InputError(
                "--metric scores answers, and with --answers 0 there are none.", "Leave one out."
            )
        if out is not None:
            if os.path.lexists(out) or not Path(out).absolute().parent.is_dir():
                problem = "already exists" if os.path.lexists(out) else "is in a folder that does not exist"
                raise InputError(f"{out} {problem}.", "Give another --out.")
            require_disk(Path(out), 2**20, "Saving the answers", "Free some space, or give another --out.")
        saved, emit = Saved.open(as_name(run, "run"), needs_base=True), passing_on(on_event)
        deployment = deployment_of(saved, machine)
        emit("stage", phase="reading", stage="Reading the data")
        held_out = _named_rows(saved, given) if "eval_data" in given.given else _own_rows(saved, given)
        trained, findings = rows_of(saved)
        held_out = replace(held_out, findings=(*held_out.findings, *findings)).without(trained)
        evaluator = Evaluator(saved, held_out, decoding, emit, given.given.get("quantize"), metrics)
        evaluator.choose(answering.answers)
        evaluator.plan(deployment)
        for model in evaluator.models:
            model.fitting("--max-length or --max-new-tokens")
        evaluator.announce("To answer fewer rows, add --answers N.")
        result = evaluator.run(Path(out) if out else None)
        for failure in (each for each in result.findings if each.code == "metric-failed"):
            kept = f" The answers are in {result.predictions}." if result.predictions else ""
            raise InputError(failure.message + kept, failure.fix)
        return result


def _named_rows(saved: Saved, given: Options) -> HeldOut:
    job = saved.request.job if saved.request else Job(model=saved.base_name)
    # A limit that cut nothing came from the training data, and says nothing about other data.
    unbound = {
        name: None for name, cuts in _CUT_BY.items() if saved.summary and not cuts & saved.finding_codes
    }
    if "max_length" in given.given:
        job = job.model_copy(update={"drop_long": False})
    asked = given.take(Job, **dict(job) | unbound | {"encoding": None})
    asked = for_scoring(asked, given.given.get("reward"))
    set_template_arguments(saved.prompter.encoder.tokenizer, asked.template_arg)
    return read_held_out(asked, saved.prompter.encoder.tokenizer, saved.source.facts)


def _own_rows(saved: Saved, given: Options) -> HeldOut:
    if saved.request and saved.request.job.eval:
        job = given.take(
            Job, **dict(saved.request.job) | {"tokenizer": saved.name, "repair_tokenizer": False}
        )
        job = for_scoring(job, given.given["reward"]) if "reward" in given.given else job
        prepared = prepare(job, saved.source.facts)
        if prepared.held_out is not None:
            saved.with_tokenizer(prepared.tokenizer)
            return held_out_of(job, prepared, saved.source.facts)
    raise InputError(
        f"{saved.run or saved.name} has no held-out rows.",
        "Name the data to evaluate on: snugtune eval RUN DATA",
    )
