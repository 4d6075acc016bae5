"""A run that is set by a config or by flags alone: of Axolotl, LLaMA-Factory, TRL or a script that was not given."""

import re
from pathlib import PurePath
from typing import Any

from snugtune.doctor.describing import names
from snugtune.doctor.describing.entries import take_entries, take_named_sets
from snugtune.doctor.describing.model import take_adapter_flags, take_loading
from snugtune.doctor.describing.recipe import OBJECTIVE, take_arguments
from snugtune.doctor.python.expressions import Doings
from snugtune.doctor.python.library import Host
from snugtune.doctor.reading.files import Material
from snugtune.doctor.script import Script
from snugtune.doctor.values import Options

_OF_A_CONFIG = {"model_name_or_path", "sequence_len"}
_OF_ANY_TRAINER = {*names.TRAINING, "model_name_or_path", "deepspeed"} - {"seed", "max_length", "beta"}
_OF_ONE_OBJECTIVE = {"num_generations": "grpo", "reward_funcs": "grpo", "desirable_weight": "kto"}
_OF_ONE_OBJECTIVE |= dict.fromkeys(("beta", "max_prompt_length"), "dpo")
# Without `do_train: true`, these show that a LLaMA-Factory config is for another of its commands.
_NOT_OF_TRAINING = {"do_train", "do_eval", "do_predict", "task", "export_dir", "infer_backend"}


def describe_config(script: Script, material: Material, host: Host) -> bool:
    """False if there is none."""
    doings, launch = script.doings, material.launch
    # It may be JSON, or a notebook's dict. A notebook has others, for chatting and exporting.
    given = (each for call in doings.calls for each in (call.options, call.given(0)))
    values = (*doings.dicts, *doings.variables.values(), *given)
    dicts = [each for each in values if isinstance(each, Options) and each.keys() & _OF_A_CONFIG]
    fullest = max(dicts, key=lambda each: len(each.keys() & _OF_ANY_TRAINER), default=Options())
    config = Options().merge(fullest).merge(material.settings)
    flags = Options().merge(config).merge(launch.flags)
    # Many scripts have flags such as --base_model, so a mark must stand in a config, or be one tool's alone.
    marks = config.keys() | (flags.keys() & {"finetuning_type", "use_peft"}) | {launch.program}
    is_trl = launch.program == "trl" or OBJECTIVE.fullmatch(PurePath(launch.script).stem)
    tools = [name for name, tool in names.TOOLS.items() if marks & set(tool.get("marks", ()))]
    tool = next(iter(tools), "TRL" if is_trl else "")
    has_script = tool in ("", "TRL") and script.calls("from_pretrained")
    if has_script or not (tool or flags.keys() & _OF_ANY_TRAINER):
        return False
    script.tool, script.trainer, script.options = tool, "Trainer", flags
    script.doings = Doings(dicts=doings.dicts, environment=doings.environment)
    script.places["trainer"] = launch.place or next(iter(flags.places.values()))
    script.default(**names.TOOLS.get(tool, {}).get("defaults", {}))
    nested = [key for key in ("trl", "special_tokens") if isinstance(flags.get(key), Options)]
    # Axolotl's "auto" is the same as saying nothing.
    flags = Options().merge(flags, but=nested + [key for key in ("bf16", "tf32") if flags.get(key) == "auto"])
    for key in nested:
        flags.merge(script.options[key], prefix=key)
    script.stated.merge(script.options, but=nested)
    take_loading(script, flags)
    script.take_all(flags, names.FLAGS)
    take_arguments(script, flags)
    script.take_all(flags, names.TOOLS.get(tool, {}).get("keys", {}))
    take_adapter_flags(script, flags)
    take_entries(script, flags)
    if tool in ("", "TRL"):
        _trl(script, flags, material)
        return True
    (_axolotl if tool == "Axolotl" else _llama_factory)(script, flags)
    # Both load the model in the 16-bit type that they train in, or else in the card's.
    is_bf16 = script.bf16 or (not script.fp16 and (host.capability or 0) >= 8)
    half = "bf16" if is_bf16 else "fp16"
    if tool == "Axolotl" and not (script.fp16 or script.place("bf16")):
        script.default(**{half: True})
    is_narrow = script.adapter or flags.get("pure_bf16") is True or (tool == "Axolotl" and script.bf16)
    script.default(weights=half if is_narrow else "fp32", compute_dtype=half)
    script.evaluates |= bool(script.held_out)
    return True


