"""Capturing a graph for each frame before the first step, and proving each on a batch.

Dropout's masks depend on shapes, so the proof has two links. Without dropout, the padded pass must give what the
plain step gives. With it, and from the same seed, the replay must give what the padded pass gives.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from snugtune.data.frames import Frame
from snugtune.data.packing import Ints
from snugtune.ops.device import make_workspaces
from snugtune.ops.graphs import GraphError, captured, finding_of, give_back
from snugtune.spec.findings import Finding
from snugtune.step.graphs.checking import Outcome, nudged, trial_batch
from snugtune.step.graphs.passes import FramedPasses
from snugtune.step.step import Step

_LEAST_LOSS_SCALE = 2**-8


def use_graphs(step: Step, frames: Sequence[Frame], tokens: Ints, loss_scale: float) -> Finding | None:
    """From now on the step replays graphs. Otherwise it stays as it was, and the result says why.

    `tokens` are some of the run's own. No weight changes, and the optimizer's state is emptied.
    """
    failure = None
    try:
        with torch.cuda.device(step.network.runtime.device.torch):
            _Trial(step, frames, tokens, loss_scale).run()
    # A model's own code may raise anything under capture. A fault that graphs did not cause comes again in step 1.
    except Exception as error:
        failure = finding_of(error)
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
    give_back()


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
            passes.replays = {frame: captured(partial(passes.run, frame), pool) for frame in frames[::-1]}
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
        give_back()
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            give_back()
