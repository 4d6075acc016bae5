"""What a script does that the stock path does not reproduce, added to its estimate by arithmetic."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from snugtune.doctor.script import Script
from snugtune.models.targets import adapted_parameters, matches, quantizable_layers
from snugtune.planner.cost.estimate import Estimate
from snugtune.planner.cost.timing import elapsed
from snugtune.planner.problem import Problem
from snugtune.spec.setup import DTYPE_BYTES, Setup

# What bitsandbytes' Python costs for each product beyond the traced operations, in launches of a plain one.
# Measured with layers of width 64 on a CPU, forward and backward: 313 µs in 4 bits, and 46 µs unquantized.
_BITSANDBYTES_LAUNCHES = 6


def adjusted(estimate: Estimate, script: Script, setup: Setup, model: Any, problem: Problem) -> Estimate:
    hardware = problem.hardware
    parts, modelled = Counter(estimate.parts), dict(estimate.modelled)
    # snugtune's own sample answers are no part of this run.
    modelled.pop("loading and sampling", None)
    # These two engines' own model already covers the trained weights' dtype and state.
    if not setup.shards_state:
        _size_trained_weights(parts, estimate, script, setup, model)
    if problem.job.expert_rank:
        # PEFT adds the adapter to a copy of each stack, keeps that for backward, and takes its whole gradient.
        stacks = adapted_parameters(model, problem.job.targets or ()).values()
        sizes = [(each.experts or 0) * math.prod(each.shape) * DTYPE_BYTES[setup.storage] for each in stacks]
        parts["activations"] += sum(sizes) // (setup.checkpointed_layers or 1) + max(sizes)
    if hardware.kind == "cpu" and not setup.fused_optimizer and not script.adapter:
        # On a CPU, torch's plain AdamW makes two copies of each weight in turn.
        largest = max(each.numel() for each in model.parameters()) * DTYPE_BYTES[setup.storage]
        parts["optimizer"] += max(0, round(estimate.figures["peak:update"]) + 2 * largest - parts.total())
    if script.is_split:
        # The last card holds its share of the layers, and all of the loss.
        parts = Counter(
            {name: size if name == "loss" else size // script.devices for name, size in parts.items()}
        )
        modelled["allocator"] = modelled.get("allocator", 0) // script.devices
    changed = replace(estimate, parts=dict(+parts), modelled=modelled)
    host_ram = estimate.host_ram_bytes
    if hardware.kind != "cuda":
        host_ram += script.processes * (changed.peak_bytes - estimate.peak_bytes)
    elif not (script.device_map or script.is_quantized or setup.shards_weights) and script.is_older:
        # transformers 4 builds the whole model in each process's RAM before it moves to the card.
        loaded = estimate.figures["weight numbers"] * (2 if script.weights in ("fp16", "bf16", "auto") else 4)
        host_ram = max(host_ram, round(script.processes * loaded))
    seconds = estimate.seconds
    if setup.quantize != "none":
        seconds += _bitsandbytes_seconds(estimate, setup, model, problem)
    excess = max(changed.peak_bytes - hardware.memory_bytes, host_ram - (hardware.ram_bytes or 2**62))
    return replace(changed, host_ram_bytes=host_ram, excess=excess, seconds=seconds)


def _bitsandbytes_seconds(estimate: Estimate, setup: Setup, model: Any, problem: Problem) -> float:
    products = len(quantizable_layers(model)) * (3 if setup.checkpointed_layers else 2)
    launches = _BITSANDBYTES_LAUNCHES * products * problem.workload.sample(setup).micro_batches
    host, device = (estimate.figures[f"seconds:{name}"] for name in ("host", "device"))
    slower = host + launches * problem.rates.launch_seconds
    return elapsed(slower, device, 0, not problem.is_cpu) - elapsed(host, device, 0, not problem.is_cpu)


def _size_trained_weights(
    parts: Counter[str], estimate: Estimate, script: Script, setup: Setup, model: Any
) -> None:
    size, trained = DTYPE_BYTES[setup.storage], round(estimate.figures["trained numbers"])
    if script.adapter and script.narrow_adapters and (size == 2 or (script.is_quantized and script.bf16)):
        for name in ("adapters", "gradients", "optimizer"):
            parts[name] //= 2
    if script.adapter:
        # PEFT copies these modules, and trains the copies whole.
        names = script.saved_modules
        names = tuple(names.split(",")) if isinstance(names, str) else names
        modules = [module for name, module in model.named_modules() if matches(name, names)]
        whole = sum(each.numel() for module in modules for each in module.parameters())
        parts.update(adapters=whole * size, gradients=whole * size)
        parts["optimizer"] += 2 * whole * size * (setup.optimizer == "adamw")
        trained += whole
    if setup.optimizer == "adamw8bit" and parts["optimizer"]:
        parts["optimizer"] = 2 * trained
