"""Adapters that train less than was meant, and learning rates that undo the training."""

from snugtune.doctor.case import Case, Findings
from snugtune.doctor.describing.model import is_adapter_config, load_behind
from snugtune.doctor.logs import FIXES
from snugtune.doctor.script import finding
from snugtune.doctor.targets import reach
from snugtune.planner.advice.judgements import highest_learning_rate, too_high
from snugtune.spec.errors import did_you_mean
from snugtune.spec.findings import Severity


def wrong_task_type(case: Case) -> Findings:
    script = case.script
    right, wrong = ("SEQ_2_SEQ_LM", "causal_lm") if case.is_seq2seq else ("CAUSAL_LM", "seq_2_seq_lm")
    if case.is_seq2seq is not None and script.task_type == wrong:
        kind = "an encoder-decoder" if case.is_seq2seq else "causal"
        message = (
            f"task_type is {wrong.upper()}, but the model is {kind}, so PEFT wraps it in the wrong class."
        )
        yield finding("wrong-task-type", "warning", script.place("task_type"), message, f'Use "{right}".')


def unmatched_target(case: Case) -> Findings:
    script = case.script
    if case.anatomy and script.targets and (reached := reach(script.targets, case.anatomy)).unmatched:
        names = list(dict.fromkeys(name.rpartition(".")[2] for name in case.anatomy.linear_layers))
        message = f"No layer of this model is called {' or '.join(reached.unmatched[:8])}. "
        message += (
            "PEFT stops with an error." if reached.is_empty else "PEFT skips it silently, so less is trained."
        )
        fix = (
            f'{did_you_mean(reached.unmatched[0], names)}Choose from {", ".join(names)}, or use "all-linear".'
        )
        severity: Severity = "error" if reached.is_empty else "warning"
        yield finding("unmatched-target", severity, script.place("targets"), message, fix, 0.5)


def missing_adapter(case: Case) -> Findings:
    script = case.script
    given = script.trainer_call.given(0, "model")
    # Whatever stands between the load and the trainer may add an adapter that the doctor cannot see.
    is_direct = load_behind(given) and given.name.startswith(
        ("from_pretrained", "to", "cuda", "prepare_model")
    )
    if script.adapter or not is_direct or "Peft" in script.model_class:
        return
    if unused := next(filter(is_adapter_config, script.doings.calls), None):
        message = f"The {unused.name} is never applied, so the model trains without an adapter."
        fix = "Give the trainer get_peft_model(model, config), or pass peft_config= to SFTTrainer."
        yield finding("unused-adapter", "warning", unused.place, message, fix)
    if script.is_quantized and given.owner_name != "PeftModel":
        message = (
            "Quantized weights cannot be trained, so the trainer refuses this model unless it has an adapter."
        )
        place, fix = script.place("four_bit", "int8"), FIXES["quantized-without-adapter"]
        yield finding("quantized-without-adapter", "note" if script.guesses else "error", place, message, fix)


def no_input_gradients(case: Case) -> Findings:
    """Only transformers 4 checkpoints re-entrantly unasked, and leaves the embeddings' output without a gradient."""
    script, options = case.script, case.script.options
    cures = "enable_input_require_grads", "register_forward_hook", "gradient_checkpointing_enable"
    is_mended = script.is_upcast or script.trainer == "SFTTrainer" or script.calls(*cures)
    is_late = options.get("gradient_checkpointing") is True and "gradient_checkpointing_kwargs" not in options
    if script.is_older and script.calls("get_peft_model") and is_late and not is_mended:
        message = "In transformers 4, checkpointing that is turned on after the adapter leaves it without gradients."
        place, fix = script.place("checkpointing"), FIXES["no-input-gradients"]
        yield finding("no-input-gradients", "warning", place, message, fix)


def quantized_merge(case: Case) -> Findings:
    script = case.script
    for call in script.calls("merge_and_unload"):
        if script.is_quantized and script.load is not None and load_behind(call) is script.load:
            message = "The adapter is merged into quantized weights, whose rounding wipes out much of it."
            fix = "Save the adapter, load the base again in 16 bits, and merge into that."
            yield finding("quantized-merge", "warning", call.place, message, fix)


def high_rate(case: Case) -> Findings:
    script = case.script
    # Prompt tuning and SGD need far higher rates.
    place = script.place("lr", "optimizer")
    if script.adapter not in (None, "LoraConfig") or "sgd" in script.optimizer or not place:
        return
    method = "lora" if script.freezes_others or "adapter" in script.guesses else script.method
    is_t5 = case.is_t5 or not (case.anatomy or script.model or script.model_class.endswith("CausalLM"))
    highest = highest_learning_rate(method, is_t5, case.anatomy.parameters if case.anatomy else None)
    if script.lr > highest:
        fix = f"Try learning_rate={highest / 5:g}."
        yield finding("high-learning-rate", "warning", place, too_high(script.lr, highest), fix)


RULES = wrong_task_type, unmatched_target, missing_adapter, no_input_gradients, quantized_merge, high_rate
