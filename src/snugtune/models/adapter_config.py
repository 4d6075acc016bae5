"""PEFT's adapter_config.json. A setting is accepted only if its effect on the logits is known to be reproduced."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import regex
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from snugtune.models.peft_settings import targets_in_pattern
from snugtune.models.targets import matches
from snugtune.spec.errors import InputError

CONFIG_FILE = "adapter_config.json"
_PATTERN_SECONDS = 1
# These change no logit of a trained adapter, or only together with a setting that is refused.
_INERT = (
    *("peft_version", "auto_mapping", "inference_mode", "lora_dropout", "fan_in_fan_out", "layers_pattern"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
)
_ACCEPTED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_2_SEQ_LM"),
    "bias": ("none",),
    # The others, such as PiSSA and OLoRA, also change the base's weights.
    "init_lora_weights": (True, "gaussian", "orthogonal", "eva"),
}

Rank = Annotated[int, Field(ge=1, le=4096)]
Alpha = Annotated[float, Field(gt=0)]


class AdapterConfig(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Rank
    lora_alpha: Alpha
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, Alpha] = {}
    # A single string is a regular expression.
    target_modules: tuple[str, ...] | str | None = None
    target_parameters: tuple[str, ...] = ()
    exclude_modules: tuple[str, ...] | str | None = None
    layers_to_transform: tuple[int, ...] | int | None = None
    modules_to_save: tuple[str, ...] = ()
    ensure_weight_tying: bool = False

    @classmethod
    def read(cls, path: Path, folder: str) -> "AdapterConfig":
        try:
            given = json.loads(path.read_text(encoding="utf-8-sig")).items()
        except (OSError, ValueError, AttributeError, RecursionError) as error:
            raise damaged(folder, f"{CONFIG_FILE} does not describe a LoRA adapter ({error})") from error
        unknown = [
            f"{key}={json.dumps(value)[:60]}"
            for key, value in given
            if value and key not in (*cls.model_fields, *_INERT) and value not in _ACCEPTED.get(key, ())
        ]
        if unknown:
            raise unsupported(folder, " and ".join(unknown))
        try:
            return cls.model_validate({key: value for key, value in given if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"{CONFIG_FILE} does not describe a LoRA adapter ({first['loc'][0]}: {first['msg']})"
            raise damaged(folder, problem) from error

    @property
    def plain_targets(self) -> tuple[str, ...] | None:
        """The targets, where they alone say which layers are adapted."""
        targets = self.target_modules
        if self.exclude_modules or self.layers_to_transform not in (None, ()):
            return None
        return targets_in_pattern(targets) if isinstance(targets, str) else targets

    def may_adapt(self, layer: str) -> bool:
        targets, indices = self.target_modules, self.layers_to_transform
        if self.exclude_modules and _is_named(layer, self.exclude_modules):
            return False
        if targets in (None, "all-linear") or (isinstance(targets, tuple) and layer in targets):
            return True
        numbers = {str(each) for each in ((indices,) if isinstance(indices, int) else indices or ())}
        return _is_named(layer, targets or ()) and (not numbers or not numbers.isdisjoint(layer.split(".")))

    def rank(self, layer: str) -> int:
        return _by_pattern(self.rank_pattern, layer) or self.r

    def scale(self, layer: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, layer) or self.lora_alpha, self.rank(layer)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def damaged(folder: str, problem: str) -> InputError:
    return InputError(
        f"The adapter in {folder} is damaged: {problem.rstrip('.')}.",
        "Copy it again from where it was made, or train again.",
    )


def unsupported(folder: str, setting: str) -> InputError:
    return InputError(
        f"The adapter in {folder} uses {setting}, which snugtune does not reproduce.",
        "Load it with PEFT, call merge_and_unload() and save_pretrained(), and give the merged model.",
    )


def _is_named(layer: str, names: tuple[str, ...] | str) -> bool:
    return _fits(names, layer) if isinstance(names, str) else matches(layer, names)


def _by_pattern(values: dict[str, Any], layer: str) -> Any:
    """The value of the first pattern that fits the layer's name from its start or from a dot."""
    return next((value for key, value in values.items() if _fits(rf"(?:.*\.)?(?:{key})", layer)), None)


def _fits(pattern: str, layer: str) -> bool:
    try:
        return regex.fullmatch(pattern, layer, timeout=_PATTERN_SECONDS) is not None
    except (regex.error, TimeoutError) as error:
        raise InputError(
            f"The pattern {pattern[:80]} in {CONFIG_FILE} cannot be matched: {error}.",
            "Name the layers instead.",
        ) from error
