"""The findings of a plan: what its user should know of the setup that was chosen."""

from collections.abc import Iterator

from snugtune.planner.advice import mixtures
from snugtune.planner.advice.pinned import advice
from snugtune.planner.cost.estimate import Estimate
from snugtune.planner.problem import Problem
from snugtune.planner.search.searching import Search
from snugtune.planner.trace.operations import UNKNOWN
from snugtune.spec.findings import Finding
from snugtune.spec.setup import Setup
from snugtune.spec.units import format_duration, format_size


def unpriced(chosen: Estimate) -> Iterator[Finding]:
    if names := sorted(key.removeprefix(UNKNOWN) for key in chosen.figures if key.startswith(UNKNOWN)):
        message = (
            f"The prediction leaves out the time and scratch memory of these operations: {', '.join(names)}."
        )
        fix = "The run will take longer than predicted. Please report the model."
        yield Finding(code="unpriced-operations", severity="warning", message=message, fix=fix)


def findings(setup: Setup, problem: Problem) -> Iterator[Finding]:
    job, hardware = problem.job, problem.hardware
    yield from hardware.findings
    yield from advice(setup, problem)
    yield from mixtures.findings(problem)
    if setup.path == problem.traits.path == "stock":
        message = f"This model trains on the stock path, with padding and full logits: {problem.traits.why_not_fast}."
        yield Finding(code="stock-path", severity="note", message=message)
    if setup.path == "padded":
        how = "one at a time" if problem.traits.layout == "single" else "in padded batches"
        message = f"This model's examples cannot be packed, so they are trained {how}: {problem.traits.why_not_fast}."
        yield Finding(code="padded-path", severity="note", message=message)
    if (
        setup.quantize not in ("none", problem.source.saved_quantization)
        and job.quantize == "auto"
        and "quantize" not in problem.pins
    ):
        message = f"The frozen weights are quantized to {setup.quantize}, which changes the result a little."
        fix = "Unquantized, the job does not fit or is over twice as slow. --quantize none forbids it."
        yield Finding(code="quantized", severity="note", message=message, fix=fix)
    if setup.optimizer != "adamw" and job.optimizer == "auto" and "optimizer" not in problem.pins:
        message = f"The optimizer is {setup.optimizer}, which learns a little differently from AdamW."
        fix = "With AdamW the job does not fit or is over twice as slow. --optimizer adamw forbids it."
        yield Finding(code="smaller-optimizer", severity="note", message=message, fix=fix)
    if setup.adapter_storage == "bf16" and "adapter_storage" not in problem.pins:
        message = (
            "Adapters and their optimizer state are held in bf16, and their updates rounded stochastically."
        )
        fix = "In fp32 the job does not fit or is over twice as slow. --set adapter_storage=fp32 forbids it."
        yield Finding(code="bf16-adapters", severity="note", message=message, fix=fix)
    if setup.update_in_backward:
        message = (
            "Each weight is updated during the backward pass, so the gradients never all exist at once. "
            "That rules out gradient clipping and gradient accumulation."
        )
        yield Finding(
            code="no-clipping", severity="note", message=message, fix="--max-grad-norm 1 insists on clipping."
        )
    if hardware.devices > setup.processes:
        message = f"The plan uses {setup.processes} of the {hardware.devices} GPUs."
        yield Finding(
            code="idle-gpus",
            severity="note",
            message=message,
            fix=f"--processes {hardware.devices} uses them all.",
        )


def instead_of_streaming(chosen: Estimate, search: Search) -> Iterator[Finding]:
    """Streaming keeps the weights exact at a price in RAM and time, which its user may not want to pay."""
    setup, problem = chosen.setup, search.problem
    is_exact = setup.quantize == "none" or setup.quantize == problem.source.saved_quantization == "fp8"
    is_open = is_exact and not problem.asked_for.keys() & {"quantize", "streamed_layers"}
    if not (chosen.fits and setup.streamed_layers and is_open and (nf4 := search.in_nf4(setup))):
        return
    if nf4.setup.streamed_layers < setup.streamed_layers:
        exact, rounded = (
            f"about {format_duration(each.seconds)} and {format_size(each.host_ram_bytes)} of RAM"
            for each in (chosen, nf4)
        )
        message = (
            f"Layers are streamed so that the weights stay exact, and the run takes {exact}. "
            f"With NF4 weights, which change the result a little, it would take {rounded}."
        )
        yield Finding(
            code="streamed", severity="note", message=message, fix="To use NF4, add: --quantize nf4"
        )


def of_objective(chosen: Estimate, problem: Problem) -> Iterator[str]:
    job, schedule = problem.job, problem.workload.schedule
    if job.objective in ("dpo", "kto"):
        yield (
            f"{job.objective.upper()} needs no reference model, since the starting model scores the answers before the "
            f"first step. That takes about {format_duration(chosen.reference_seconds)} more."
        )
    if job.objective == "grpo":
        yield (
            f"GRPO samples {schedule.copies} answers to each prompt, {chosen.sampling['sampled_rows']} at a time. "
            f"The time and the tokens are for answers that all reach the limit of {job.max_target_length} tokens, "
            "so a run is usually shorter."
        )
