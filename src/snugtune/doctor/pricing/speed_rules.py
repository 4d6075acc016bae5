"""Scripts that fit and are slower than they need be. Each change is priced by itself."""

from typing import Any

from snugtune.doctor.case import Findings
from snugtune.doctor.pricing.replay import Replay
from snugtune.doctor.script import DTYPE_NAMES, finding
from snugtune.planner.advice.judgements import Saving, saving
from snugtune.spec.diagnosis import ScriptFinding

# A larger micro-batch or less padding always gains a little.
_WORTH_TELLING = 0.2
_TINY_BATCH = 4


def _gain(replay: Replay, least: float = -1, /, **settings: Any) -> Saving | None:
    gain = replay.exact.fits and saving(replay.rough, replay.changed(**settings).rough, replay.memory_bytes)
    return gain if gain and gain.share >= least else None


def _priced(code: str, replay: Replay, gain: Saving, settings: str, cause: str, fix: str) -> ScriptFinding:
    """A library's default is not the user's fault, and a guess is no evidence."""
    script, place = replay.script, replay.script.place(*settings.split())
    is_sure = place and replay.is_length_known and replay.is_reproduced and not script.guesses
    severity = replay.case.on_this_machine(gain.severity if is_sure else "note")
    return finding(
        code, severity, place or script.place("trainer"), f"{cause} {gain.evidence}.", fix, gain.share
    )


def needless_quantization(replay: Replay) -> Findings:
    dtype, is_chosen = replay.best_dtype, replay.base.source.saved_quantization == "none"
    plain = {"int8": False, "four_bit": False, "is_upcast": False, "weights": dtype}
    if replay.script.is_quantized and is_chosen and (gain := _gain(replay, **plain)):
        cause = "Quantization costs time and some accuracy, and the model fits without it. Unquantized,"
        fix = f"Leave out the quantization and prepare_model_for_kbit_training, and use torch.{DTYPE_NAMES[dtype]}."
        yield _priced("needless-quantization", replay, gain, "four_bit int8", cause, fix)


def needless_checkpointing(replay: Replay) -> Findings:
    script = replay.script
    if script.checkpointing and (gain := _gain(replay, checkpointing=False)):
        by_default = "" if "checkpointing" in script.places else ", which is on by default,"
        cause = f"Gradient checkpointing{by_default} runs every layer twice to save memory. Without it,"
        fix = "Use gradient_checkpointing=False."
        if script.calls("gradient_checkpointing_enable", "prepare_model_for_kbit_training"):
            fix += " Leave out gradient_checkpointing_enable(), and turn it off in prepare_model_for_kbit_training."
        yield _priced("needless-checkpointing", replay, gain, "checkpointing", cause, fix)


def small_micro_batch(replay: Replay) -> Findings:
    script = replay.script
    factors = [each for each in range(min(script.accumulation, 64), 1, -1) if script.accumulation % each == 0]
    # With no accumulation, a larger batch changes what is learned.
    is_neutral = bool(factors)
    if not is_neutral and script.micro_batch <= _TINY_BATCH and not replay.base.is_cpu:
        factors = [8, 4]
    passing = sum(replay.rough.parts.get(name, 0) for name in ("activations", "loss"))
    room = 0.85 * replay.memory_bytes - replay.rough.peak_bytes
    factor = next((each for each in factors if (each - 1) * passing <= room), 0)
    size, accumulation = script.micro_batch * factor, max(1, script.accumulation // (factor or 1))
    if factor and (gain := _gain(replay, _WORTH_TELLING, micro_batch=size, accumulation=accumulation)):
        cause = f"Micro-batches of {script.micro_batch} leave the device waiting for work. With {size},"
        fix = f"Use per_device_train_batch_size={size} and gradient_accumulation_steps={accumulation}, "
        fix += "which keeps the global batch size." if is_neutral else "which enlarges the global batch."
        gain = gain if is_neutral else gain._replace(severity="note")
        yield _priced("small-micro-batch", replay, gain, "micro_batch accumulation", cause, fix)


def full_precision(replay: Replay) -> Findings:
    half = replay.best_dtype
    if replay.setup.dtype == "fp32" != half and (gain := _gain(replay, _WORTH_TELLING, **{half: True})):
        is_default = replay.script.four_bit and replay.script.compute_dtype is None
        cause = (
            f"The model computes in fp32{', the default of bnb_4bit_compute_dtype' * is_default}. In {half},"
        )
        yield _priced("full-precision", replay, gain, "weights trainer", cause, f"Use {half}=True.")


def needless_padding(replay: Replay) -> Findings:
    sizes, limits = replay.base.workload.sizes, replay.limits
    is_padded = replay.script.pads_to_limit and len(sizes) > 1
    if is_padded and limits is not None and (gain := _gain(replay, _WORTH_TELLING, pads_to_limit=False)):
        share = 1 - sizes[:, 0].mean() / limits[0, 0]
        cause = (
            f"{share:.0%} of the tokens are padding. If each batch were padded only to its longest example,"
        )
        fix = "Do not pad to the length limit, and let a data collator pad."
        yield _priced("needless-padding", replay, gain, "pads_to_limit", cause, fix)


RULES = (needless_quantization, needless_checkpointing, small_micro_batch, full_precision, needless_padding)
