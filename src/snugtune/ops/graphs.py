"""Capturing work on a card as a CUDA graph, in a way that a failure does not outlast."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from snugtune.spec.collector import collector_paused
from snugtune.spec.findings import Finding
from snugtune.spec.setup import Dtype

# Between a replay's results and plain ones, as a share of their norm. Other shapes choose other kernels, and some
# kernels add in no fixed order.
TOLERANCES: dict[Dtype, float] = {"fp32": 2e-3, "fp16": 0.04, "bf16": 0.15}


class GraphError(RuntimeError):
    pass


def captured(work: Callable[[], None], pool: Any) -> Callable[[], None]:
    """On the current stream, which cannot be the default one. Nothing runs until the result is called."""
    graph, card = torch.cuda.CUDAGraph(), torch.cuda.current_device()
    generator = torch.cuda.default_generators[card]
    spare_state = generator.clone_state()
    # The collector could free something that waits for the card. Threads that read sensors are no concern of ours.
    with collector_paused():
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                # In case torch has left the generator or the allocator in the middle of the capture.
                generator.graphsafe_set_state(spare_state)
                with contextlib.suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(card, pool)
                raise
    return graph.replay


def give_back() -> None:
    """A graph's pool cannot use what the allocator holds free, nor make it release that."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def finding_of(error: BaseException) -> Finding:
    # Ending a spoiled capture raises an error of its own, which says nothing.
    while error.__context__ is not None and "previous error during capture" in str(error):
        error = error.__context__
    cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
    fix = "The work goes on without them, and is slower. To start without them next time, add: --set cuda_graphs=false"
    return Finding(code="graphs-failed", severity="warning", message=f"CUDA graphs failed: {cause}", fix=fix)
