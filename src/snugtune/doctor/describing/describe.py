"""From all that the user brought to one description of the run."""

from pathlib import Path

from snugtune.doctor.describing import engine, names
from snugtune.doctor.describing.data import describe_data
from snugtune.doctor.describing.model import describe_model, take_adapter_flags, take_loading
from snugtune.doctor.describing.outdated import note_outdated, note_outdated_imports
from snugtune.doctor.describing.recipe import (
    apply_library_defaults,
    describe_recipe,
    find_trainer,
    take_arguments,
)
from snugtune.doctor.python.library import Host
from snugtune.doctor.python.program import follow
from snugtune.doctor.reading.files import Material
from snugtune.doctor.script import Script
from snugtune.doctor.values import Options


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
    return bool(
        script.trainer
        or script.load
        or script.adapter
        or script.is_quantized
        or script.place("engine", "processes")
    )


def config_beside(script: Script, material: Material) -> Path | None:
    """The DeepSpeed config that the script names, if it was not given and is there to be read."""
    name = script.options.get("deepspeed") or engine.launcher_settings(material).get("deepspeed_config_file")
    if "zero_stage" not in script.unresolved or not isinstance(name, str) or not name.endswith(".json"):
        return None
    return beside(name, material)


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
    find_trainer(script)
    is_parsed = bool(script.calls("parse_dataclasses"))
    if not script.trainer and not script.calls("from_pretrained"):
        # The script itself was not given. Its arguments may be in a JSON file.
        for entries in script.doings.dicts:
            flags = Options().merge(entries).merge(flags) if "model_name_or_path" in entries else flags
        if flags.keys() & (names.TRAINING.keys() | {"model_name_or_path", "deepspeed"}) - {
            "seed",
            "max_length",
        }:
            _take_flags(script, flags, material)
    elif is_parsed:
        script.take_all(flags, names.FLAGS)
    # A parser hands each dataclass its own fields, so a flag there may be the script's and not the library's.
    own = script.options.keys() & {"max_seq_length"} if is_parsed and not script.has_trl_defaults else set()
    note_outdated(script, script.options, "arguments")
    script.outdated = [each for each in script.outdated if each.old not in own]
    note_outdated_imports(script)
    describe_model(script)
    describe_recipe(script)
    describe_data(script)
    engine.describe_engine(script, material, script.options)
    apply_library_defaults(script)
    return script


def _take_flags(script: Script, flags: Options, material: Material) -> None:
    launch = material.launch
    script.has_trl_defaults = (
        launch.program == "trl" or launch.script.endswith("sft.py") or "use_peft" in flags
    )
    script.trainer = "SFTTrainer" if script.has_trl_defaults else "Trainer"
    script.options = Options().merge(flags)
    script.places["trainer"] = launch.place or next(iter(flags.places.values()))
    script.take_all(flags, names.FLAGS)
    script.packing, script.frozen_embeddings = "block_size" in flags, flags.get("freeze_embeds") is True
    script.weights = "fp32" if script.has_trl_defaults else None
    take_loading(script, flags)
    take_adapter_flags(script, flags)
    take_arguments(script, flags)
    if not script.has_trl_defaults:
        script.options.pop("max_seq_length", None)
