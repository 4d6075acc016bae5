"""The trainer and its arguments, or a loop of the script's own."""

import re

from snugtune.doctor.describing import names
from snugtune.doctor.python.statements import Class
from snugtune.doctor.script import Script
from snugtune.doctor.values import Options, Thing

OBJECTIVE = re.compile(r"(?i)(?<![a-z])(?:sft|dpo|kto|grpo|orpo|simpo|cpo|ppo|rloo|gkd|reward)(?![a-z])")
# These went before TRL began to checkpoint and use bf16 unasked.
_EARLY_TRL = {"max_seq_length", "dataset_text_field", "packing", "tokenizer", "evaluation_strategy"}
_OPTIMIZERS = {"FusedAdam": "adamw_torch_fused", "Adafactor": "adafactor", "GaLoreAdamW": "galore_adamw"}
_OPTIMIZERS |= dict.fromkeys(("AdamW", "Adam", "AdamW32bit", "PagedAdamW", "PagedAdamW32bit"), "adamw_torch")
_OPTIMIZERS |= dict.fromkeys(("AdamW8bit", "Adam8bit", "PagedAdamW8bit", "PagedAdam8bit"), "adamw_8bit")
_OPTIMIZERS["SGD"] = "sgd"


def find_trainer(script: Script) -> None:
    calls = script.doings.calls
    trainers = [call for call in calls if call.name.endswith("Trainer") and not isinstance(call.owner, Class)]
    trained = [call.owner for call in script.calls("train") if call.owner in trainers]
    script.trainer_call = (trained or trainers or [Thing()])[-1 if trained else 0] or Thing()
    script.trainer = script.trainer_call.name
    script.note_removed(script.trainer_call.options, "trainer")

    # A preference trainer takes its reference model or its rewards before its arguments.
    position = 2 if re.fullmatch("(DPO|KTO|GRPO)Trainer", script.trainer) else 1
    arguments = script.trainer_call.given(position, "args")
    if not (isinstance(arguments, Thing) and _is_arguments(arguments)):
        is_left_out = script.trainer and arguments is None
        arguments = None if is_left_out else next(filter(_is_arguments, reversed(calls)), None)
    if arguments is not None:
        script.options, script.places["trainer"] = arguments.options, arguments.place
        script.trainer = script.trainer or re.sub("TrainingArguments|Config", "Trainer", arguments.name)
        script.has_trl_defaults = arguments.name.endswith("Config") or arguments.name.startswith("Unsloth")
    else:
        script.places["trainer"] = script.trainer_call.place
    kind = script.trainer.removesuffix("Trainer")
    if named := OBJECTIVE.search(kind) or re.match("Online|XPO", kind):
        script.objective = named[0].lower()
        script.has_trl_defaults |= arguments is None


def _is_arguments(call: Thing) -> bool:
    is_of_trl = call.name.endswith("Config") and OBJECTIVE.fullmatch(call.name.removesuffix("Config"))
    return call.arguments is not None and bool(is_of_trl or call.name.endswith("TrainingArguments"))


def take_arguments(script: Script, options: Options) -> None:
    script.take_all(options, names.TRAINING)
    script.stated.merge(options)
    if options.get("warmup_steps") == 0:
        script.take_all(options, {"warmup_ratio": "warmup"})
    for name in ("gradient_checkpointing", "activation_checkpointing"):
        # False leaves on what the model was told itself.
        if not script.checkpointing or options.get(name) is True:
            script.take_all(options, {name: "checkpointing"})
    if options.get("adafactor") is True:
        script.take("optimizer", "adafactor", options.places.get("adafactor"), "adafactor")
    if options.get("use_liger_kernel") is True:
        script.take("other_kernels", "Liger", options.places.get("use_liger_kernel"))
    for name in ("eval_strategy", "evaluation_strategy", "do_eval", "do_predict"):
        if isinstance(options.get(name), str | bool) and options[name] not in ("no", False):
            script.take("evaluates", True, options.places.get(name))
    if "**" in options:
        script.unresolved["trainer"] = "the ** arguments", options.places.get("**")


def describe_recipe(script: Script) -> None:
    trainer = script.trainer_call
    # Early versions of TRL gave some of the arguments to the trainer itself.
    take_arguments(script, Options().merge(script.options).merge(trainer.options))
    for call in script.calls("evaluate", "predict"):
        if call.owner is trainer:
            script.take("evaluates", True, call.place)
            lengths = dict.fromkeys(("max_length", "max_new_tokens"), "generation_length")
            script.take_all(call.options, lengths | {"num_beams": "beams"})
    if not script.trainer or "optimizers" in trainer.options:
        _take_optimizer(script)
    if not script.trainer:
        _take_loop(script)


