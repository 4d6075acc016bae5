"""A plan in words: one sentence for each choice, or why nothing fits."""

from collections.abc import Iterator

from snugtune.machine.libraries import why_no_fla
from snugtune.planner.advice import mixtures
from snugtune.planner.cost.estimate import Estimate
from snugtune.planner.search.limits import why_no_kernels
from snugtune.planner.search.searching import Search
from snugtune.planner.search.variants import matmul_rate
from snugtune.spec.plan import Plan
from snugtune.spec.units import format_duration, format_size, sizes_apart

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

    start = search.variant_of(setup)
    refusals = [
        each.reason for each in search.refused if each.setup.differences(start).keys() == {"attention"}
    ]
    reason = f"since {refusals[-1]}" if refusals else "which is the fastest kernel that applies"
    if problem.traits.needs or setup.path != "fast":
        yield "attention", f"Attention uses {_KERNEL_NAMES[setup.attention]}", reason
    if problem.traits.has_delta_rule and setup.path != "stock":
        is_plain = setup.mixer == "plain"
        why = (
            next(why_no_fla(problem.hardware), "its kernels need 16 bits")
            if is_plain
            else "this GPU can run it"
        )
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
