"""Evaluation that needs more memory than training, or that scores cut-off answers."""

from snugtune.doctor.case import Case, Findings
from snugtune.doctor.script import finding


def gathered_logits(case: Case) -> Findings:
    script, trainer = case.script, case.script.trainer_call
    switches = (script.options.get(key) is True for key in ("batch_eval_metrics", "prediction_loss_only"))
    is_reduced = script.generates or any(switches) or trainer.options.get("preprocess_logits_for_metrics")
    predicts = any(call.owner is trainer for call in script.calls("predict"))
    keeps_logits = predicts or (script.evaluates and trainer.options.get("compute_metrics"))
    if keeps_logits and not is_reduced and case.is_seq2seq is not None:
        where = "in host RAM" if script.options.get("eval_accumulation_steps") else "on the card"
        message = (
            f"Evaluation keeps the logits of every example {where}, so its memory grows until it runs out."
        )
        fix = "Pass preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1)."
        yield finding("eval-memory", "warning", trainer.place_of("compute_metrics"), message, fix, 0.8)


def beams_at_training_batch(case: Case) -> Findings:
    """An estimate that can price this replaces it."""
    script = case.script
    if script.generates and script.beams > 1 and script.eval_batch >= script.micro_batch:
        message = (
            f"Evaluation runs {script.beams} beams for each example, so the training batch size may not fit."
        )
        fix = f"Use per_device_eval_batch_size={max(1, script.eval_batch // script.beams)}."
        yield finding("eval-memory", "note", script.place("eval_batch", "beams"), message, fix, 0.3)


def generation_length(case: Case) -> Findings:
    script = case.script
    is_given = (
        "generation_length" in script.places | script.unresolved or "generation_config" in script.options
    )
    if script.generates and script.evaluates and not is_given:
        message = "Unless the model's generation config sets a length, generated answers stop at 20 tokens."
        fix = f"Pass generation_max_length={script.max_target_length or 'the length of the targets'}."
        yield finding("generation-length", "note", script.place("generates"), message, fix, 0.5)


RULES = (gathered_logits, beams_at_training_batch, generation_length)
