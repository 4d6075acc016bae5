"""The evaluation that ends a run, inside the memory that its plan promised."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from snugtune.data.held_out import held_out_of
from snugtune.data.prepare import Prepared
from snugtune.data.trained_rows import TrainedRows
from snugtune.inference.evaluation.evaluator import Evaluator
from snugtune.inference.evaluation.metrics import Metric
from snugtune.inference.saved import Saved
from snugtune.inference.serving.loaded import free_memory, inherited_pins
from snugtune.inference.serving.planning import Deployment
from snugtune.machine.budget import OutOfMemoryError
from snugtune.spec.findings import Finding
from snugtune.spec.hardware import Rates
from snugtune.spec.plan import Plan
from snugtune.spec.results import Emit, Evaluation
from snugtune.spec.using import Decoding

# Unless the user asked for answers, generating them may take this share of the training time, or these seconds.
_TIME_SHARE, _LEAST_SECONDS = 0.15, 15
# Evaluation keeps to the run's predicted peak. Where it would then have to stream weights that training kept on
# the device, it tries these multiples of that peak in turn.
_STRETCHES = (1, 1.05, 1.2, 1000)
# After memory has run out, the share of it that the second try is planned for.
_CAUTIOUS_SHARE = 0.8


def evaluate_after_training(
    folder: Path,
    data: Prepared,
    trained: TrainedRows,
    plan: Plan,
    rates: Rates,
    emit: Emit,
    has_trained: bool,
    metrics: tuple[Metric, ...] = (),
    most_rows: int | None = None,
) -> Evaluation | None:
    """The network that was trained must have been dropped. The result's `peak_bytes` is part of the run's peak.

    `has_trained` is false in a process that found the model already saved.
    """
    if data.held_out is None:
        return None
    free_memory()
    saved = Saved.open(str(folder), needs_base=True).with_tokenizer(data.tokenizer)
    assert saved.request is not None
    held_out = held_out_of(saved.request.job, data, saved.source.facts).without(trained).at_most(most_rows)
    answers = saved.request.answers
    evaluator = Evaluator(saved, held_out, Decoding(), emit, metrics=metrics)
    hardware, is_warm = plan.hardware, has_trained and plan.setup.engine == "local"
    whole = Deployment((hardware,), rates, inherited_pins(saved), plan.setup.storage, is_warm)
    may_stream = plan.setup.streamed_layers or plan.setup.shards_weights

    def plan_inside(memory: int) -> None:
        evaluator.plan(replace(whole, devices=(hardware.model_copy(update={"memory_bytes": memory}),)))

    def plan_inside_promise() -> None:
        for stretch in _STRETCHES:
            memory = min(hardware.memory_bytes, round(stretch * (plan.peak_bytes or hardware.memory_bytes)))
            plan_inside(memory)
            if memory == hardware.memory_bytes or (evaluator.fits and (may_stream or not evaluator.streams)):
                return

    evaluator.choose(answers)
    plan_inside_promise()
    is_asked_for = answers is not None or held_out.is_named or bool(metrics or held_out.job.reward)
    if not is_asked_for and evaluator.shorten(max(_LEAST_SECONDS, _TIME_SHARE * (plan.seconds or 0))):
        plan_inside_promise()
    if not evaluator.fits:
        # The loss needs less than training did, so it goes ahead whatever the estimate says.
        evaluator.choose(0)
        evaluator.plan(whole)
    evaluator.announce(f"For fewer, stop and run: snugtune train {folder} --resume --answers N")
    with suppress(OutOfMemoryError):
        return evaluator.run(None)

    emit(
        "stage",
        phase="evaluating",
        stage="Memory ran out, so the evaluation starts again with a lower memory limit",
    )
    needed = max(model.serving.peak_bytes[0] for model in evaluator.models)
    free_memory()
    plan_inside(min(needed, round(_CAUTIOUS_SHARE * hardware.memory_bytes)))
    evaluator.allow(hardware)
    with suppress(OutOfMemoryError):
        return evaluator.run(None)

    free_memory()
    message = "The model is trained and saved, but memory ran out in its evaluation."
    fix = f"Close other programs, and run: snugtune eval {folder}"
    emit("finding", finding=Finding(code="not-evaluated", severity="warning", message=message, fix=fix))
    return None
