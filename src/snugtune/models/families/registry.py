"""Which family a model belongs to, or why it has none."""

from typing import Any

from snugtune.models.families import gpt2, llama, neox, t5
from snugtune.models.families.family import Family
from snugtune.ops.activation import ACTIVATIONS

FAMILIES: dict[str, Family] = {
    "t5": t5.T5,
    "mt5": t5.T5,
    "llama": llama.LLAMA,
    "mistral": llama.LLAMA,
    "qwen2": llama.LLAMA,
    "qwen3": llama.LLAMA,
    "phi3": llama.LLAMA,
    "stablelm": llama.LLAMA,
    "gemma": llama.GEMMA,
    "gemma2": llama.LATER_GEMMA,
    "gemma3_text": llama.LATER_GEMMA,
    "gpt2": gpt2.GPT2,
    "gpt_neox": neox.NEOX,
}


def why_no_fast_path(config: Any, max_length: int) -> str | None:
    family = FAMILIES.get(config.model_type)
    if family is None:
        return f"there is no fast path for {config.model_type} models"
    if (activation := getattr(config, family.activation_key)) not in ACTIVATIONS:
        return f"the fast path lacks the activation {activation}"
    if getattr(config, "use_bidirectional_attention", False) or getattr(config, "add_cross_attention", False):
        return "the fast path lacks this model's kind of attention"
    rope = getattr(config, "rope_parameters", None) or {}
    changes_after = {"dynamic": getattr(config, "max_position_embeddings", None)}
    changes_after["longrope"] = rope.get("original_max_position_embeddings")
    if (limit := changes_after.get(rope.get("rope_type", ""))) and max_length > limit:
        return (
            f"past {limit} tokens this model's rotary frequencies depend on the other examples in the batch"
        )
    return None
