"""A whole run, from a plan to a saved model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from snugtune.data.prepare import Prepared
from snugtune.data.prompting import answer_text
from snugtune.models.assemble import assemble
from snugtune.models.checkpoint import Checkpoint, is_downloaded
from snugtune.models.network import Network
from snugtune.models.saving import save_model
from snugtune.ops.device import Device
from snugtune.planner import heap
from snugtune.planner.problem import Problem
from snugtune.spec.findings import Finding
from snugtune.spec.plan import Plan
from snugtune.spec.results import Evaluation, Sample, Scores, TrainResult
from snugtune.spec.setup import DTYPE_BYTES
from snugtune.step.step import Step
from snugtune.trainer.budget import Budget
from snugtune.trainer.folder import RunFolder, require_disk
from snugtune.trainer.loop import Outcome, rehearse, train_steps
from snugtune.trainer.progress import Progress
from snugtune.trainer.reporter import Reporter
from snugtune.use.evaluate import check_fast_path, held_out_loss
from snugtune.use.samples import Question, answer, choose_questions


def run(
    problem: Problem, plan: Plan, data: Prepared, folder: RunFolder, start: Callable[[], None], emit: Reporter
) -> TrainResult:
    """`start` opens the folder. It is called once the model has loaded, so that bad input leaves nothing."""
    _check_disk(problem, plan, folder)
    budget, device = Budget.of(plan), Device.named(plan.hardware.device or "cpu")
    gpus = [device.torch.index] if plan.hardware.kind == "cuda" else []
    with budget.kept(), torch.random.fork_rng(gpus):
        emit(
            "stage",
            stage="Loading the model" if is_downloaded(problem.source.name) else "Downloading the model",
        )
        checkpoint = Checkpoint(problem.source.name)
        network = assemble(problem.source, problem.job, plan.setup, device, checkpoint, data.new_token_ids)
        if plan.setup.path == "fast":
            check_fast_path(network, data.train)
        start()
        # Each token of an answer would read every streamed layer again.
        questions = (
            choose_questions(data.held_out) if data.held_out and not plan.setup.streamed_layers else []
        )
        before = _score(network, problem, data, questions, emit, "base")
        outcome = _train(network, problem, data, budget, emit)
        emit("stage", stage="Saving")
        heap.release()
        with folder.new_model_folder() as model_folder:
            save_model(network, problem.source, data.stop_ids, model_folder)
            data.tokenizer.save_pretrained(model_folder)
        after = _score(network, problem, data, questions, emit, "tuned")
        peak_bytes = budget.peak_bytes()

    if outcome.skipped_steps:
        message = f"{outcome.skipped_steps} of {plan.steps} steps overflowed fp16 and were skipped."
        fix = "A few are normal while the loss scale settles. For many, add: --set dtype=fp32"
        severity: Any = "warning" if outcome.skipped_steps > 0.1 * plan.steps else "note"
        emit("finding", finding=Finding(code="skipped-steps", severity=severity, message=message, fix=fix))
    result = TrainResult(
        out=str(folder.path),
        steps=len(outcome.losses),
        tokens=outcome.tokens,
        train_seconds=outcome.seconds,
        losses=tuple(outcome.losses),
        skipped_steps=outcome.skipped_steps,
        peak_bytes=peak_bytes,
        plan=plan,
        eval=_evaluation(problem, data, questions, before, after) if before and after else None,
        findings=tuple(emit.findings),
    )
    folder.write("summary.json", result.model_dump_json(indent=2))
    emit("end")
    return result


def _check_disk(problem: Problem, plan: Plan, folder: RunFolder) -> None:
    require_disk(folder.path, plan.disk_bytes or 0, "The result", "Free some space, or give another --out.")
    if not is_downloaded(problem.source.name):
        size = problem.source.parameter_count * DTYPE_BYTES[problem.source.saved_dtype]
        size //= 1 if problem.source.saved_quantization == "none" else 2
        cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
        require_disk(
            cache, size, "Downloading the model", "Free some space, or set HF_HOME to a larger disk."
        )


def _train(network: Network, problem: Problem, data: Prepared, budget: Budget, emit: Reporter) -> Outcome:
    step, sample = Step(network), problem.workload.sample(network.kit.setup)
    heap.release()
    if sample.is_worth_rehearsing:
        emit("stage", stage="Rehearsing the largest batch")
        rehearse(step, sample)
    emit("stage", stage="Training")
    progress = Progress(emit, budget)
    with progress.following(network):
        outcome = train_steps(step, data.train, problem.workload.schedule, progress)
    step.optimizer.states.clear()
    return outcome


Scored = tuple[float, list[list[int]]]


def _score(
    network: Network, problem: Problem, data: Prepared, questions: list[Question], emit: Reporter, which: str
) -> Scored | None:
    if data.held_out is None:
        return None
    emit("stage", stage=f"Scoring the {which} model")
    loss, max_positions = held_out_loss(network, data.held_out), problem.source.facts.max_positions
    return loss, [answer(network, question, data.stop_ids, max_positions) for question in questions]


def _evaluation(
    problem: Problem, data: Prepared, questions: list[Question], before: Scored, after: Scored
) -> Evaluation:
    def text(ids: Any) -> str:
        # A model's embedding may have spare rows that the tokenizer has no text for.
        known = [int(each) for each in ids if each < len(data.tokenizer)]
        return answer_text(data.tokenizer, known, is_seq2seq=problem.source.is_seq2seq)

    samples = (
        Sample(
            prompt=data.tokenizer.decode(question.prompt.tolist(), skip_special_tokens=True).strip(),
            expected=text(question.answer),
            base=text(base),
            tuned=text(tuned),
        )
        for question, base, tuned in zip(questions, before[1], after[1], strict=True)
    )
    return Evaluation(
        examples=len(data.held_out or ()),
        base=Scores(loss=before[0]),
        tuned=Scores(loss=after[0]),
        samples=tuple(samples),
    )
