"""Adapters that train less than was meant, and learning rates that undo the training."""

from snugtune.doctor.case import Case, Findings
from snugtune.doctor.describing.model import is_adapter_config, load_behind
from snugtune.doctor.rules import fixes
from snugtune.doctor.script import finding
from snugtune.doctor.targets import reach
from snugtune.planner.advice.judgements import highest_learning_rate, too_high
from snugtune.spec.errors import did_you_mean


def wrong_task_type(case: Case) -> Findings:
    script = case.script
    right, wrong = ("SEQ_2_SEQ_LM", "causal_lm") if case.is_seq2seq else ("CAUSAL_LM", "seq_2_seq_lm")
    if case.is_seq2seq is not None and script.task_type == wrong:
        kind = "an encoder-decoder" if case.is_seq2seq else "causal"
        message = (
            f"task_type is {wrong.upper()}, but the model is {kind}. PEFT wraps it in the wrong class, "
            "which mishandles the decoder's inputs, and saves that choice with the adapter."
        )
        yield finding(
            "wrong-task-type", "warning", script.place("task_type"), message, f'Use task_type="{right}".'
        )


def unmatched_target(case: Case) -> Findings:
    script = case.script
    if case.anatomy is None or not script.targets:
        return
    reached = reach(script.targets, case.anatomy)
    if not reached.unmatched:
        return
    names = list(dict.fromkeys(name.rpartition(".")[2] for name in case.anatomy.linear_layers))
    effect = (
        "PEFT stops with an error." if reached.is_empty else "PEFT skips that silently, so less is trained."
    )
    message = f"No layer of this model is called {' or '.join(reached.unmatched[:8])}. {effect}"
    fix = (
        f"{did_you_mean(reached.unmatched[0], names)}Its linear layers are {', '.join(names)}; "
        '"all-linear" takes all.'
    )
    yield finding(
        "unmatched-target",
        "error" if reached.is_empty else "warning",
        script.place("targets"),
        message,
        fix,
        0.5,
    )


def missing_adapter(case: Case) -> Findings:
    script = case.script
    given = script.trainer_call.given(0, "model")
    # Whatever stands between the load and the trainer may add an adapter that the doctor cannot see.
    known = (
        "from_pretrained",
        "to",
        "cuda",
        "prepare_model_for_kbit_training",
        "prepare_model_for_int8_training",
    )
    if (
        script.adapter
        or load_behind(given) is None
        or given.name not in known
        or "Peft" in script.model_class
    ):
        return
    if unused := next(filter(is_adapter_config, script.doings.calls), None):
        message = (
            f"The {unused.name} is never applied, so every weight is trained, or none if they are quantized."
        )
        fix = "Give the trainer get_peft_model(model, config), or pass peft_config= to SFTTrainer."
        yield finding("unused-adapter", "warning", unused.place, message, fix)
    if script.is_quantized and given.owner_name != "PeftModel":
        message = "Quantized weights cannot be trained, and the model has no adapter. The trainer refuses it."
        yield finding(
            "quantized-without-adapter", "error", script.place("four_bit", "int8"), message, fixes.ADD_ADAPTER
        )


def no_input_gradients(case: Case) -> Findings:
    """Only transformers 4 checkpoints re-entrantly unasked, and leaves the embeddings' output without a gradient."""
    script, options = case.script, case.script.options
    cures = "enable_input_require_grads", "register_forward_hook", "gradient_checkpointing_enable"
    is_mended = script.is_upcast or script.trainer == "SFTTrainer" or script.calls(*cures)
    is_late = options.get("gradient_checkpointing") is True and "gradient_checkpointing_kwargs" not in options
    if script.is_older and script.calls("get_peft_model") and is_late and not is_mended:
        message = (
            "In transformers 4, checkpointing that is turned on after the adapter was added is re-entrant, "
            "and passes no gradient back from behind frozen embeddings. The adapters get none."
        )
        yield finding(
            "no-input-gradients", "warning", script.place("checkpointing"), message, fixes.INPUT_GRADIENTS
        )


def quantized_merge(case: Case) -> Findings:
    script = case.script
    for call in script.calls("merge_and_unload"):
        if script.is_quantized and script.load is not None and load_behind(call) is script.load:
            message = "The adapter is merged into quantized weights, whose rounding wipes out much of it."
            fix = "Save the adapter, load the base again in 16 bits, and merge into that."
            yield finding("quantized-merge", "warning", call.place, message, fix)


def high_learning_rate(case: Case) -> Findings:
    script = case.script
    # Prompt tuning and SGD need far higher rates.
    if (
        script.adapter not in (None, "LoraConfig")
        or "sgd" in script.optimizer
        or not script.place("lr", "optimizer")
    ):
        return
    # A snippet with the arguments alone does not show what is trained.
    is_shown = script.load is not None or script.model is not None
    method = script.method if is_shown and not script.freezes_others else "lora"
    is_t5 = case.is_t5 or not (case.anatomy or script.model or script.model_class.endswith("CausalLM"))
    highest = highest_learning_rate(method, is_t5, case.anatomy.parameters if case.anatomy else None)
    if script.lr > highest:
        place, fix = script.place("lr", "optimizer"), f"Try learning_rate={highest / 5:g}."
        yield finding("high-learning-rate", "warning", place, too_high(script.lr, highest), fix)


RULES = (
    wrong_task_type,
    unmatched_target,
    missing_adapter,
    no_input_gradients,
    quantized_merge,
    high_learning_rate,
)
