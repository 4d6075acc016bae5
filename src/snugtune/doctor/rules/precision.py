"""Number formats that clash with each other, with the model or with the card."""

from snugtune.doctor.case import Case, Findings
from snugtune.doctor.logs import FIXES, T5_OVERFLOWS
from snugtune.doctor.script import DTYPE_NAMES, Script, finding
from snugtune.spec.findings import Severity


def _uses(script: Script, dtype: str) -> dict[str, str]:
    """The settings that ask for this 16-bit type, and how each is written."""
    spelled = f"torch.{DTYPE_NAMES[dtype]}"
    how = f"{dtype}=True" if dtype in script.places else f"{dtype}, which is the trainer's default"
    uses = {dtype: how} if getattr(script, dtype) else {}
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
            f"This T5 runs in fp16 ({', '.join(uses.values())}), so the loss may turn NaN. {T5_OVERFLOWS}"
        )
        # transformers keeps the layers that overflow out of 8 bits, which often is enough.
        severity: Severity = "note" if list(uses) == ["int8"] else "warning"
        yield finding("t5-fp16", severity, script.place(*uses), message, FIXES["t5-fp16"])


def mixed_dtypes(case: Case) -> Findings:
    script = case.script
    fp16, bf16 = _uses(script, "fp16"), _uses(script, "bf16")
    if fp16 and bf16:
        message = (
            f"The script mixes fp16 ({', '.join(fp16.values())}) with bf16 ({', '.join(bf16.values())}). "
        )
        is_refused = script.fp16 and script.bf16
        message += "The trainer refuses that." if is_refused else "That has the weaknesses of both types."
        place, fix = script.place("compute_dtype", *fp16, *bf16), FIXES["mixed-dtypes"]
        yield finding("mixed-dtypes", "error" if is_refused else "warning", place, message, fix, 0.1)


def fp16_weights(case: Case) -> Findings:
    script = case.script
    trains_them = not script.is_quantized if not script.adapter else script.narrow_adapters
    # DeepSpeed keeps fp32 copies of its own.
    if case.weights != "fp16" or not trains_them or script.engine in ("deepspeed", "fsdp") or script.bf16:
        return
    if not script.place("trainer"):
        return
    message = (
        f"The trained weights are in fp16{'' if script.weights == 'fp16' else ', as the model was saved'}. "
    )
    if script.fp16:
        message += 'The first step will stop with "Attempting to unscale FP16 gradients".'
    else:
        message += "AdamW's epsilon and small updates round to zero in fp16, and the loss turns NaN."
    is_guess = script.guesses or script.unresolved.keys() & {"weights", "bf16"}
    severity: Severity = "note" if is_guess else "error" if script.fp16 else "warning"
    yield finding(
        "fp16-weights", severity, script.place("weights", "fp16", "model"), message, FIXES["fp16-weights"]
    )


def beyond_the_card(case: Case) -> Findings:
    script, capability = case.script, case.capability
    if capability is None:
        return
    has = f"The {case.card} has compute capability {capability}"
    warning, error = case.on_this_machine("warning"), case.on_this_machine("error")
    if (uses := _uses(script, "bf16")) and capability < 8:
        message = (
            f"{has}, and bf16 ({', '.join(uses.values())}) needs 8.0. PyTorch emulates it slowly and without "
            "fused attention, although torch.cuda.is_bf16_supported() returns True."
        )
        fix = "Use fp32, since T5 overflows in fp16." if case.is_t5 else "Use fp16=True and torch.float16."
        yield finding("bf16-unsupported", warning, script.place(*uses, "trainer"), message, fix)
    if script.tf32 and capability < 8:
        message = f"{has}, and the trainer refuses tf32=True below 8.0."
        yield finding("tf32-unsupported", error, script.place("tf32"), message, "Leave the option out.")
    if script.int8 and capability < 7.5:
        message = f"{has}, and 8-bit tensor cores begin at 7.5. The 8-bit layers will run, but slowly."
        yield finding("int8-unsupported", warning, script.place("int8"), message, FIXES["int8-unsupported"])
    # Unsloth chooses the attention kernel itself.
    if "flash" in (script.attention or "") and capability < 8 and script.tool != "Unsloth":
        message, fix = f"{has}, and flash attention needs 8.0.", FIXES["flash-unsupported"]
        yield finding("flash-unsupported", error, script.place("attention"), message, fix)


def flash_on_t5(case: Case) -> Findings:
    if case.is_t5 and "flash" in (case.script.attention or ""):
        message = "Flash attention cannot take T5's position bias, and transformers refuses it."
        yield finding("flash-unsupported", "error", case.script.place("attention"), message, "Leave it out.")


def short_trial(case: Case) -> Findings:
    script = case.script
    # The loss scale halves at each overflow, and seldom comes to rest above 2^16 or below 2^12.
    least, most = script.loss_scale_power - 16, script.loss_scale_power - 12
    if script.fp16 and 0 < script.max_steps <= max(most, 10):
        message = (
            f"A trial of {script.max_steps} steps may never run the optimizer, and so not show its memory or time. "
            f"In fp16 the loss scale starts at 2^{script.loss_scale_power} and halves at each overflow, so the "
            f"first {max(least, 0)} to {max(most, 1)} steps are likely to be skipped."
        )
        fix = f"Try at least {max(most, 0) + 20} steps," + ' set "initial_scale_power": 16,' * (least > 0)
        severity: Severity = "warning" if script.max_steps <= most else "note"
        yield finding("short-trial", severity, script.place("max_steps"), message, f"{fix} or use bf16.", 0.5)


RULES = (t5_in_fp16, mixed_dtypes, fp16_weights, beyond_the_card, flash_on_t5, short_trial)
