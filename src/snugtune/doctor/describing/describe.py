"""From all that the user brought to one description of the run."""

import re
from pathlib import Path

from snugtune.doctor.describing import engine, names
from snugtune.doctor.describing.configs import describe_config
from snugtune.doctor.describing.data import describe_data
from snugtune.doctor.describing.model import describe_model, is_load, load_behind
from snugtune.doctor.describing.recipe import apply_library_defaults, describe_recipe, find_trainer
from snugtune.doctor.python.library import Host
from snugtune.doctor.python.program import follow
from snugtune.doctor.reading.files import Material
from snugtune.doctor.script import Script
from snugtune.doctor.values import Options

_ADAPTER_WORD = re.compile(r"(?i)\b(?:q?lora|peft|adapter)\b")


def describe(
    material: Material, capability: float | None, cards: int | None, processes: int | None
) -> Script:
    """`cards` and `processes` are None where the user did not say."""
    launched, place = engine.launched_processes(material)
    processes = processes or launched
    devices = max(cards or 1, processes or 1)
    host = Host(capability, devices, processes or devices)
    script = _describe_on(material, host)
    visible = engine.visible_cards(script)
    if visible:
        devices = max(min(visible, cards or visible), processes or 1)
    spawned = [call.options.get("num_processes") for call in script.calls("notebook_launcher")]
    processes = processes or next((each for each in spawned if type(each) is int and 1 <= each <= 4096), None)

    # With no launcher in sight, automatic placement shows one process, and anything else one for each card.
    is_plain = material.launch.program == "python" or processes == 1
    is_spread = script.load is not None and script.device_map == "auto"
    is_alone = processes is None and script.engine == "local" and (is_plain or is_spread)
    final = Host(capability, max(devices, processes or 1), 1 if is_alone else processes or devices)
    if final != host:
        script = _describe_on(material, final)
    script.devices, script.processes = final.devices, final.processes
    if processes:
        script.places["processes"] = place
    script.use_cpu |= visible == 0
    if script.load is None and script.processes > 1 and not script.places.get("device_map"):
        script.device_map = None
    is_copied = is_alone and script.trainer and script.device_map != "auto" and not script.is_quantized
    if is_copied and script.devices > 1:
        script.is_one_process, script.processes = True, script.devices
    if script.engine == "local" and script.processes > 1:
        script.engine = "ddp"
    return script


def is_recognized(script: Script) -> bool:
    has_model = script.load or script.adapter or script.is_quantized
    return bool(script.trainer or has_model or script.place("engine", "processes"))


def configs_beside(script: Script, material: Material) -> list[Path]:
    """The DeepSpeed config and the list of data sets that the script names, if they were not given and are there."""
    name = script.options.get("deepspeed") or engine.launcher_settings(material).get("deepspeed_config_file")
    wanted = [name] * ("zero_stage" in script.unresolved and isinstance(name, str) and name.endswith(".json"))
    if script.tool == "LLaMA-Factory" and "data" in script.unresolved:
        wanted.append(f"{script.options.get('dataset_dir') or 'data'}/dataset_info.json")
    return [path for each in wanted if (path := beside(str(each), material)) and path.is_file()]


def beside(name: str, material: Material) -> Path | None:
    """A path in a script is looked for beside the files that were given, and then from the working folder."""
    for folder in (*(Path(file).parent for file in material.files), Path()):
        try:
            if (folder / name).exists():
                return folder / name
        except (OSError, ValueError):
            return None
    return None


def _describe_on(material: Material, host: Host) -> Script:
    flags = Options().merge(material.settings).merge(material.launch.flags)
    script = Script(doings=follow(material.code, flags, material.launch.environment, host))
    if any(is_load(call) and call.owner_name.startswith("Fast") for call in script.doings.calls):
        script.tool = "Unsloth"
    find_trainer(script)
    if is_parsed := bool(script.calls("parse_dataclasses")):
        script.take_all(flags, names.FLAGS)
    if script.trainer or not describe_config(script, material, host):
        describe_model(script)
        describe_recipe(script)
        describe_data(script)
        _ask_about_adapter(script, material)
    # A flag may be the script's own, and not the library's.
    is_own = (is_parsed or not script.doings.calls) and not script.has_trl_defaults
    script.note_removed(Options().merge(script.options, but=["max_seq_length"] * is_own), "arguments")
    for thing in (*script.doings.imports, *script.doings.calls):
        if thing.owner_name in ("peft", "trl", "transformers") and thing.name not in script.outdated:
            (used := Options()).put(thing.name, None, thing.place)
            script.note_removed(used, thing.owner_name)
    engine.describe_engine(script, material, script.options)
    apply_library_defaults(script)
    return script


def _ask_about_adapter(script: Script, material: Material) -> None:
    """That no adapter is in sight proves that there is none only in a whole script."""
    trainer, given = script.trainer_call, script.trainer_call.given(0, "model")
    # A loop of the script's own shows what it trains, and a log raises no such question.
    is_shown = not script.trainer and (script.place("trainer") or not script.load)
    if script.adapter or is_shown or script.stated.get("full_finetuning"):
        return
    is_excerpt = not (trainer.owner and trainer.place) or trainer.place.file in material.posts
    is_hinted = script.is_quantized or any(_ADAPTER_WORD.search(each.text) for each in material.text)
    if (is_excerpt and is_hinted) or not (isinstance(given, str) or load_behind(given)):
        question = "No adapter is in sight. Is one added in code that was not given?"
        script.guesses["adapter"] = question, "If so, give that part too."
