"""How a script uses several cards: its launcher, and its DeepSpeed or FSDP settings."""

from snugtune.doctor.reading.files import Material
from snugtune.doctor.script import Script
from snugtune.doctor.values import Options, Place, Thing

_DEEPSPEED_KEYS = {"zero_optimization", "train_micro_batch_size_per_gpu"}
_OFFLOADED = {"offload_optimizer": "offload_optimizer", "offload_param": "offload_parameters"}
_HOST = ("cpu", "nvme")
_PROCESS_KEYS = ("nproc_per_node", "num_gpus", "num_processes")


def is_deepspeed_config(entries: Options) -> bool:
    has_sections = any(isinstance(entries.get(key), Options) for key in ("fp16", "bf16"))
    return has_sections or bool(entries.keys() & _DEEPSPEED_KEYS)


def launcher_settings(material: Material) -> Options:
    """accelerate's flags and its YAML have the same names."""
    settings = Options().merge(material.accelerate).merge(section(material.accelerate, "fsdp_config"))
    return settings.merge(section(material.accelerate, "deepspeed_config")).merge(
        material.launch.launcher_flags
    )


def launched_processes(material: Material) -> tuple[int | None, Place | None]:
    settings = launcher_settings(material)
    for key in _PROCESS_KEYS:
        if type(count := settings.get(key)) is int and 1 <= count <= 4096:
            return count, settings.places[key]
    if isinstance(cards := settings.get("include"), str):
        return cards.count(",") + 1, settings.places["include"]
    is_single = material.launch.program == "torchrun" and "nproc_per_node" not in settings
    is_single |= settings.get("distributed_type") == "NO"
    return (1, material.launch.place) if is_single else (None, None)


def visible_cards(script: Script) -> int | None:
    cards = script.doings.environment.get("CUDA_VISIBLE_DEVICES")
    if not isinstance(cards, str) or "$" in cards:
        return None
    return len([card for card in cards.split(",") if card.strip() not in ("", "-1")])


def describe_engine(script: Script, material: Material, options: Options) -> None:
    """`options` are the trainer's arguments."""
    launcher = launcher_settings(material)
    precision = launcher.get("mixed_precision")
    if precision in ("fp16", "bf16") and not script.place("fp16", "bf16"):
        script.take(precision, True, launcher.places["mixed_precision"])
    if "accumulation" not in script.places and type(launcher.get("gradient_accumulation_steps")) is int:
        script.take_all(launcher, {"gradient_accumulation_steps": "accumulation"})

    kind = launcher.get("distributed_type")
    configs = list(filter(is_deepspeed_config, script.doings.dicts))
    given = options.get("deepspeed")
    is_launched = kind == "DEEPSPEED" or launcher.get("use_deepspeed") is True
    fsdp, words = section(options, "fsdp_config"), options.get("fsdp")
    launched_at = launcher.places.get("distributed_type") or material.launch.place
    if configs or is_launched or isinstance(given, str):
        script.take("engine", "deepspeed", options.places.get("deepspeed") or launched_at)
        if configs:
            _take_deepspeed(script, given if isinstance(given, Options) else configs[-1])
        elif "zero_stage" in launcher:
            script.take_all(launcher, {"zero_stage": "zero_stage"})
            for key, name in ((f"{key}_device", name) for key, name in _OFFLOADED.items()):
                script.take(name, launcher.get(key) in _HOST, launcher.places.get(key))
        else:
            script.zero_stage = 2
            script.unresolved["zero_stage"] = "the DeepSpeed config", script.places["engine"]
    elif kind == "FSDP" or launcher.get("use_fsdp") is True or fsdp or (words and type(words) is not Thing):
        script.take("engine", "fsdp", options.places.get("fsdp") or launched_at)
        switches = {
            str(key).removeprefix("fsdp_") for key, value in (launcher | fsdp).items() if value is True
        }
        offloads = isinstance(words, str | list) and "offload" in words
        offloads |= bool(switches & {"offload_params", "cpu_offload"})
        script.offload_parameters = script.offload_optimizer = offloads
        script.checkpointing |= "activation_checkpointing" in switches


def section(config: Options, *path: str) -> Options:
    for key in path:
        config = inner if isinstance(inner := config.get(key), Options) else Options()
    return config


def stated(config: Options) -> Options:
    """Without what the trainer fills in."""
    return Options().merge(config, but=[key for key, value in config.items() if value == "auto"])


def _take_deepspeed(script: Script, config: Options) -> None:
    script.deepspeed, zero = config, section(config, "zero_optimization")
    script.places["engine"] = config.places.get("zero_optimization") or script.places["engine"]
    script.take_all(stated(zero), {"stage": "zero_stage", "reduce_bucket_size": "bucket_size"})
    script.take_all(zero, {"cpu_offload": "offload_optimizer"})
    script.take_all(zero, dict.fromkeys(("cpu_offload_param", "cpu_offload_params"), "offload_parameters"))
    for key, name in _OFFLOADED.items():
        if section(zero, key).get("device") in _HOST:
            script.take(name, True, zero.places.get(key))
    # DeepSpeed ignores it below stage 3.
    script.offload_parameters &= script.zero_stage == 3
    script.take_all(section(config, "fp16"), {"initial_scale_power": "loss_scale_power"})
    if zero.get("reduce_bucket_size") == "auto":
        script.bucket_size = None
    fallbacks = [
        (config, "train_micro_batch_size_per_gpu", "micro_batch"),
        (config, "gradient_accumulation_steps", "accumulation"),
        (section(config, "optimizer", "params"), "lr", "lr"),
        *((section(config, dtype), "enabled", dtype) for dtype in ("fp16", "bf16")),
    ]
    for entries, key, name in fallbacks:
        if name not in script.places:
            script.take_all(stated(entries), {key: name})
