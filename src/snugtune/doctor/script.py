"""A training script's settings, under the doctor's own names, with the libraries' defaults."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from snugtune.doctor.describing.names import GONE
from snugtune.doctor.python.expressions import Doings
from snugtune.doctor.values import Options, Place, Thing, scalar_of
from snugtune.spec.diagnosis import ScriptFinding
from snugtune.spec.findings import Severity

DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_T5_NAME = re.compile(
    r"(?<![a-z0-9])(?:m|um|by|long|code)?t5|ul2|(?<![a-z0-9])m?t0(?![a-z0-9])|flan", re.IGNORECASE
)


def _number(least: float, most: float, whole: bool = False) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        value = scalar_of(value) if isinstance(value, str) else value
        is_valid = type(value) in (int, float) and least <= value <= most and not (whole and value % 1)
        return (int(value) if whole else float(value)) if is_valid else None

    return convert


def _switch(value: Any) -> bool | None:
    return bool(value) if isinstance(value, int) else None


def _text(value: Any) -> str | None:
    """It may be looked up as a path, or printed."""
    is_plain = isinstance(value, str) and 0 < len(value) <= 1000 and value.isprintable()
    return value if is_plain and max(map(len, value.encode().split(b"/"))) <= 255 else None


def _word(value: Any) -> str | None:
    """A string, or a member of a library's enum."""
    is_member = isinstance(value, Thing) and value.name.isupper() and value.owner_name[:1].isupper()
    return (_text(value.name if is_member else value) or "").lower() or None


def _dtype(value: Any) -> str | None:
    names = {spelling: name for name, long in DTYPE_NAMES.items() for spelling in (name, long)}
    return (names | {"auto": "auto"}).get((_text(value) or "").removeprefix("torch."))


def _names(value: Any) -> tuple[str, ...] | str | None:
    is_list = isinstance(value, list | tuple) and all(map(_text, value))
    return tuple(dict.fromkeys(value)) if is_list else _text(value)


def _sources(value: Any) -> tuple[str, ...] | str | None:
    return _names([value] if isinstance(value, str) else value)


def _setting(default: Any, convert: Callable[[Any], Any]) -> Any:
    return field(default=default, metadata={"convert": convert})


_COUNT, _LENGTH, _SHARE = _number(1, 2**16, True), _number(2, 2**20, True), _number(0, 0.999)


