"""Evaluation that needs more memory than training, or that scores cut-off answers."""

from snugtune.doctor.case import Case, Findings
from snugtune.doctor.script import finding


def gathered_logits(case: Case) -> Findings:
    script, trainer = case.script, case.script.trainer_call
    is_reduced = (
        script.generates
        or trainer.options.get("preprocess_logits_for_metrics") is not None
        or script.options.get("batch_eval_metrics") is True
        or script.options.get("prediction_loss_only") is True
    )
    keeps_logits = (script.evaluates and trainer.options.get("compute_metrics") is not None) or any(
        call.owner is trainer for call in script.calls("predict")
    )
    if keeps_logits and not is_reduced and case.is_seq2seq is not None:
        where = "in host RAM" if script.options.get("eval_accumulation_steps") else "on the card"
        message = (
            f"Evaluation gathers the logits of every example {where}: 4 bytes for each word of the vocabulary at "
            "each position. Its memory grows with the held-out data until it runs out."
        )
        fix = (
            "Pass preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1), "
            "or predict_with_generate=True."
        )
        yield finding("eval-memory", "warning", trainer.place_of("compute_metrics"), message, fix, 0.8)


def beams_at_training_batch(case: Case) -> Findings:
    """A plan that can price this replaces it."""
    script = case.script
    if script.generates and script.beams > 1 and script.eval_batch >= script.micro_batch:
        message = (
            f"Prediction keeps keys and values for {script.eval_batch} examples times {script.beams} beams, "
            "so a batch that fits in training may not fit here."
        )
        fix = f"Use per_device_eval_batch_size={max(1, script.eval_batch // script.beams)}."
        yield finding("eval-memory", "note", script.place("eval_batch", "beams"), message, fix, 0.3)


def generation_length(case: Case) -> Findings:
    script = case.script
    is_given = (
        script.generation_length
        or "generation_length" in script.unresolved
        or "generation_config" in script.options
    )
    if script.generates and script.evaluates and not is_given:
        message = (
            "predict_with_generate has no length, so unless the model's generation config has one, "
            "answers stop at 20 tokens and score too low."
        )
        fix = f"Pass generation_max_length={script.max_target_length or 'the length of the targets'}."
        yield finding("generation-length", "note", script.place("generates"), message, fix, 0.5)


RULES = (gathered_logits, beams_at_training_batch, generation_length)