def _trl(script: Script, flags: Options, material: Material) -> None:
    script.packing |= "block_size" in flags
    script.frozen_embeddings = flags.get("freeze_embeds") is True
    if not script.tool:
        return
    # A config does not name its trainer: the command does.
    if named := OBJECTIVE.search(PurePath(material.launch.script).stem):
        script.objective = named[0].lower()
    elif guessed := _likely_objective(flags):
        script.objective = guessed
        question = f"The config names no trainer. Is it for {guessed.upper()}, as its keys or names suggest?"
        script.guesses["objective"] = question, "Give the command that runs it too."
    script.trainer, script.has_trl_defaults = f"{script.objective.upper()}Trainer", True
    script.default(weights="fp32")


def _likely_objective(flags: Options) -> str | None:
    shown = [objective for key, objective in _OF_ONE_OBJECTIVE.items() if key in flags]
    file = PurePath(place.file if (place := flags.places.get("model_name_or_path")) else "")
    hints = OBJECTIVE.findall(f"{file.name} {file.parent.name} {flags.get('output_dir')}".lower())
    if not shown:
        # A name alone is too weak a sign to refuse the job on, or to overrule one that says SFT.
        hints = [each for each in hints if each in names.OBJECTIVES and "sft" not in hints]
    return next((each for each in (*hints, *shown) if each != "sft"), None)


def _axolotl(script: Script, flags: Options) -> None:
    _take_adapter(script, flags, "adapter", flags.get("adapter"))
    if flags.get("lora_target_linear") is True:
        targets = ["all-linear", *(script.targets if isinstance(script.targets, tuple) else ())]
        script.take("targets", targets, flags.places.get("lora_target_linear"), "lora_target_linear")
    if type(batch := flags.get("batch_size")) is int:
        script.take("accumulation", batch // script.micro_batch, flags.places.get("batch_size"), "batch_size")
    if flags.get("flash_attention") is True:
        script.take("attention", "flash_attention_2", flags.places.get("flash_attention"))
    if script.objective == "ipo":
        script.objective, script.loss = "dpo", "ipo"
    if flags.get("reward_model") is True or flags.get("process_reward_model") is True:
        script.objective = "reward"
    # Where both are asked for, it takes bf16.
    script.fp16 &= not script.bf16
    script.default(eval_batch=script.micro_batch)
    script.drops_long = flags.get("excess_length_strategy") in (None, "drop")
    # Its LoRA kernels are on unless the config sets one of them, or the base is in 8 bits.
    kernels = [value for key, value in flags.items() if re.fullmatch(r"lora_\w+_kernel", str(key))]
    if flags.get("plugins") or any(kernels) or (script.adapter and not (kernels or script.int8)):
        script.other_kernels = "Axolotl"


def _llama_factory(script: Script, flags: Options) -> None:
    _take_adapter(script, flags, "finetuning_type", flags.get("finetuning_type", "lora"))
    take_named_sets(script, flags)
    script.default(alpha=2.0 * script.rank, packing=script.objective == "pt")
    script.objective = {"pt": "sft", "rm": "reward"}.get(script.objective, script.objective)
    if script.objective == "dpo" and script.loss in ("orpo", "simpo"):
        script.objective = str(script.loss)
    is_for_chat = "adapter_name_or_path" in flags and "dataset" not in flags
    if flags.get("do_train") is not True and (is_for_chat or flags.keys() & _NOT_OF_TRAINING):
        script.objective = "no training"
    if (bits := flags.get("quantization_bit")) in (4, 8):
        script.take("four_bit" if bits == 4 else "int8", True, flags.places.get("quantization_bit"))
    if flags.get("disable_gradient_checkpointing") is True:
        script.take("checkpointing", False, flags.places.get("disable_gradient_checkpointing"))
    if flags.get("flash_attn") in ("fa2", "disabled"):
        attention = "eager" if flags["flash_attn"] == "disabled" else "flash_attention_2"
        script.take("attention", attention, flags.places.get("flash_attn"))
    for key, kernels in (("use_unsloth", "Unsloth"), ("enable_liger_kernel", "Liger")):
        script.other_kernels = kernels if flags.get(key) is True else script.other_kernels


def _take_adapter(script: Script, flags: Options, key: str, kind: Any) -> None:
    if kind == "freeze":
        script.freezes_others = True
    elif kind not in (None, "full"):
        name = "LoraConfig" if kind in ("lora", "qlora") else kind
        script.take("adapter", name, flags.places.get(key), key)
