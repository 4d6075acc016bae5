"""Number formats that clash with each other, with the model or with the card."""

from snugtune.doctor.case import Case, Findings
from snugtune.doctor.rules import fixes
from snugtune.doctor.script import DTYPE_NAMES, Script, finding
from snugtune.spec.findings import Severity


def _uses(script: Script, dtype: str) -> dict[str, str]:
    """The settings that ask for this 16-bit type, and how each is written."""
    spelled = f"torch.{DTYPE_NAMES[dtype]}"
    uses = (
        {dtype: f"{dtype}=True{'' if dtype in script.places else ' (the default of TRL)'}"}
        if getattr(script, dtype)
        else {}
    )
    if script.weights == dtype:
        uses["weights"] = f"weights loaded as {spelled}"
    if script.four_bit and script.compute_dtype == dtype:
        uses["compute_dtype"] = f"bnb_4bit_compute_dtype={spelled}"
    return uses


def t5_in_fp16(case: Case) -> Findings:
    script = case.script
    uses = _uses(script, "fp16") | ({"int8": "load_in_8bit=True"} if script.int8 else {})
    if case.is_t5 and uses:
        message = (
            f"A T5 runs in fp16 ({', '.join(uses.values())}). {fixes.T5_OVERFLOWS} The loss may turn NaN."
        )
        # transformers keeps the layers that overflow out of 8 bits, which often is enough.
        severity: Severity = "note" if list(uses) == ["int8"] else "warning"
        yield finding("t5-fp16", severity, script.place(*uses), message, fixes.T5_PRECISION)


def mixed_dtypes(case: Case) -> Findings:
    script = case.script
    fp16, bf16 = _uses(script, "fp16"), _uses(script, "bf16")
    if fp16 and bf16:
        is_refused = script.fp16 and script.bf16
        effect = (
            "The trainer refuses both."
            if is_refused
            else "Values are cast to and fro, and get the limits of both."
        )
        message = (
            f"fp16 ({', '.join(fp16.values())}) is mixed with bf16 ({', '.join(bf16.values())}). {effect}"
        )
        place = script.place("compute_dtype", *fp16, *bf16)
        yield finding(
            "mixed-dtypes", "error" if is_refused else "warning", place, message, fixes.ONE_DTYPE, 0.1
        )


def fp16_weights(case: Case) -> Findings:
    script = case.script
    trains_them = not script.is_quantized if not script.adapter else script.narrow_adapters
    # DeepSpeed keeps fp32 copies of its own.
    if case.weights != "fp16" or not trains_them or script.engine in ("deepspeed", "fsdp") or script.bf16:
        return
    if not script.place("trainer"):
        return
    why = "" if script.weights == "fp16" else ", as the model's config has them"
    effect = (
        'The first step stops with "Attempting to unscale FP16 gradients".'
        if script.fp16
        else "AdamW's epsilon and small updates round to zero there, and the loss turns NaN."
    )
    message = f"The trained weights are in fp16{why}. {effect}"
    place = script.place("weights", "fp16", "model")
    yield finding(
        "fp16-weights", "error" if script.fp16 else "warning", place, message, fixes.FP32_TRAINED_WEIGHTS
    )


def beyond_the_card(case: Case) -> Findings:
    script, capability = case.script, case.capability
    if capability is None:
        return
    has = f"and the {case.card} has {capability}"
    if (uses := _uses(script, "bf16")) and capability < 8:
        message = (
            f"bf16 ({', '.join(uses.values())}) needs capability 8.0, {has}. It is emulated slowly there, with no "
            "fused attention, although torch.cuda.is_bf16_supported() says yes."
        )
        fix = "Use fp32, since T5 overflows in fp16." if case.is_t5 else "Use fp16=True and torch.float16."
        yield finding(
            "bf16-unsupported", case.on_this_machine("warning"), script.place(*uses, "trainer"), message, fix
        )
    if script.tf32 and capability < 8:
        message = f"tf32=True needs capability 8.0, {has}. The trainer refuses it."
        yield finding(
            "tf32-unsupported", case.on_this_machine("error"), script.place("tf32"), message, "Leave it out."
        )
    if script.int8 and capability < 7.5:
        message = f"bitsandbytes' 8-bit layers (load_in_8bit) need capability 7.5, {has}."
        yield finding(
            "int8-unsupported", case.on_this_machine("error"), script.place("int8"), message, fixes.NF4
        )
    if "flash" in (script.attention or "") and capability < 8:
        message = f"Flash attention needs capability 8.0, {has}."
        fix = 'Pass attn_implementation="sdpa".'
        yield finding(
            "flash-unsupported", case.on_this_machine("error"), script.place("attention"), message, fix
        )


def flash_on_t5(case: Case) -> Findings:
    if case.is_t5 and "flash" in (case.script.attention or ""):
        message = "Flash attention cannot take T5's position bias, and transformers refuses it."
        yield finding(
            "flash-unsupported", "error", case.script.place("attention"), message, "Leave the option out."
        )


def short_trial(case: Case) -> Findings:
    script = case.script
    # The loss scale halves at each overflow, and seldom comes to rest above 2^16 or below 2^12.
    least, most = script.loss_scale_power - 16, script.loss_scale_power - 12
    if script.fp16 and 0 < script.max_steps <= max(most, 10):
        message = (
            f"max_steps={script.max_steps} proves little. fp16's loss scale starts at 2^{script.loss_scale_power} and "
            f"halves at each overflow, so the first {max(least, 0)} to {max(most, 1)} steps are likely to be skipped. "
            "Until one is taken the optimizer has not run, so its memory and time do not show."
        )
        fix = f"Try at least {max(most, 0) + 20} steps" + (
            ', set "initial_scale_power": 16,' if least > 0 else ""
        )
        severity: Severity = "warning" if script.max_steps <= most else "note"
        yield finding("short-trial", severity, script.place("max_steps"), message, f"{fix} or use bf16.", 0.5)


RULES = (t5_in_fp16, mixed_dtypes, fp16_weights, beyond_the_card, flash_on_t5, short_trial)
