"""Scripts that fit and are slower than they need be. Each change is priced by itself."""

from typing import Any

from snugtune.doctor.case import Findings
from snugtune.doctor.pricing.replay import Replay
from snugtune.doctor.script import DTYPE_NAMES, finding
from snugtune.doctor.values import Place
from snugtune.planner.advice.judgements import Saving, saving
from snugtune.spec.diagnosis import ScriptFinding

# A larger micro-batch or less padding always gains a little.
_WORTH_TELLING = 0.2
_TINY_BATCH = 4


def _gain(replay: Replay, **settings: Any) -> Saving | None:
    if not replay.exact.fits:
        return None
    return saving(replay.rough, replay.changed(**settings).rough, replay.memory_bytes)


def _priced(
    code: str, replay: Replay, gain: Saving, place: Place | None, cause: str, fix: str
) -> ScriptFinding:
    """A library's default is not the user's fault, and a guess is no evidence."""
    is_sure = (
        place is not None
        and replay.is_length_known
        and replay.is_reproduced
        and not replay.script.other_kernels
    )
    severity = replay.case.on_this_machine(gain.severity) if is_sure else "note"
    message = f"{cause} {gain.evidence}."
    return finding(code, severity, place or replay.script.place("trainer"), message, fix, gain.share)


def needless_quantization(replay: Replay) -> Findings:
    script = replay.script
    if not script.is_quantized or replay.base.source.saved_quantization != "none":
        return
    dtype = replay.best_dtype
    if gain := _gain(replay, int8=False, four_bit=False, is_upcast=False, weights=dtype):
        cause = "The model fits without quantization, which costs time and some accuracy. Unquantized,"
        fix = (
            "Leave out the quantization and prepare_model_for_kbit_training, "
            f"and pass dtype=torch.{DTYPE_NAMES[dtype]}."
        )
        yield _priced("needless-quantization", replay, gain, script.place("four_bit", "int8"), cause, fix)


def needless_checkpointing(replay: Replay) -> Findings:
    script = replay.script
    if script.checkpointing and (gain := _gain(replay, checkpointing=False)):
        place = script.place("checkpointing")
        cause = (
            f"Checkpointing{'' if place else ', the default of TRL,'} runs every layer twice to save "
            "memory. Without it,"
        )
        fix = "Pass gradient_checkpointing=False, and leave out any gradient_checkpointing_enable()."
        if script.is_quantized and "is_upcast" in script.places:
            fix += " Give prepare_model_for_kbit_training use_gradient_checkpointing=False."
        yield _priced("needless-checkpointing", replay, gain, place, cause, fix)


def small_micro_batch(replay: Replay) -> Findings:
    script = replay.script
    every = script.micro_batch * script.accumulation
    factors = [each for each in range(min(script.accumulation, 64), 1, -1) if script.accumulation % each == 0]
    # With no accumulation, a larger batch changes what is learned.
    is_neutral = bool(factors)
    if not is_neutral and script.micro_batch <= _TINY_BATCH and not replay.base.is_cpu:
        factors = [8, 4]
    passing = sum(replay.rough.parts.get(name, 0) for name in ("activations", "loss"))
    room = 0.85 * replay.memory_bytes - replay.rough.peak_bytes
    factor = next((each for each in factors if (each - 1) * passing <= room), None)
    if factor is None:
        return
    size, accumulation = script.micro_batch * factor, max(1, script.accumulation // factor)
    gain = _gain(replay, micro_batch=size, accumulation=accumulation)
    if gain and gain.share >= _WORTH_TELLING:
        cause = f"Micro-batches of {script.micro_batch} leave the device waiting for work. With {size},"
        fix = f"Use per_device_train_batch_size={size}"
        fix += (
            f" and gradient_accumulation_steps={accumulation}, the same batch of {every}."
            if is_neutral
            else ", which also enlarges the batch."
        )
        place = script.place("micro_batch", "accumulation")
        yield _priced(
            "small-micro-batch",
            replay,
            gain if is_neutral else gain._replace(severity="note"),
            place,
            cause,
            fix,
        )


def full_precision(replay: Replay) -> Findings:
    half = replay.best_dtype
    if replay.setup.dtype != "fp32" or half == "fp32":
        return
    if (gain := _gain(replay, **{half: True})) and gain.share >= _WORTH_TELLING:
        is_default = replay.script.four_bit and replay.script.compute_dtype is None
        cause = f"Products run in fp32{', the default of bnb_4bit_compute_dtype' * is_default}. In {half},"
        yield _priced(
            "full-precision",
            replay,
            gain,
            replay.script.place("weights", "trainer"),
            cause,
            f"Pass {half}=True.",
        )


def needless_padding(replay: Replay) -> Findings:
    script, sizes = replay.script, replay.base.workload.sizes
    if not script.pads_to_limit or len(sizes) == 1 or replay.limits is None:
        return
    if (gain := _gain(replay, pads_to_limit=False)) and gain.share >= _WORTH_TELLING:
        share = 1 - sizes[:, 0].mean() / replay.limits[0, 0]
        cause = f'With padding="max_length", {share:.0%} of the tokens are padding. Padded to each batch\'s longest,'
        fix = "Leave padding out of the tokenizer's call, and let a data collator pad."
        yield _priced("needless-padding", replay, gain, script.place("pads_to_limit"), cause, fix)


RULES = (needless_quantization, needless_checkpointing, small_micro_batch, full_precision, needless_padding)
