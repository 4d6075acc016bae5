"""The machines that a request is for, and their rates. It needs torch, and not yet transformers."""

import torch

from snugtune.machine.catalogue import named_hardware
from snugtune.machine.detect import detect
from snugtune.planner.cost.calibrate import rates_of, slowdown_now
from snugtune.spec.hardware import Hardware, Rates
from snugtune.spec.machine import Machine
from snugtune.spec.plan import Plan


def machines_of(machine: Machine) -> list[tuple[Hardware, Rates]]:
    """The named GPUs, or else the machine at hand."""
    if machine.gpu:
        return [named_hardware(name, machine) for name in machine.gpu]
    hardware = detect(machine)
    if hardware.cores and torch.get_num_threads() > hardware.cores:
        # torch does not see a container's quota, and more threads than cores make it many times slower.
        torch.set_num_threads(hardware.cores)
    return [(hardware, rates_of(hardware))]


def at_present_pace(plan: Plan, rates: Rates) -> Plan:
    """With times scaled by how busy the CPU is now. This comes last, so that a passing slowness changes no choice."""
    if plan.hardware.kind != "cpu" or not (plan.seconds and plan.seconds_range):
        return plan
    slowdown = slowdown_now(rates, "onednn" if plan.setup.matmul == "onednn" else plan.setup.dtype)
    times = {
        "seconds": plan.seconds * slowdown,
        "seconds_range": tuple(each * slowdown for each in plan.seconds_range),
        "reference_seconds": plan.reference_seconds * slowdown,
        "tokens_per_second": plan.tokens / (plan.seconds * slowdown),
    }
    return plan.model_copy(update=times)
