"""The model that a script trains: how it is loaded, quantized, adapted and frozen."""

import re
from itertools import takewhile
from typing import Any

from snugtune.doctor.describing import names
from snugtune.doctor.script import Script
from snugtune.doctor.values import Options, Place, Thing

_MODEL_CLASS = re.compile(r"AutoModel|AutoPeftModel|For[A-Z]|LMHead|^Fast\w*Model$")
_ADAPTER = re.compile(
    r"(?:Lora|AdaLora|LoHa|LoKr|IA3|Vera|OFT|BOFT|PromptTuning|PrefixTuning|PromptEncoder|AdaptionPrompt)Config"
)
_EMBEDDINGS = {"shared", "embed_tokens", "wte", "embed_in", "get_input_embeddings", "lm_head"}
_CASTS = {"half": "fp16", "bfloat16": "bf16", "float": "fp32"}
_PREPARATIONS = ("prepare_model_for_kbit_training", "prepare_model_for_int8_training")


def is_load(thing: Thing) -> bool:
    return thing.name == "from_pretrained" and bool(thing.place and _MODEL_CLASS.search(thing.owner_name))


def load_behind(value: Any) -> Thing | None:
    return next(filter(is_load, value.lineage()), None) if isinstance(value, Thing) else None


def describe_model(script: Script) -> None:
    trainer = script.trainer_call
    given = trainer.given(0, "model")
    if isinstance(given, str):
        # TRL loads it: in fp32, and spread over the cards.
        script.weights = "fp32"
        script.take("model", given, trainer.place_of("model"))
        settings = script.options.get("model_init_kwargs")
        loading = Options().merge(settings if isinstance(settings, Options) else {})
        loading.setdefault("device_map", "auto")
        if "quantization_config" in trainer.options:
            loading.put("quantization_config", trainer.options["quantization_config"], trainer.place)
        take_loading(script, loading)
    elif load := load_behind(given) or next(filter(is_load, script.doings.calls), None):
        script.load, script.model_class = load, load.owner_name
        script.take("model", load.given(0, "pretrained_model_name_or_path", "model_name"), load.place)
        if script.tool == "Unsloth":
            is_wider = any(map(load.options.get, ("load_in_8bit", "load_in_16bit", "full_finetuning")))
            script.other_kernels, script.four_bit, script.weights = "Unsloth", not is_wider, "auto"
        script.note_removed(load.options, "loading")
        take_loading(script, load.options)
    elif quantizing := script.calls("BitsAndBytesConfig"):
        script.take_all(quantizing[-1].options, names.LOADING)
    for call in script.calls("from_pretrained"):
        if "Tokenizer" in call.owner_name and script.tokenizer is None:
            script.take("tokenizer", call.given(0, "pretrained_model_name_or_path"), call.place)
    script.unresolved.pop("tokenizer", None)
    for call in takewhile(
        lambda each: each.name != "train" or each.owner is not trainer, script.doings.calls
    ):
        if _concerns_model(script, call.owner) or _concerns_model(script, call.given(0, "model")):
            _take_change(script, call)
    for store in script.doings.stores:
        if store.name == "requires_grad" and store.value is False and isinstance(store.owner, Thing):
            _take_freezing(script, store.owner, store.place)
    _describe_adapter(script)


def take_loading(script: Script, options: Options) -> None:
    script.take_all(options, names.LOADING)
    script.stated.merge(options)
    quantizing = options.get("quantization_config")
    if isinstance(quantizing, Thing) and quantizing.name != "BitsAndBytesConfig":
        script.unresolved["four_bit"] = "quantization_config", options.places.get("quantization_config")
    elif isinstance(quantizing, Thing | Options):
        script.take_all(quantizing.options if isinstance(quantizing, Thing) else quantizing, names.LOADING)
    if options.get("use_flash_attention_2") is True:
        script.take("attention", "flash_attention_2", options.places.get("use_flash_attention_2"))
    config = options.get("config")
    for holder in (options, config.options if isinstance(config, Thing) else Options()):
        for key in ("rope_scaling", "rope_parameters"):
            if isinstance(scaling := holder.get(key), Options):
                script.take("rope_scaling", scaling.get("factor"), holder.places.get(key), key)
    script.take("device_map", _placement(options.get("device_map")), options.places.get("device_map"))


