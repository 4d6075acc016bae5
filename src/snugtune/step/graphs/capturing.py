"""Capturing a graph for each frame before the first step, and proving each on a batch.

Dropout's masks depend on shapes, so the proof has two links. Without dropout, the padded pass must give what the
plain step gives. With it, and from the same seed, the replay must give what the padded pass gives.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from snugtune.data.frames import Frame
from snugtune.data.packing import Ints
from snugtune.ops.device import make_workspaces
from snugtune.spec.collector import collector_paused
from snugtune.step.graphs.checking import GraphError, Outcome, nudged, trial_batch
from snugtune.step.graphs.passes import FramedPasses
from snugtune.step.step import Step

_LEAST_LOSS_SCALE = 2**-8


def use_graphs(step: Step, frames: Sequence[Frame], tokens: Ints, loss_scale: float) -> str | None:
    """From now on the step replays graphs. Otherwise it stays as it was, and the result says why.

    `tokens` are some of the run's own. No weight changes, and the optimizer's state is emptied.
    """
    failure = None
    try:
        with torch.cuda.device(step.network.runtime.device.torch):
            _Trial(step, frames, tokens, loss_scale).run()
    # A model's own code may raise anything under capture. A fault that graphs did not cause comes again in step 1.
    except Exception as error:
        failure = _first_cause(error)
    step.network.train()
    step.discard_gradients()
    step.optimizer.states.clear()
    if failure is not None:
        drop_graphs(step)
    return failure


def drop_graphs(step: Step) -> None:
    """Gives their pool back."""
    step.discard_gradients()
    step.framed = None
    step.network.runtime.masks.clear()
    gc.collect()
    _give_back()


class _Trial:
    """Every pass that is no replay comes before the first capture, since it cannot use the graphs' pool."""

    def __init__(self, step: Step, frames: Sequence[Frame], tokens: Ints, loss_scale: float) -> None:
        self._step, self._frames, self._scales = step, frames, dict.fromkeys(frames, loss_scale)
        self._batches = {frame: trial_batch(frame, tokens) for frame in frames}
        # The default stream cannot be captured.
        self._stream = torch.cuda.Stream()

    def run(self) -> None:
        step, network, frames = self._step, self._step.network, self._frames
        dtype = network.runtime.setup.dtype
        with self._aside(), nudged(network):
            make_workspaces(network.runtime.device.torch)
            network.eval()
            plain = {frame: self._finite(frame, self._plain) for frame in frames}
        passes = step.framed = FramedPasses(network, step.optimizer.parameters, frames)
        # So that the pool is made beside all that it will have to stand beside.
        step.prime(with_gradients=True)
        with self._aside(), nudged(network):
            for frame in frames:
                self._padded(passes, frame).require_like(plain.pop(frame), dtype, "a padded batch")
            network.train()
            expected = {frame: self._finite(frame, partial(self._padded, passes)) for frame in frames}
        with self._aside():
            # They share one pool, since none leaves anything in it. The largest cuts blocks that serve the others.
            pool = torch.cuda.graph_pool_handle()
            passes.replays = {frame: _captured(partial(passes.run, frame), pool) for frame in frames[::-1]}
        # In the other order and on other weights, which shows a graph that leans on what an earlier one left.
        with nudged(network):
            for frame in frames:
                self._padded(passes, frame).require_like(expected.pop(frame), dtype, "a replay")

    def _finite(self, frame: Frame, take: Callable[[Frame], Outcome]) -> Outcome:
        """With the frame's loss scale lowered until fp16's gradients are finite."""
        while not (outcome := take(frame)).is_finite:
            self._scales[frame] /= 16
            if self._scales[frame] < _LEAST_LOSS_SCALE:
                raise GraphError("the step is not finite on the batch that checks a graph")
        return outcome

    def _plain(self, frame: Frame) -> Outcome:
        step = self._step
        loss = step.accumulate([self._batches[frame]], lr=0.0, seed=0, loss_scale=self._scales[frame])[0]
        outcome = Outcome.of(loss, step.optimizer.parameters)
        step.discard_gradients()
        step.network.runtime.masks.clear()
        return outcome

    def _padded(self, passes: FramedPasses, frame: Frame) -> Outcome:
        batch = self._batches[frame]
        count = self._step.network.objective.count(batch)
        torch.manual_seed(0)
        passes.begin(self._scales[frame] / count)
        return Outcome.of(passes.add(batch, frame) / count, self._step.optimizer.parameters)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Freed memory serves only its own stream, so it is given back at each change."""
        _give_back()
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            _give_back()


def _captured(work: Callable[[], None], pool: Any) -> Callable[[], None]:
    """On the current stream. Gives the replay."""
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
                # Some releases of torch then leave the generator and the allocator in the middle of the capture.
                generator.graphsafe_set_state(spare_state)
                with contextlib.suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(card, pool)
                raise
    return graph.replay


def _give_back() -> None:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def _first_cause(error: BaseException) -> str:
    """Ending a spoiled capture raises an error of its own, which says nothing."""
    while error.__context__ is not None and "previous error during capture" in str(error):
        error = error.__context__
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
