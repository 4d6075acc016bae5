"""How a script uses several cards: its launcher, and its DeepSpeed or FSDP settings."""

from typing import Any

from snugtune.doctor.reading.files import Material
from snugtune.doctor.script import Script
from snugtune.doctor.values import Options, Place, Thing

_DEEPSPEED_KEYS = {"zero_optimization", "train_micro_batch_size_per_gpu", "train_batch_size"}
_PROCESS_KEYS = ("nproc_per_node", "num_gpus", "num_processes")


def is_deepspeed_config(entries: Options) -> bool:
    has_sections = any(isinstance(entries.get(key), Options) for key in ("fp16", "bf16"))
    return has_sections or bool(entries.keys() & (_DEEPSPEED_KEYS - {"train_batch_size"}))


def launcher_settings(material: Material) -> Options:
    """accelerate's flags and its YAML have the same names."""
    return Options().merge(material.accelerate).merge(material.launch.launcher_flags)


def launched_processes(material: Material) -> tuple[int | None, Place | None]:
    settings = launcher_settings(material)
    for key in _PROCESS_KEYS:
        if type(count := settings.get(key)) is int and 1 <= count <= 4096:
            return count, settings.places[key]
    if isinstance(cards := settings.get("include"), str):
        return cards.count(",") + 1, settings.places["include"]
    is_single = material.launch.program == "torchrun" and "nproc_per_node" not in settings
    return (
        (1, material.launch.place) if is_single or settings.get("distributed_type") == "NO" else (None, None)
    )


def visible_cards(script: Script) -> int | None:
    cards = script.doings.environment.get("CUDA_VISIBLE_DEVICES")
    if not isinstance(cards, str) or "$" in cards:
        return None
    return len([card for card in cards.split(",") if card.strip() not in ("", "-1")])


def describe_engine(script: Script, material: Material, options: Options) -> None:
    """`options` are the trainer's arguments."""
    launcher = launcher_settings(material)
    if (precision := launcher.get("mixed_precision")) in ("fp16", "bf16") and not script.place(
        "fp16", "bf16"
    ):
        script.take(precision, True, launcher.places["mixed_precision"])
    if "accumulation" not in script.places and type(launcher.get("gradient_accumulation_steps")) is int:
        script.take_all(launcher, {"gradient_accumulation_steps": "accumulation"})

    kind = launcher.get("distributed_type")
    configs = list(filter(is_deepspeed_config, script.doings.dicts))
    given = options.get("deepspeed")
    is_launched = kind == "DEEPSPEED" or launcher.get("use_deepspeed") is True
    if configs or is_launched or isinstance(given, str):
        place = options.places.get("deepspeed") or launcher.places.get("distributed_type")
        script.take("engine", "deepspeed", place or material.launch.place)
        if configs:
            _take_deepspeed(script, given if isinstance(given, Options) else configs[-1])
        elif "zero_stage" in launcher:
            script.take_all(launcher, {"zero_stage": "zero_stage"})
            for key, name in (
                ("offload_optimizer_device", "optimizer"),
                ("offload_param_device", "parameters"),
            ):
                script.take(f"offload_{name}", _is_offloaded(launcher.get(key)), launcher.places.get(key))
        else:
            script.zero_stage = 2
            script.unresolved["zero_stage"] = "the DeepSpeed config", script.places["engine"]
    elif kind == "FSDP" or launcher.get("use_fsdp") is True or _asks_for_fsdp(options.get("fsdp")):
        script.take(
            "engine",
            "fsdp",
            options.places.get("fsdp") or launcher.places.get("distributed_type") or material.launch.place,
        )
        config, words = options.get("fsdp_config"), options.get("fsdp")
        offloads = (
            launcher.get("fsdp_offload_params") is True
            or (isinstance(config, Options) and config.get("cpu_offload") is True)
            or (isinstance(words, str | list) and "offload" in words)
        )
        script.offload_parameters = script.offload_optimizer = offloads
        script.checkpointing |= launcher.get("fsdp_activation_checkpointing") is True


def _asks_for_fsdp(value: Any) -> bool:
    return not isinstance(value, Thing) and bool(value)


def _is_offloaded(device: Any) -> bool:
    return device in ("cpu", "nvme")


def section(config: Options, *path: str) -> Options:
    for key in path:
        config = inner if isinstance(inner := config.get(key), Options) else Options()
    return config


def stated(config: Options) -> Options:
    """Without what the trainer fills in."""
    known = Options().merge(config)
    for key in [key for key, value in config.items() if isinstance(value, str) and value == "auto"]:
        del known[key]
    return known


def _take_deepspeed(script: Script, config: Options) -> None:
    script.deepspeed, zero = config, section(config, "zero_optimization")
    script.places["engine"] = config.places.get("zero_optimization") or script.places["engine"]
    script.take_all(stated(zero), {"stage": "zero_stage", "reduce_bucket_size": "bucket_size"})
    script.take_all(zero, {"cpu_offload": "offload_optimizer"})
    script.take_all(zero, dict.fromkeys(("cpu_offload_param", "cpu_offload_params"), "offload_parameters"))
    for key, name in (("offload_optimizer", "offload_optimizer"), ("offload_param", "offload_parameters")):
        if _is_offloaded(section(zero, key).get("device")):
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
