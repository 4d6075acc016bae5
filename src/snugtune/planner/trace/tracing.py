"""Running the step under the recorder, and what that tells."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from snugtune.data.frames import Frame
from snugtune.data.packing import Batch
from snugtune.models.assemble import assemble
from snugtune.models.network import Network
from snugtune.models.source import ModelSource
from snugtune.ops.device import Device
from snugtune.planner.trace.operations import OpCost
from snugtune.planner.trace.recorder import Recorder
from snugtune.planner.trace.sizes import sizes_of
from snugtune.planner.trace.timeline import Timeline, pinned_bytes
from snugtune.planner.workload import Sample
from snugtune.spec.collector import collector_paused
from snugtune.spec.job import Job
from snugtune.spec.setup import Setup
from snugtune.step.graphs.passes import FramedPasses
from snugtune.step.step import Step

# A label from `ops.labels`, what was done under it, and how often.
Tally = list[tuple[str, OpCost, int]]
# The segments of a card's caching allocator.
Allocator = Literal["fixed", "expandable"]


@dataclass(frozen=True)
class Trace:
    """It holds counts and no rates, so one trace serves any machine."""

    # The peak of device tensors in each phase, and their parts at the highest.
    peaks: dict[str, int]
    parts: dict[str, int]
    # Sizes that the modelled terms are worked out from.
    counts: dict[str, int]
    # Of the typical micro-batch, of one update, and of GaLore's occasional SVDs.
    micro_batch: Tally
    update: Tally
    projection: Tally

    @property
    def peak_bytes(self) -> int:
        return max(self.peaks.values())


def trace(
    source: ModelSource,
    job: Job,
    setup: Setup,
    sample: Sample,
    new_token_ids: tuple[int, ...] = (),
    allocator: Allocator | None = None,
) -> Trace:
    network = assemble(source, job, setup, Device("meta"), None, new_token_ids)
    mode: AbstractContextManager[Any] = nullcontext()
    if setup.path == "stock":
        # Autocast and transformers' own choices need tensors that claim a real device.
        mode = make_fake(network)
    step = Step(network)
    with mode:
        return record(step, sample, allocator)


def record(step: Step, sample: Sample, allocator: Allocator | None = None) -> Trace:
    """Two optimizer steps, since optimizer state arrives only after the first, and then an evaluation.

    A quick sample has one micro-batch, and gets one step that is primed with that state.
    """
    network = step.network
    recorder = Recorder(network.runtime.device.is_traced, allocator is not None)
    trained = step.optimizer.parameters
    recorder.claim([*network.parameters(), *network.buffers(), *network.weights_on_device], "weights")
    recorder.claim(trained if network.runtime.job.method == "lora" else [], "adapters")
    recorder.claim(network.weights_on_host, "host")
    phases: list[tuple[str, int]] = []
    spared: list[int] = []
    priming, work_of_steps = recorder.work, list[Counter[tuple[str, OpCost]]]()

    def enter(phase: str) -> None:
        recorder.claim((each.grad for each in trained if each.grad is not None), "gradients")
        phases.append((phase, len(recorder.events)))

    def enter_pass(name: str) -> None:
        # Each pass is a phase of its own, since one that is lower in a few layers may be the highest in many.
        enter(f"{name} {len(phases)}" if network.training else "evaluation")

    hooks = [
        network.register_forward_pre_hook(lambda *_: enter_pass("forward")),
        network.register_forward_hook(lambda *_: enter_pass("backward")),
    ]
    typical, worst = sample.batch(sample.typical), [sample.batch(sizes) for sizes in sample.worst]
    later_steps = [[typical, *worst]] if sample.accumulates else [[batch] for batch in worst]
    # When cyclic garbage goes is chance, and the collector would take a third of the time.
    try:
        with collector_paused(), recorder:
            if sample.frames:
                # A frame that holds another is the larger, so each batch takes its own.
                frames = sorted({Frame.of(each) for each in (sample.typical, *sample.worst)}, key=sum)
                step.framed = FramedPasses(network, trained, frames)
            if not worst:
                enter("update")
                step.prime(with_gradients=sample.accumulates)
            for batches in [[typical], *later_steps] if worst else [[typical]]:
                recorder.work = Counter()
                work_of_steps.append(recorder.work)
                step.accumulate(batches, lr=0.0, seed=0)
                spared.append(recorder.spared)
                enter("update")
                step.update(gradient_factor=0.5)
                recorder.claim(step.optimizer.state_tensors(), "optimizer")
            recorder.work = Counter()
            # With graphs, a check during training must fit beside their pool and the optimizer's state.
            if not sample.frames:
                step.optimizer.states.clear()
            if sample.held_out is not None:
                with torch.no_grad():
                    network.eval()(Batch.of_sizes(sample.held_out))
            enter("end")
    finally:
        network.train()
        for hook in hooks:
            hook.remove()
    memory = Timeline(recorder, phases)
    first, last = work_of_steps[0], work_of_steps[-1]
    return Trace(
        peaks=memory.peaks,
        parts=memory.parts,
        counts=sizes_of(step)
        | {"slack": memory.cuda_slack(allocator == "expandable", bool(sample.frames)) if allocator else 0}
        | {"waits": recorder.waits}
        | {"spared operations": spared[0]}
        | {"pinned bytes": memory.pinned_peak}
        | {"pinned weight bytes": sum(pinned_bytes(each.nbytes) for each in network.weights_on_host)}
        | {f"moment:{name}": size for name, size in memory.moments.items()},
        micro_batch=[
            (*entry, count) for entry, count in first.items() if entry[0] not in ("optimizer", "projection")
        ],
        # The first update also makes the optimizer's state.
        update=[(*entry, count) for entry, count in last.items() if entry[0] == "optimizer"],
        projection=[
            (*entry, count) for entry, count in (priming + first).items() if entry[0] == "projection"
        ],
    )


def make_fake(network: Network) -> FakeTensorMode:
    """Swaps the network's meta tensors for fake ones on the CPU."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    fakes: dict[torch.Tensor, torch.Tensor] = {}

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        if tensor not in fakes:
            with mode:
                made = torch.empty(tensor.shape, dtype=tensor.dtype)
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                fakes[tensor] = torch.nn.Parameter(made, tensor.requires_grad) if is_parameter else made
        return fakes[tensor]

    for module in network.modules():
        for table in (module._parameters, module._buffers):
            table.update({name: fake(each) for name, each in table.items() if each is not None})  # type: ignore[misc]
    network.weights_on_device[:] = map(fake, network.weights_on_device)
    network.runtime.device.torch = torch.device("cpu")
    return mode
