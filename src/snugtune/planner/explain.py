"""A plan in words: one sentence for each choice, and the nearest rivals."""

import math
from collections.abc import Iterator

from snugtune.machine.libraries import why_no_fla
from snugtune.planner.advice import mixtures
from snugtune.planner.cost.estimate import Estimate
from snugtune.planner.search.fitting import NOTICEABLE
from snugtune.planner.search.limits import why_no_kernels
from snugtune.planner.search.searching import Search
from snugtune.planner.search.variants import VARIANT_FIELDS, matmul_rate
from snugtune.spec.plan import Plan, Rejected
from snugtune.spec.setup import Setup
from snugtune.spec.units import format_duration, format_size, sizes_apart

_MOST_RIVALS = 6
# A share of the time that would be written as 0%.
_SAME_TIME = 0.005
_WHY_ENGINE = {
    "ddp": "since a whole copy fits on each device, so only gradients are exchanged",
    "fsdp": "since a whole copy on each device does not fit, or leaves too little room",
    "deepspeed": "since AdamW's state does not fit on the devices",
}
_EXPERTS_KERNELS = {
    "loop": (
        "Experts are multiplied one at a time",
        "since that needs no padding and no copy of their weights",
    ),
    "grouped": ("Experts are multiplied in groups", "so that the CPU never has to wait for the router"),
}
_KERNEL_NAMES = {
    "c": "snugtune's own kernel for a CPU",
    "cpu": "the CPU's fused kernel",
    "flash": "flash attention",
    "efficient": "the memory-efficient kernel",
    "math": "plain operations, in blocks of queries for long examples",
    "sdpa": "the model's default",
    "eager": "transformers' eager code",
}


def reasons(chosen: Estimate, search: Search) -> Iterator[str]:
    yield from mixtures.what_trains(search.problem)
    for field, choice, reason in _choices(chosen, search):
        yield f"{choice}, {'as you asked' if field in search.problem.pins else reason}."
    if svd_seconds := chosen.figures["seconds:svd"]:
        share = svd_seconds / chosen.seconds
        yield f"GaLore's SVDs take about {format_duration(svd_seconds)}, {share:.0%} of the run."


