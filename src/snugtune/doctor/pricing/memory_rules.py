"""Scripts that do not fit: what fills the memory, and the changes that were priced to cure it."""

from collections.abc import Iterator
from typing import Any

from snugtune.doctor.case import Findings
from snugtune.doctor.pricing.replay import Replay
from snugtune.doctor.script import DTYPE_NAMES, finding
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Severity
from snugtune.spec.setup import DTYPE_BYTES
from snugtune.spec.units import format_size

_LASTING = ("weights", "adapters", "optimizer")
_NO_BEARING_ON_MEMORY = {"model", "lr", "epochs", "max_steps", "seed", "warmup", "examples", "data"}
# Past this multiple of the card, a spill is too slow to finish, or runs out of shared memory too.
_WORST_SPILL = 1.5
# Generation frees and regrows its cache at every token, so it needs more slack than training.
_GENERATION_ROOM = 0.85
_DEFAULT_ANSWER_TOKENS, _LONG = 20, 2048


def _severity(replay: Replay, severity: Severity) -> Severity:
    """Whatever rests on a guess is only a note."""
    script, estimate = replay.script, replay.exact
    guessed = script.unresolved.keys() - _NO_BEARING_ON_MEMORY
    is_exact = replay.is_reproduced and not (guessed or script.guesses or script.freezes_others)
    lasting = sum(estimate.parts.get(name, 0) for name in _LASTING)
    is_sure = replay.is_length_known or lasting > replay.memory_bytes
    return severity if is_exact and is_sure and replay.case.is_size_known else "note"


def out_of_memory(replay: Replay) -> Findings:
    training = replay.changed(evaluates=False) if _peaks_in_evaluation(replay) else replay
    script, hardware = replay.script, replay.base.hardware
    budget = replay.memory_bytes
    estimate = replay.exact if training is replay else training.rough
    if estimate.peak_bytes <= budget:
        return
    largest = sorted(estimate.parts.items(), key=lambda item: -item[1])[:3]
    names = {"activations": "activations and logits"} if replay.setup.stock_loss == "full" else {}
    parts = ", ".join(f"{names.get(name, name)} {format_size(size)}" for name, size in largest if size)
    total, source, _ = replay.workload.longest[0]
    length = f"{source:,} and {total - source:,}" if source else f"{total:,}"
    each = " on each card" * (script.devices > 1 and (script.is_split or script.processes > 1))
    message = (
        f"With examples of {length} tokens, training needs "
        f"{format_size(estimate.peak_bytes)}{each} (predicted), and the {hardware.name} has "
        f"{format_size(budget)}. Most of it is {parts}."
    )
    culprit = "model" if largest[0][0] in _LASTING else "max_length"
    place = script.place("micro_batch" if script.micro_batch > 1 else culprit, "trainer", "model")
    fix = _cure(training)
    spills = hardware.kind == "cuda" and hardware.os in ("windows", "wsl")
    if spills:
        effect = (
            f" On {'WSL' if hardware.os == 'wsl' else 'Windows'} the driver moves the other "
            f"{format_size(estimate.peak_bytes - budget)} to system RAM without an error, which often makes "
            "steps several times slower than the estimate."
        )
        guard = " torch.cuda.set_per_process_memory_fraction(0.9) turns a spill into an error."
        yield finding("vram-spill", _severity(replay, "warning"), place, message + effect, fix + guard)
    if not spills or estimate.peak_bytes > _WORST_SPILL * budget:
        # The trainer looks for a smaller batch by itself.
        finds_one = script.finds_batch and training.changed(micro_batch=1).rough.fits
        yield finding(
            "out-of-memory", _severity(replay, "note" if finds_one else "error"), place, message, fix
        )


def _cure(replay: Replay) -> str:
    """Changes are added, the least harmful first, until the script fits."""
    steps = []
    for words, settings in _remedies(replay):
        changed = replay.changed(**settings)
        try:
            is_frozen = changed.script.is_quantized and not changed.script.adapter
            if is_frozen or changed.rough.peak_bytes > 0.98 * replay.rough.peak_bytes:
                continue
        except InputError:
            # Pricing it needs a package that is not installed.
            continue
        replay = changed
        steps.append(words)
        if replay.rough.peak_bytes <= replay.memory_bytes:
            return f"Use {', and '.join(steps)}: it then needs {format_size(replay.rough.peak_bytes)} (predicted)."
    need = format_size(replay.rough.peak_bytes)
    tried = f"Even with {', and '.join(steps)}, it needs {need}. " * bool(steps)
    if replay.script.is_quantized and replay.case.anatomy and (share := replay.case.anatomy.expert_share):
        return f"{tried}bitsandbytes leaves the experts, {share:.0%} of the weights, in 16 bits. See snugtune's plan."
    return f"{tried}Shorten the examples, or see snugtune's plan."


