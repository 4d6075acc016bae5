"""A script's settings as a job for snugtune: what it learns, without how it runs."""

import math
import re
from typing import Any

from snugtune.doctor.case import Case
from snugtune.doctor.script import Script
from snugtune.doctor.targets import reach
from snugtune.spec.job import Job

# The settings of a `Script` that a `Job` has under the same name.
RECIPE = ("method", "lr", "weight_decay", "seed", "max_length", "rope_scaling")
OF_LORA = ("rank", "alpha", "lora_dropout", "dora", "rslora", "lora_plus")
OF_OBJECTIVES = {
    "sft": ["label_smoothing"],
    "dpo": ["beta", "sft_weight"],
    "kto": ["beta", "undesirable_weight"],
}
OF_OBJECTIVES["grpo"] = ["beta", "generations"]
DPO_LOSSES = {"sigmoid": "sigmoid", "ipo": "ipo", "sigmoid_norm": "normalized"}
_MEDIA = re.compile(r"\.(?:images|videos|audios)$|^processor_type$|^(?:image|video)_max_pixels$")
_MOST_AXOLOTL_WARMUP_STEPS = 100
SCHEDULES = ("linear", "cosine", "constant", "constant_with_warmup")


def why_foreign(script: Script) -> str | None:
    """Why snugtune has no job like it."""
    if script.objective == "no training":
        return "This config evaluates, serves or exports a model, and trains nothing."
    if script.objective not in OF_OBJECTIVES:
        return f"This is {script.objective.upper()} training, and snugtune has {', '.join(OF_OBJECTIVES).upper()}."
    if re.search("Classification|Vision", script.model_class):
        return f"The model is loaded with {script.model_class}, and snugtune trains only language models, on text."
    if media := [key for key in map(str, script.stated) if _MEDIA.search(key)]:
        return f"The config has {media[0]!r}, and snugtune trains on text only."
    return None


def job_of(case: Case, given: dict[str, Any], examples: int | None) -> Job:
    """`given` has the model, and whatever else of the data the user named or the script's paths lead to."""
    script = case.script
    names = (*RECIPE, *(OF_LORA if script.adapter else ()), *OF_OBJECTIVES.get(script.objective, ()))
    settings = {name: value for name in names if (value := getattr(script, name)) is not False}
    # TRL's batch size counts GRPO's answers, and ours its prompts.
    batch_size = max(1, min(script.batch_size, 10**9) // (settings.get("generations") or 1))
    # The other trainers turn dropout off under DPO and KTO, and ours refuses it with DoRA.
    if script.dora or script.objective in ("dpo", "kto"):
        settings.pop("lora_dropout", None)
    settings |= {"max_steps": script.max_steps} if script.max_steps > 0 else {"epochs": script.epochs}
    settings |= {
        "objective": script.objective if script.objective in OF_OBJECTIVES else None,
        "batch_size": batch_size,
        "preference_loss": DPO_LOSSES.get(str(script.loss)) if script.objective == "dpo" else None,
        "schedule": next((kind for kind in SCHEDULES if kind in script.schedule), "linear"),
        "max_target_length": script.max_target_length
        if case.is_seq2seq or script.objective == "grpo"
        else None,
        "held_out": script.held_out or None,
        "drop_long": script.drops_long or None,
        "optimizer": "adafactor" if script.optimizer == "adafactor" else None,
        "targets": _targets(case) if script.adapter else None,
        "freeze_embeddings": (script.frozen_embeddings and not script.adapter) or None,
    }
    targets = settings["targets"] or ["experts."]
    if script.adapter and case.anatomy and case.anatomy.expert_share and "experts." in " ".join(targets):
        # PEFT gives each expert the whole rank.
        settings["expert_rank"] = script.rank
    # Given explicitly, it would rule out updating during backward.
    if script.max_grad_norm != 1 or "max_grad_norm" in script.places:
        settings["max_grad_norm"] = script.max_grad_norm
    steps = settings.get("max_steps") or script.epochs * math.ceil((examples or 0) / batch_size)
    if script.warmup < 1 or steps or script.schedule == "constant":
        # transformers' constant schedule has no warmup.
        share = 0 if script.schedule == "constant" else script.warmup / (1 if script.warmup < 1 else steps)
        if steps and script.tool == "Axolotl" and "warmup" not in script.places:
            share = min(share, _MOST_AXOLOTL_WARMUP_STEPS / steps)
        settings["warmup"] = min(0.99, round(share, 4))
    facts = case.anatomy.facts if case.anatomy else None
    if facts and facts.positions_are_learned and facts.max_positions:
        for name in ("max_length", "max_target_length"):
            settings[name] = settings[name] and min(settings[name], facts.max_positions)
    return Job(**{name: value for name, value in (settings | given).items() if value is not None})


def _targets(case: Case) -> tuple[str, ...] | None:
    targets = case.script.targets
    if case.anatomy:
        return reach(targets or case.anatomy.usual_targets, case.anatomy).targets
    names = targets if isinstance(targets, tuple) else ()
    return tuple(each for each in names if each not in ("lm_head", "embed_tokens", "all-linear")) or None