def _choices(chosen: Estimate, search: Search) -> Iterator[tuple[str, str, str]]:
    """A field of the setup, what it was set to, and why."""
    problem, setup, layers = search.problem, chosen.setup, search.pricer.layers
    if setup.engine != "local":
        yield "engine", f"The engine is {setup.arrangement}", _WHY_ENGINE[setup.engine]
    rates = ", ".join(f"{dtype} {_rate(matmul_rate(dtype, problem))}" for dtype in problem.hardware.dtypes)
    through = " through oneDNN" if setup.matmul == "onednn" else ""
    yield (
        "dtype",
        f"Matrix products run in {setup.dtype}{through} (FLOP/s: {rates})",
        _why_dtype(chosen, search),
    )
    if problem.job.method != "lora" and setup.storage == "bf16" and setup.engine != "deepspeed":
        yield (
            "storage",
            "Weights are held in bf16 and their updates rounded stochastically",
            "so that the job fits",
        )
    elif setup.storage != setup.dtype:
        reason = (
            "so that small updates are not rounded away"
            if setup.storage == "fp32"
            else "which halves their memory"
        )
        yield "storage", f"Weights are held in {setup.storage}", reason

    start = _start(setup, search)
    refusals = [
        each.reason for each in search.refused if each.setup.differences(start).keys() == {"attention"}
    ]
    reason = f"since {refusals[-1]}" if refusals else "which is the fastest kernel that applies"
    if problem.traits.needs or setup.path != "fast":
        yield "attention", f"Attention uses {_KERNEL_NAMES[setup.attention]}", reason
    if problem.traits.has_delta_rule and setup.path != "stock":
        is_plain = setup.mixer == "plain"
        why = next(why_no_fla(problem.hardware), "its kernels need 16 bits") if is_plain else "they apply"
        yield (
            "mixer",
            f"The delta rule uses {'plain PyTorch' if is_plain else 'flash-linear-attention'}",
            f"since {why}",
        )

    if problem.source.experts and setup.path != "stock":
        yield "experts", *_EXPERTS_KERNELS[setup.experts]
    if setup.quantize == problem.source.saved_quantization != "none":
        yield "quantize", f"The weights stay in {setup.quantize}", "as they were published"

    if setup.shared_prefix:
        choice = f"The first {setup.shared_prefix:,} tokens are computed once in a micro-batch"
        yield "shared_prefix", choice, "since every example begins with them"
    if setup.compile:
        yield "compile", "Norms and activations go through torch.compile", "as was asked"
    if setup.kernels != "plain":
        yield (
            "kernels",
            "Norms, RoPE, activations and the loss use fused kernels",
            "which need fewer launches and fewer passes over memory",
        )
    elif problem.hardware.kind == "cuda" and setup.path != "stock" and not setup.compile:
        why = (
            why_no_kernels(setup, problem)
            or "compiling them would take longer than they save on so small a model"
        )
        yield "kernels", "No fused kernels are used", f"since {why}"
    if setup.recompute_elementwise:
        choice = "Norms and activations are recomputed in the backward pass"
        yield "recompute_elementwise", choice, "which costs less than checkpointing a layer"
    if frames := len(problem.workload.sample(setup).frames):
        sizes = f"{frames} sizes" if frames > 1 else "one size"
        choice = f"Micro-batches are padded to {sizes} and replayed as CUDA graphs"
        yield "cuda_graphs", choice, "since the card would otherwise wait for Python"
    is_split = problem.workload.sample(setup).accumulates
    reason = "since no larger size that fits is much faster" if is_split else "which is a whole step"
    yield "micro_batch_tokens", f"A micro-batch holds up to {setup.micro_batch_tokens:,} tokens", reason
    if setup.checkpointed_layers:
        choice = f"{setup.checkpointed_layers} of {layers} layers use gradient checkpointing"
        yield "checkpointed_layers", choice, "since their activations do not fit"
    else:
        yield "checkpointed_layers", "No layer is checkpointed", "since the activations fit"
    if setup.path != "stock" and problem.traits.head:
        yield (
            "loss_chunk",
            f"The loss is computed for {setup.loss_chunk:,} tokens at a time",
            "so the full logits are never in memory",
        )
    if setup.feed_forward_tile:
        yield (
            "feed_forward_tile",
            f"Feed-forward blocks take {setup.feed_forward_tile:,} tokens at a time",
            "so that the job fits",
        )
    if setup.offload_checkpoints:
        yield (
            "offload_checkpoints",
            "The inputs of checkpointed layers are kept in host RAM",
            "so that the job fits",
        )
    if setup.streamed_layers:
        place = "a quantized copy on disk" if chosen.spill_bytes else "the model's files"
        what = f"{'The experts of ' * setup.stream_experts_only}{setup.streamed_layers} of {layers} layers"
        choice = f"{what} are streamed from {'host RAM' if setup.stream_from == 'ram' else place}"
        yield "streamed_layers", choice, "since the weights do not fit"
    if setup.allocator == "lean":
        yield "allocator", "Freed memory goes back to the system near the peak", "which is slower but fits"


def rivals(chosen: Estimate, search: Search) -> list[Rejected]:
    """Setups that look quicker or more exact, nearest first, and then slower ones."""
    start, seconds = _start(chosen.setup, search), search.pricer.rough(chosen.setup).seconds
    found: list[tuple[bool, int, Rejected]] = []
    shown = {chosen.setup}
    # A setup's full trace comes before any twin's rough price.
    for rival in (search.confirmed | search.weighed).values():
        setup = rival.setup
        if not setup.streamed_layers:
            setup = setup.model_copy(update={"stream_from": chosen.setup.stream_from})
        if setup in shown:
            continue
        shown.add(setup)
        gain = 1 - search.pricer.rough(rival.setup).seconds / seconds
        reason = _why_too_large(rival, search) or _why_passed_over(rival.setup, gain, chosen.setup, search)
        found.append((gain <= 0, len(setup.differences(chosen.setup)), Rejected(setup=setup, reason=reason)))
    for refused in search.refused:
        changes = refused.setup.differences(start)
        if len(changes) == 1:
            found.append(
                (False, 2, Rejected(setup=chosen.setup.model_copy(update=changes), reason=refused.reason))
            )
    return [rejected for *_, rejected in sorted(found, key=lambda entry: entry[:2])[:_MOST_RIVALS]]