@dataclass
class Script:
    # Whose keys and defaults apply beside those of transformers: a name in `names.yaml`, or empty.
    tool: str = ""

    # The model, and how it is loaded
    model: str | None = _setting(None, _text)
    model_class: str = ""
    tokenizer: str | None = _setting(None, _text)
    weights: str | None = _setting(None, _dtype)
    attention: str | None = _setting(None, _word)
    # "auto" spreads the layers, "first" puts every copy on one card, and "own" gives each process its own.
    device_map: str | None = _setting(None, _word)
    int8: bool = _setting(False, _switch)
    four_bit: bool = _setting(False, _switch)
    compute_dtype: str | None = _setting(None, _dtype)
    double_quant: bool = _setting(False, _switch)
    # PEFT's preparation of a quantized model casts all other weights to fp32.
    is_upcast: bool = False
    rope_scaling: float | None = _setting(None, _number(1, 1024))
    frozen_embeddings: bool = False
    freezes_others: bool = _setting(False, _switch)

    # The adapter, by the name of its config class
    adapter: str | None = _setting(None, _text)
    rank: int = _setting(8, _number(1, 4096, True))
    alpha: float = _setting(8.0, _number(1e-6, 1e6))
    lora_dropout: float = _setting(0.0, _SHARE)
    targets: tuple[str, ...] | str | None = _setting(None, _names)
    saved_modules: tuple[str, ...] | str = _setting((), _names)
    task_type: str | None = _setting(None, _word)
    dora: bool = _setting(False, _switch)
    rslora: bool = _setting(False, _switch)
    lora_plus: float | None = _setting(None, _number(1, 1000))
    # Whether adapters take the base's dtype, and not fp32.
    narrow_adapters: bool = False

    # The recipe. The trainer is a class name, or empty for a loop of the script's own.
    trainer: str = ""
    has_trl_defaults: bool = False
    micro_batch: int = _setting(8, _COUNT)
    accumulation: int = _setting(1, _COUNT)
    finds_batch: bool = _setting(False, _switch)
    epochs: float = _setting(3.0, _number(1e-6, 1e6))
    max_steps: int = _setting(-1, _number(-1, 1e9, True))
    lr: float = _setting(5e-5, _number(0, 1e3))
    schedule: str = _setting("linear", _word)
    # A share of the run if under 1.
    warmup: float = _setting(0.0, _number(0, 1e9))
    weight_decay: float = _setting(0.0, _number(0, 1e3))
    max_grad_norm: float = _setting(1.0, _number(0, 1e9))
    label_smoothing: float = _setting(0.0, _SHARE)
    seed: int = _setting(42, _number(0, 2**32 - 1, True))
    optimizer: str = _setting("adamw_torch_fused", _word)
    fp16: bool = _setting(False, _switch)
    bf16: bool = _setting(False, _switch)
    tf32: bool = _setting(False, _switch)
    checkpointing: bool = _setting(False, _switch)
    use_cpu: bool = _setting(False, _switch)
    # Libraries whose kernels the estimate does not follow.
    other_kernels: str | None = _setting(None, _text)

    objective: str = _setting("sft", _word)
    loss: tuple[str, ...] | str | None = _setting(None, _names)
    beta: float | None = _setting(None, _number(0, 1000))
    sft_weight: float | None = _setting(None, _number(0, 1000))
    undesirable_weight: float | None = _setting(None, _number(1e-6, 1000))
    generations: int | None = _setting(None, _number(2, 1024, True))

    # The data
    data: tuple[str, ...] = _setting((), _sources)
    eval_data: tuple[str, ...] = _setting((), _sources)
    held_out: float | None = _setting(None, lambda value: _SHARE(value) or _number(0, 1e9, True)(value))
    prompt: str | None = _setting(None, _text)
    response: str | None = _setting(None, _text)
    drops_long: bool = False
    examples: int | None = _setting(None, _number(1, 1e12, True))
    max_length: int | None = _setting(None, _LENGTH)
    max_target_length: int | None = _setting(None, _LENGTH)
    pads_to_limit: bool = _setting(False, _switch)
    packing: bool = _setting(False, _switch)

    # Evaluation
    evaluates: bool = _setting(False, _switch)
    eval_batch: int = _setting(8, _COUNT)
    generates: bool = _setting(False, _switch)
    beams: int = _setting(1, _COUNT)
    generation_length: int | None = _setting(None, _LENGTH)

    # The machine
    devices: int = 1
    processes: int = _setting(1, _number(1, 4096, True))
    # One process that copies the model to each card, as `nn.DataParallel` does.
    is_one_process: bool = False
    engine: str = _setting("local", _word)
    zero_stage: int = _setting(0, _number(0, 3, True))
    offload_optimizer: bool = _setting(False, _switch)
    offload_parameters: bool = _setting(False, _switch)
    # None for "auto", which the trainer makes the square of the hidden size.
    bucket_size: int | None = _setting(500_000_000, _number(1, 2**31, True))
    loss_scale_power: int = _setting(16, _number(0, 128, True))

    # Where each setting that is no default was written, and those whose values could not be worked out.
    places: dict[str, Place | None] = field(default_factory=dict)
    unresolved: dict[str, tuple[str, Place | None]] = field(default_factory=dict)
    # The settings that were guessed, each with a question and how to answer it.
    guesses: dict[str, tuple[str, str]] = field(default_factory=dict)
    # Every key that was written, and the setting that each was taken for.
    stated: Options = field(default_factory=Options)
    spellings: dict[str, str] = field(default_factory=dict)
    # The options that the libraries have removed, each with what took its place.
    outdated: Options = field(default_factory=Options)
    # What the settings were read from, for the rules that look closer.
    doings: Doings = field(default_factory=Doings)
    load: Thing | None = None
    trainer_call: Thing = field(default_factory=Thing)
    options: Options = field(default_factory=Options)
    deepspeed: Options = field(default_factory=Options)

    def take(self, name: str, value: Any, place: Place | None, spelling: str = "") -> None:
        """None leaves the default, as it does in the libraries."""
        if value is None:
            return
        self.spellings[spelling] = name
        converted = self.__dataclass_fields__[name].metadata["convert"](value)
        if converted is None:
            self.unresolved[name] = spelling or name, place
            return
        setattr(self, name, converted)
        self.places[name] = place
        self.unresolved.pop(name, None)

    def take_all(self, options: Options, names: Mapping[str, str]) -> None:
        for spelling, name in names.items():
            self.take(name, options.get(spelling), options.places.get(spelling), spelling)

    def default(self, **values: Any) -> None:
        for name in values.keys() - self.places.keys():
            setattr(self, name, values[name])

    def note_removed(self, options: Options, group: str) -> None:
        """Unsloth keeps the old names working."""
        for old in (each for each in options if each in GONE[group] and self.tool in ("", "TRL")):
            self.outdated.put(old, GONE[group][old], options.places.get(old))

    def place(self, *names: str) -> Place | None:
        """Of the first of these settings that the script states."""
        return next(filter(None, map(self.places.get, names)), None)

    def calls(self, *names: str) -> list[Thing]:
        return [call for call in self.doings.calls if call.name in names]

    @property
    def is_older(self) -> bool:
        """Whether its options show that it runs on transformers 4."""
        return bool(self.outdated)

    @property
    def is_quantized(self) -> bool:
        return self.int8 or self.four_bit

    @property
    def is_split(self) -> bool:
        return self.device_map == "auto" and self.devices > 1 and self.processes == 1

    @property
    def method(self) -> str:
        is_adapted = self.adapter or (self.is_quantized and "adapter" in self.guesses)
        return "lora" if is_adapted else "galore" if "galore" in self.optimizer else "full"

    @property
    def batch_size(self) -> int:
        return self.micro_batch * self.accumulation * self.processes

    @property
    def sounds_like_t5(self) -> bool:
        return "T5" in self.model_class or bool(_T5_NAME.search((self.model or "").rpartition("/")[2]))


def finding(
    code: str, severity: Severity, place: Place | None, message: str, fix: str = "", cost: float = 1.0
) -> ScriptFinding:
    where: dict[str, Any] = place._asdict() if place else {}
    return ScriptFinding(code=code, severity=severity, message=message, fix=fix, cost=cost, **where)
