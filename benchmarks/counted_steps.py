"""Trains on a card until just before the save, and prints the plan and what torch's allocator counted, as JSON.

Run as: MODEL DATA OUT OPTIONS, where OPTIONS are those of `snugtune.train` as a JSON object.
With `"tight": true` among them, the allocator is capped at the prediction instead of the budget.
"""

import contextlib
import json
import os
import sys
from typing import Any

import torch

import snugtune
from snugtune.machine import host
from snugtune.models.weights import identity
from snugtune.models.weights.checkpoint import Checkpoint

_HOST_RAM_BYTES = 64 * 10**9


class StepsDoneError(Exception):
    """Saving a big model takes minutes and gigabytes, and next to no memory on the card."""


def emulated_counts() -> dict[str, int]:
    """Nothing on a real card."""
    with contextlib.suppress(ImportError):
        from emulated_counters import counters

        return counters()
    return {}


def _cap_at(plan: snugtune.Plan) -> None:
    device, reserved = plan.hardware.device, plan.peak_bytes - plan.modelled["CUDA context"]
    reserved -= plan.modelled.get("graphs", 0)
    torch.cuda.set_per_process_memory_fraction(reserved / torch.cuda.mem_get_info(device)[1], device)


def _leave_weights_unread() -> None:
    """A hollow model's zeros would take minutes to read, and real RAM wherever layers are streamed."""
    Checkpoint.read_into = lambda *_: None
    identity.weights_digest = lambda _: "hollow"
    host.usable_ram_bytes = lambda: _HOST_RAM_BYTES


def count(model: str, data: str, out: str, options: dict[str, Any]) -> dict[str, Any]:
    if os.environ.get("EMULATED_VALUES") == "0":
        _leave_weights_unread()
    plans, codes, steps, is_tight = [], [], [], options.pop("tight", False)

    def hear(event: snugtune.Event) -> None:
        plans.extend([event.plan] if event.plan else [])
        codes.extend([event.finding.code] if event.finding else [])
        steps.extend([emulated_counts()] if event.kind == "step" else [])
        if is_tight and event.phase == "loading":
            _cap_at(plans[-1])
        if event.phase == "saving":
            raise StepsDoneError

    with contextlib.suppress(StepsDoneError):
        snugtune.train(model, data, out=out, on_event=hear, eval=False, **options)
    device = plans[0].hardware.device
    return {
        "plan": plans[0].model_dump(mode="json"),
        "allocated": torch.cuda.max_memory_allocated(device),
        "reserved": torch.cuda.max_memory_reserved(device),
        "has_lost_kernels": "kernel-failed" in codes,
        "has_recovered": "out-of-memory" in codes,
        "is_compiled": plans[0].setup.compile and "compile-failed" not in codes,
        "has_graphs": plans[0].setup.cuda_graphs and "graphs-failed" not in codes,
        # The first step also makes the optimizer's state.
        "per_step": {name: (steps[-1][name] - first) / (len(steps) - 1) for name, first in steps[0].items()},
    }


if __name__ == "__main__":
    print(json.dumps(count(*sys.argv[1:4], json.loads(sys.argv[4]))))
