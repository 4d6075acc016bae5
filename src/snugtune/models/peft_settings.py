"""A job's adapter in the words of PEFT's config, spelled so that PEFT finds the same layers."""

import re
from typing import Any

from transformers.pytorch_utils import Conv1D

from snugtune.models.targets import (
    EXPERT_LAYERS,
    adapted_parameters,
    endings,
    linear_layers,
    matches,
    short_names_of,
)
from snugtune.models.towers import left_out, outermost
from snugtune.spec.job import Job

# What `lora_settings` writes for a multimodal model: anywhere but in these towers, these targets.
_OUTSIDE_TOWERS = (r"(?!(?:", r")\.)(?:.*\.)?(?:", ")")


def lora_settings(model: Any, job: Job) -> dict[str, Any]:
    """The job's adapter, in the words of PEFT's `LoraConfig`."""
    assert job.rank and job.alpha is not None and job.targets is not None
    parameters = adapted_parameters(model, job.targets)
    of_weights = [
        each for each in job.targets if "." in each and any(matches(name, (each,)) for name in parameters)
    ]
    settings = {
        "task_type": "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        "r": job.rank,
        "lora_alpha": int(job.alpha) if job.alpha.is_integer() else job.alpha,
        "lora_dropout": job.lora_dropout,
        "target_modules": _peft_targets(model, tuple(each for each in job.targets if each not in of_weights)),
        "fan_in_fan_out": any(
            isinstance(module, Conv1D) and matches(name, job.targets)
            for name, module in model.named_modules()
        ),
    }
    settings |= {f"use_{name}": True for name in ("rslora", "dora") if getattr(job, name)}
    if not parameters:
        return settings
    stacks = [re.escape(each) for each in endings(name for name, each in parameters.items() if each.experts)]
    return settings | {
        "target_parameters": of_weights,
        # PEFT refuses any beside those.
        "lora_dropout": 0.0,
        "rank_pattern": dict.fromkeys(stacks, job.expert_rank),
        "alpha_pattern": dict.fromkeys(
            stacks, job.lora_scale * (job.expert_rank or 0) ** (0.5 if job.rslora else 1)
        ),
    }


def _peft_targets(model: Any, targets: tuple[str, ...]) -> list[str] | str:
    """Spelled so that PEFT finds these layers in the whole published model, and nothing else."""
    is_in_towers = any(matches(name, targets) for name in left_out(model))
    stacks = set(short_names_of(name for name, each in model.named_parameters() if each.dim() == 3)) - {
        "weight"
    }
    # PEFT takes `up_proj` for the experts' stacked `gate_up_proj` too, and there reads a pattern as short names.
    if stacks and any(is_in_towers or each in (*EXPERT_LAYERS, *stacks, "gate") for each in targets):
        return [name for name in linear_layers(model) if matches(name, targets)]
    if not is_in_towers:
        return list(targets)
    start, middle, end = _OUTSIDE_TOWERS
    towers, names = ("|".join(map(re.escape, each)) for each in (outermost(left_out(model)), targets))
    return start + towers + middle + names + end


def targets_in_pattern(pattern: str) -> tuple[str, ...] | None:
    """None unless `lora_settings` wrote it."""
    names = r"((?:\w|\\\.|\|)+)"
    found = re.fullmatch(names.join(map(re.escape, _OUTSIDE_TOWERS)), pattern)
    return tuple(found[2].replace("\\", "").split("|")) if found else None
