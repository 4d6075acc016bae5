"""Rotary settings under the names of transformers 4 too, which Ollama reads. Without them it takes a default."""

import copy
from typing import Any

from snugtune.models.configs import parse_config, text_stacks
from snugtune.spec.errors import InputError


def with_older_rope_names(raw: dict[str, Any]) -> dict[str, Any]:
    """Unchanged if transformers would then read other settings from it."""
    before, changed = _rotary_settings(raw), copy.deepcopy(raw)
    for path, parameters in before.items():
        settings = changed
        for key in path:
            settings = settings.get(key) or settings
        if "rope_parameters" in settings:
            settings |= _older(parameters)
    try:
        return changed if _rotary_settings(changed) == before else raw
    except InputError:
        return raw


def _rotary_settings(raw: dict[str, Any]) -> dict[tuple[str, ...], Any]:
    stacks = text_stacks(parse_config("The model", copy.deepcopy(raw)))
    return {path: _untyped(vars(stack).get("rope_parameters") or {}) for path, stack in stacks.items()}


def _untyped(parameters: Any) -> Any:
    """Without `type`, which is the older name of `rope_type`."""
    if not isinstance(parameters, dict):
        return parameters
    return {key: _untyped(value) for key, value in parameters.items() if key != "type"}


def _older(parameters: dict[str, Any]) -> dict[str, Any]:
    far, near = parameters.get("full_attention") or parameters, parameters.get("sliding_attention") or {}
    scaling = {key: value for key, value in far.items() if key != "rope_theta"}
    is_scaled = far.get("rope_type", "default") != "default"
    older = {
        "rope_theta": far.get("rope_theta"),
        "rope_local_base_freq": near.get("rope_theta"),
        "partial_rotary_factor": far.get("partial_rotary_factor"),
        "rope_scaling": scaling | {"type": far["rope_type"]} if is_scaled else None,
    }
    return {key: value for key, value in older.items() if value is not None}
