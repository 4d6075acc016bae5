"""Kernel launches, copies from the host and waits for the card in one traced LoRA step, ours and the stock path's.

It needs no GPU and no weights. The counts are exact for the traced code; one operation may be several kernels.
"""

import argparse
from collections import Counter
from typing import Any

import numpy as np
import torch
from running import print_header, print_row
from torch.utils._python_dispatch import TorchDispatchMode

from snugtune.data.packing import Batch
from snugtune.models.assemble import assemble
from snugtune.models.source import ModelSource
from snugtune.models.targets import resolve_targets
from snugtune.ops.device import Device
from snugtune.planner.trace.operations import cost_of
from snugtune.planner.trace.tracing import make_fake
from snugtune.spec.job import Job
from snugtune.spec.setup import Setup
from snugtune.step.step import Step

_WAITS = ("_local_scalar_dense", "nonzero", "equal", "is_nonzero")


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in _WAITS:
            self.counts["waits"] += 1
        elif name == "lift_fresh":
            self.counts["copies"] += 1
        elif cost_of(func, args, kwargs or {}, result)[0].kind != "view":
            self.counts["launches"] += 1
        return result


def count(source: ModelSource, job: Job, setup: Setup) -> Counter[str]:
    prompts, answers = np.arange(100, 36, -4), np.arange(40, 24, -1)
    batch = Batch.of_sizes(np.stack([prompts + answers, prompts * source.is_seq2seq, answers], axis=1))
    network = assemble(source, job, setup, Device("meta"), None)
    mode = make_fake(network) if setup.path == "stock" else torch.enable_grad()
    step = Step(network)
    with mode:
        step.prime(with_gradients=False)
        with Counting() as counting:
            step.accumulate([batch], lr=0.0, seed=0)
            step.update(gradient_factor=0.5)
    # The engine reads the loss and the gradient's norm together.
    return counting.counts + Counter(waits=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    print_header("Model", "Path", "Launches", "Copies from the host", "Waits")
    for name in parser.parse_args().models:
        source = ModelSource.open(job := Job(model=name, rank=16, alpha=32))
        job = job.model_copy(update={"targets": resolve_targets(source.skeleton(), None)})
        card = {
            "dtype": "bf16",
            "storage": "bf16",
            "attention": "efficient" if source.is_seq2seq else "flash",
        }
        ours = card | {"loss_chunk": 1024, "norm": "cuda", "join_projections": True}
        for path, fields in {
            "stock": card | {"path": "stock"},
            "fast": ours,
            "fused": ours | {"kernels": "triton"},
            "compiled": ours | {"compile": True},
        }.items():
            counts = count(source, job, Setup.model_validate(fields))
            print_row([name, path, *(f"{counts[key]:,}" for key in ("launches", "copies", "waits"))])


if __name__ == "__main__":
    main()