def apply_library_defaults(script: Script) -> None:
    """Those that depend on the trainer or on the libraries' age."""
    tool = names.TOOLS.get(script.tool, {})
    if script.is_older:
        script.default(optimizer="adamw_torch")
    if script.trainer == "SFTTrainer" and script.options.get("max_length", True) is not None:
        script.default(max_length=1024)
    # Plain TrainingArguments bring their own learning rate to any trainer.
    own_rate = {} if script.has_trl_defaults else {"lr": script.lr}
    script.default(**names.OBJECTIVES.get(script.objective, {}) | own_rate)
    if script.has_trl_defaults and script.tool != "Unsloth" and not _EARLY_TRL & script.outdated.keys():
        may_be_fp16 = script.fp16 or script.unresolved.keys() & {"bf16", "fp16"}
        script.default(bf16=not may_be_fp16, checkpointing=True)
    script.default(**tool.get("defaults", {}))
    if script.has_trl_defaults:
        script.default(**tool.get("trl_defaults", {}))
    if script.tool == "Unsloth" and script.load and script.objective != "grpo":
        _take_unsloth_length(script, script.load.given(1, "max_seq_length") or tool["defaults"]["max_length"])
    if isinstance(script.loss, tuple) and script.loss[1:] in ((), ("sft",)):
        weights = script.options.get("loss_weights") or [1, 1]
        if script.loss[1:] and isinstance(weights, list) and weights[0] == 1:
            script.take("sft_weight", weights[-1], script.place("loss"), "loss_weights")
        script.loss = "".join(script.loss[:1])
    if script.objective == "grpo":
        script.take_all(script.options, {"max_prompt_length": "max_length"})
        if script.tool == "Unsloth" and script.generations and script.batch_size % script.generations:
            script.micro_batch = script.generations
    if script.trainer != "SFTTrainer":
        return
    if script.is_quantized and script.is_older:
        script.is_upcast |= script.trainer_call.options.get("peft_config") is not None
    script.narrow_adapters |= script.is_quantized and script.bf16


def _take_unsloth_length(script: Script, of_model: object) -> None:
    """The length that the model was loaded with caps the trainer's, and replaces only SFT's default."""
    if script.objective in ("dpo", "kto") and "max_length" not in script.stated:
        script.max_length = names.OBJECTIVES[script.objective]["max_length"]
    if type(of_model) is int and 1 < of_model < (script.max_length or 0):
        script.max_length = of_model


def _take_optimizer(script: Script) -> None:
    for call in script.calls(*_OPTIMIZERS)[:1]:
        is_fused = call.options.get("fused") is True
        script.take("optimizer", "adamw_torch_fused" if is_fused else _OPTIMIZERS[call.name], call.place)
        script.lr, script.weight_decay = 1e-3, 0.01 * ("AdamW" in call.name)
        script.take("lr", call.given(1, "lr"), call.place_of("lr"))
        script.take_all(call.options, {"weight_decay": "weight_decay"})


def _take_loop(script: Script) -> None:
    if "optimizer" not in script.places:
        return
    script.places["trainer"] = script.places["optimizer"]
    script.epochs, script.micro_batch, script.max_grad_norm, script.schedule = 1.0, 1, 0.0, "constant"
    loaders = script.calls("DataLoader")
    for loader in sorted(loaders, key=lambda each: each.options.get("shuffle") is not True)[:1]:
        script.take("micro_batch", loader.given(1, "batch_size"), loader.place_of("batch_size"), "batch_size")
    if not loaders:
        script.unresolved["micro_batch"] = "the batch size", script.places["trainer"]
    for store in script.doings.stores:
        if store.owner is None and store.name == "epochs":
            script.take("epochs", store.value, store.place)
    for name, value in script.doings.variables.items():
        if "accum" in name.lower() and type(value) is int:
            script.take("accumulation", value, script.doings.variables.places[name])
    for call in script.doings.calls:
        if call.name == "Accelerator":
            script.take_all(call.options, {"gradient_accumulation_steps": "accumulation"})
            if (precision := call.options.get("mixed_precision")) in ("fp16", "bf16"):
                script.take(precision, True, call.place_of("mixed_precision"))
        elif call.name == "autocast" and call.options.get("enabled") is not False:
            default = "bfloat16" if call.given(0, "device_type") == "cpu" else "float16"
            is_bf16 = (call.given(1, "dtype") or default) == "bfloat16"
            script.take("bf16" if is_bf16 else "fp16", True, call.place)
        elif call.name == "clip_grad_norm_":
            script.take("max_grad_norm", call.given(1, "max_norm"), call.place)
        elif call.name in ("get_linear_schedule_with_warmup", "get_cosine_schedule_with_warmup"):
            script.take("schedule", call.name.split("_")[1], call.place)
            script.take("warmup", call.given(1, "num_warmup_steps"), call.place)