def _why_too_large(rival: Estimate, search: Search) -> str | None:
    hardware, peak = search.problem.hardware, _likely_peak(rival, search)
    if peak > hardware.memory_bytes:
        about = "" if rival.setup in search.confirmed else "about "
        need, budget = sizes_apart(peak, hardware.memory_bytes)
        return f"needs {about}{need}, over the budget of {budget}"
    if rival.host_ram_bytes > (hardware.ram_bytes or math.inf):
        return f"needs {format_size(rival.host_ram_bytes)} of host RAM"
    return None


def _likely_peak(rival: Estimate, search: Search) -> int:
    """A rough price takes on the error of the most alike full trace, so that the two can stand in one list."""
    rough = search.pricer.rough
    alike = [
        each
        for each in search.confirmed.values()
        if not each.setup.differences(rival.setup).keys() & set(VARIANT_FIELDS)
    ]
    if not alike or rival.setup in search.confirmed:
        return rival.peak_bytes
    nearest = min(
        alike,
        key=lambda each: (
            len(each.setup.differences(rival.setup)),
            abs(rough(each.setup).peak_bytes - rival.peak_bytes),
        ),
    )
    return rival.peak_bytes + search.rough_error(nearest.setup)


def _why_passed_over(rival: Setup, gain: float, chosen: Setup, search: Search) -> str:
    """For a rival that seems to fit. `gain` is the share of the time that it would save."""
    start = _start(rival, search)
    if start in search.missed:
        return (
            "fits by a rough estimate, but similar setups did not when they were traced with all their layers"
        )
    if gain <= -_SAME_TIME:
        return f"takes {-gain:.0%} longer"
    # A dtype that the search ruled out beforehand has no variant.
    departures = {each.setup: each.departure for each in search.variants}
    is_less_exact = departures.get(start, math.inf) > departures.get(_start(chosen, search), math.inf)
    if is_less_exact and gain < _SAME_TIME:
        return "is no quicker, and less exact"
    if is_less_exact:
        return f"takes {gain:.0%} less time, which is too little to be worth a less exact result"
    if gain < 1 - 1 / NOTICEABLE:
        is_larger = search.pricer.rough(rival).peak_bytes > 1.02 * search.pricer.rough(chosen).peak_bytes
        return "is about as quick, and needs more memory" if is_larger else "is about as quick"
    return f"takes {gain:.0%} less time by a rough estimate, but is not sure to fit"


def _start(setup: Setup, search: Search) -> Setup:
    """The variant that a setup came from."""
    matching = (
        each.setup
        for each in search.variants
        if not each.setup.differences(setup).keys() & set(VARIANT_FIELDS)
    )
    return next(matching, setup)


def _why_dtype(chosen: Estimate, search: Search) -> str:
    if chosen.setup.dtype != search.variants[0].setup.dtype:
        return "so that the job fits"
    quicker = [
        each
        for each in search.weighed.values()
        if each.setup.dtype != chosen.setup.dtype and each.seconds < chosen.seconds
    ]
    if quicker and chosen.setup.dtype == "fp32":
        return "since bf16 would save too little time to be worth its rounding"
    return "which is the fastest precision that suits this device"


def _rate(flops: float) -> str:
    return f"{flops / 1e12:.3g} T" if flops >= 1e12 else f"{flops / 1e9:.0f} G"


def why_nothing_fits(plan: Plan) -> tuple[str, str]:
    """What fills the memory, and what would fit."""
    hardware, peak = plan.hardware, plan.peak_bytes or 0
    if peak > hardware.memory_bytes:
        largest = sorted((plan.memory | plan.modelled).items(), key=lambda item: -item[1])[:3]
        parts = ", ".join(f"{name} {format_size(size)}" for name, size in largest)
        size, budget = sizes_apart(peak, hardware.memory_bytes)
        need = f"{size}, and the budget is {budget}. Most of it is {parts}"
    else:
        size, ram = sizes_apart(plan.host_ram_bytes or 0, hardware.ram_bytes or 0)
        need = f"{size} of host RAM, and there is {ram}"
    changes = "".join(f"\n  {remedy.change}  ({format_size(remedy.peak_bytes)})" for remedy in plan.remedies)
    return f"Nothing fits. The leanest setup needs {need}.", f"Each of these would fit:{changes}"