def _placement(device_map: Any) -> str | None:
    if isinstance(device_map, Options):
        if len(device_map) > 1:
            return "auto"
        device_map = next(iter(device_map.values()), None)
    if isinstance(device_map, Thing):
        return "auto" if device_map.name == "infer_auto_device_map" else "own"
    if isinstance(device_map, str) and device_map.startswith(("auto", "balanced", "sequential")):
        return "auto"
    return "first" if device_map in (0, "cuda:0") else "own" if device_map == "cuda" else None


def _concerns_model(script: Script, value: Any) -> bool:
    """Not if it is another model, such as one that is loaded again for merging."""
    return isinstance(value, Thing) and load_behind(value) in (None, script.load)


def _take_change(script: Script, call: Thing) -> None:
    if call.name.endswith(("_checkpointing_enable", "_checkpointing_disable")):
        script.take("checkpointing", call.name.endswith("enable"), call.place)
    elif call.name in _PREPARATIONS:
        script.is_upcast = True
        script.places["is_upcast"] = call.place
        if script.is_quantized and not script.checkpointing:
            wanted = call.given(1, "use_gradient_checkpointing", "use_activation_checkpointing")
            script.take("checkpointing", wanted is not False, call.place)
    elif call.name == "requires_grad_" and call.given(0, "requires_grad") is False and call.owner:
        _take_freezing(script, call.owner, call.place)
    elif call.owner is not None and _is_whole_model(call.owner):
        dtype = call.given(0, "dtype") if call.name == "to" else _CASTS.get(call.name)
        if (isinstance(dtype, str) and "float" in dtype) or call.name in _CASTS:
            script.take("weights", dtype, call.place)


def _is_whole_model(thing: Thing) -> bool:
    while thing.name in ("to", "cuda", "train") and thing.owner is not None:
        thing = thing.owner
    return is_load(thing)


def _take_freezing(script: Script, part: Thing, place: Place | None) -> None:
    if any(each.name in _EMBEDDINGS for each in part.lineage()):
        script.frozen_embeddings = True
    else:
        script.take("freezes_others", True, place)


def _describe_adapter(script: Script) -> None:
    config = script.trainer_call.options.get("peft_config")
    for call in () if config else script.calls("get_peft_model", "add_adapter", "inject_adapter_in_model"):
        config = next(filter(is_adapter_config, (*(call.arguments or ()), *call.options.values())), call)
        is_cast = call.name == "get_peft_model" and call.options.get("autocast_adapter_dtype") is not False
        script.narrow_adapters = not is_cast
    for call in script.calls("from_pretrained") if not config else ():
        if "Peft" in call.owner_name and call.options.get("is_trainable") is True:
            config = call
    # A snippet may show the config and leave out its use.
    if not config and load_behind(script.trainer_call.given(0, "model")) is None:
        config = next(filter(is_adapter_config, reversed(script.doings.calls)), None)
    if not isinstance(config, Thing):
        return
    if config.name == "get_peft_config" and isinstance(flags := config.given(0), Thing):
        take_adapter_flags(script, flags.options)
        return
    script.take("adapter", config.name if is_adapter_config(config) else "LoraConfig", config.place)
    script.take_all(config.options, names.ADAPTING)
    script.stated.merge(config.options)
    if not is_adapter_config(config) and "r" not in config.options and script.tool != "Unsloth":
        script.unresolved["rank"] = "the adapter's config", config.place or script.trainer_call.place


def is_adapter_config(thing: Any) -> bool:
    return isinstance(thing, Thing) and thing.arguments is not None and bool(_ADAPTER.fullmatch(thing.name))


def take_adapter_flags(script: Script, flags: Options) -> None:
    for switch in [
        key for key in ("use_peft", "use_lora", "use_peft_lora", "lora") if flags.get(key) is True
    ]:
        script.take("adapter", "LoraConfig", flags.places.get(switch))
        script.default(**names.TOOLS["TRL"]["adapter_defaults"])
    script.take_all(flags, names.ADAPTING | {"lora_r": "rank", "lora_target_modules": "targets"})
    # Only Axolotl passes a string on to PEFT, which takes it for a regular expression.
    if isinstance(script.targets, str) and script.tool != "Axolotl":
        words = [each.strip() for each in script.targets.split(",")]
        script.targets = "all-linear" if words in (["all"], ["all-linear"]) else tuple(words)
