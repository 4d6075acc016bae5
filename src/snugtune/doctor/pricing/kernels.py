"""The attention kernel that transformers and PyTorch would pick for a script."""

from typing import Any, NamedTuple

from snugtune.doctor.case import Case
from snugtune.spec.setup import AttentionKernel


class Choice(NamedTuple):
    kernel: AttentionKernel
    # Where it keeps every score and need not: why, and the fix.
    why_quadratic: str = ""
    fix: str = ""
    # Whether the fix is another dtype, and so belongs on the line that sets one.
    blames_dtype: bool = False


def choose_kernel(case: Case, model: Any, dtype: str, is_uniform: bool) -> Choice:
    """`is_uniform` tells that the examples are all equally long."""
    script, capability = case.script, case.capability
    if not model._supports_sdpa or (case.is_t5 and script.is_older):
        return Choice("eager")
    if script.attention == "eager":
        return Choice("eager", 'attn_implementation="eager" is asked for', 'Pass attn_implementation="sdpa".')
    if capability is None or not model._supports_attention_backend:
        return Choice("sdpa")
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    is_grouped = (getattr(config, "num_key_value_heads", None) or heads) < heads
    has_flash = capability >= 8 and dtype != "fp32" and not case.is_seq2seq
    # transformers passes no mask for a batch without padding. TRL masks the examples that it packs.
    is_unmasked = not script.pads_to_limit and (
        script.trainer != "SFTTrainer" or script.is_older if script.packing else script.micro_batch == 1
    )
    if has_flash and (is_unmasked or is_uniform or "flash" in (script.attention or "")):
        return Choice("flash")
    if dtype == "bf16" and capability < 8:
        why = f"no fused kernel takes bf16 on the {case.card}"
        return Choice("math", why, "Use fp16 in place of bf16.", blames_dtype=True)
    if is_grouped and is_unmasked and not script.is_older:
        why = "only flash attention can fuse this model's grouped queries when a batch has no padding"
        if capability >= 8:
            return Choice("math", why, "Use bf16=True.", blames_dtype=True)
        fix = "Pad each batch (pad_to_multiple_of=64), since a mask makes transformers repeat the keys."
        return Choice("math", why, fix)
    return Choice("efficient")