def _remedies(replay: Replay) -> Iterator[tuple[str, dict[str, Any]]]:
    script, half = replay.script, replay.best_dtype
    can_halve = half != "fp32"
    if script.attention == "eager":
        yield 'attn_implementation="sdpa"', {"attention": "sdpa"}
    if not script.checkpointing:
        yield "gradient_checkpointing=True", {"checkpointing": True}
    if can_halve and half == "fp16" and script.bf16:
        yield "fp16=True in place of bf16", {"fp16": True, "bf16": False}
    elif can_halve and not (script.fp16 or script.bf16):
        yield f"{half}=True", {half: True}
    if script.micro_batch > 1:
        every = script.micro_batch * script.accumulation
        words = f"per_device_train_batch_size=1 with gradient_accumulation_steps={every}"
        yield words, {"micro_batch": 1, "accumulation": every}
    if replay.setup.optimizer == "adamw" and not replay.setup.shards_state:
        yield 'optim="adamw_8bit"', {"optimizer": "adamw_8bit"}
    if not script.adapter:
        lora = {"adapter": "LoraConfig", "rank": 16, "targets": "all-linear"}
        yield "a LoRA adapter of rank 16 on all linear layers", lora
    if can_halve and not script.is_quantized:
        yield f"dtype=torch.{DTYPE_NAMES[half]}", {"weights": half, "is_upcast": False}
    if not script.four_bit and script.zero_stage < 3:
        nf4 = {"four_bit": True, "int8": False, "double_quant": True, "compute_dtype": half}
        yield "load_in_4bit=True", nf4


def host_ram(replay: Replay) -> Findings:
    script, hardware, need = replay.script, replay.base.hardware, replay.exact.host_ram_bytes
    is_offloaded = script.offload_optimizer or script.offload_parameters
    if replay.base.is_cpu or (need <= hardware.ram_bytes if hardware.ram_bytes else not is_offloaded):
        return
    message = f"The run needs {need / 1e9:.0f} GB of host RAM over all its processes (predicted)."
    fix = "Pass device_map, so that the weights go straight to the card, or load them in 16 bits."
    if is_offloaded:
        message += " Offloading keeps fp32 weights, gradients and AdamW's two moments there."
        fix = "Train a LoRA adapter, offload to NVMe under ZeRO-3, or see snugtune's plan."
    place = script.place("offload_optimizer", "offload_parameters", "engine", "model")
    if hardware.ram_bytes:
        message += f" There is only {hardware.ram_bytes / 1e9:.0f} GB, so the system will kill it."
        severity = replay.case.on_this_machine("note" if script.guesses else "error")
        yield finding("host-ram", severity, place, message, fix)
    else:
        yield finding("host-ram", "note", place, message, "Pass --ram to check it.")


def _peaks_in_evaluation(replay: Replay) -> bool:
    peaks = {name: size for name, size in replay.exact.figures.items() if name.startswith("peak:")}
    return peaks.pop("peak:evaluation", 0) > max(peaks.values())


def evaluation_memory(replay: Replay) -> Findings:
    script, estimate, figures = replay.script, replay.exact, replay.exact.figures
    if not script.evaluates:
        return
    cards = script.devices if script.is_split else 1
    # The trace evaluates with no optimizer state, which a trainer keeps.
    need = sum(estimate.parts.get(name, 0) for name in (*_LASTING, "engine")) + figures["peak:evaluation"]
    need += estimate.modelled.get("CUDA context", 0) - sum(figures.get(f"part:{n}", 0) for n in _LASTING[:2])
    room, cause = 1.0, ""
    if script.generates:
        total, source, _ = map(int, replay.workload.longest[0])
        answer = script.generation_length or _DEFAULT_ANSWER_TOKENS
        # Half of an encoder-decoder's layers keep keys and values, for the answer and for the source.
        tokens = (source + answer) / 2 if replay.case.is_seq2seq else total + answer
        per_token = figures["cache numbers"] * DTYPE_BYTES[replay.setup.storage]
        cache = script.eval_batch * script.beams * tokens * per_token / cards
        need, room = need + cache, _GENERATION_ROOM
        cause = f", of which {format_size(cache)} are the keys and values of {script.eval_batch * script.beams} beams"
    if need > room * replay.memory_bytes and (script.generates or script.eval_batch > script.micro_batch):
        message = (
            f"Evaluating {script.eval_batch} examples at a time needs {format_size(need)} of "
            f"{format_size(replay.memory_bytes)} (predicted){cause}. It may run out only after training has finished."
        )
        size = max(1, min(script.eval_batch // 2, script.micro_batch // script.beams))
        place = script.place("eval_batch", "beams", "evaluates")
        fix = f"Use per_device_eval_batch_size={size}."
        yield finding("eval-memory", _severity(replay, "warning"), place, message, fix, 0.8)


def quadratic_attention(replay: Replay) -> Findings:
    script, choice, config = replay.script, replay.attention, replay.model.config.get_text_config()
    length = int(replay.workload.longest[0, 1] or replay.workload.longest[0, 0])
    scores = 4 * script.micro_batch * getattr(config, "num_attention_heads", 1) * length**2
    held = scores * (1 if script.checkpointing else replay.base.source.layer_count)
    if choice.why_quadratic:
        message = (
            f"Attention keeps all its scores in memory, since {choice.why_quadratic}. At {length:,} tokens they "
            f"take {format_size(scores)} for each layer, and twice the length takes four times that."
        )
        share = min(1, held / replay.memory_bytes)
        severity = replay.case.on_this_machine(
            "warning" if share > 0.1 and replay.is_length_known else "note"
        )
        place = script.place("attention", *["bf16", "weights"] * choice.blames_dtype, "max_length", "model")
        yield finding("quadratic-attention", severity, place, message, choice.fix, share)
    elif script.is_older and script.attention is None and choice.kernel != "eager" and length >= _LONG:
        message = (
            f"Before transformers 4.36, attention takes {format_size(scores)} a layer more than is estimated."
        )
        fix = 'Upgrade transformers, and pass attn_implementation="sdpa", which runs on any card.'
        yield finding("quadratic-attention", "note", script.place("max_length", "model"), message, fix, 0.3)


RULES = (out_of_memory, host_ram, evaluation_memory, quadratic_attention)
