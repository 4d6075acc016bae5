"""Forward and backward passes over tensors whose place is fixed, so that a graph can replay them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from snugtune.data.frames import Frame, fitted
from snugtune.data.packing import Batch, Ints
from snugtune.models.framed import FramedBatch, padded
from snugtune.models.network import Network
from snugtune.ops.fusing import compiling
from snugtune.ops.kernels.kernel import using_kernels

# In numbers. Kernels read quickest from addresses that are multiples of 16 bytes.
_ALIGNMENT = 8


class FramedPasses:
    """A frame with no replay runs as it is written, which is what a trace sees and what any device can do."""

    def __init__(self, network: Network, parameters: list[nn.Parameter], frames: Sequence[Frame]) -> None:
        """A micro-batch takes the first of `frames` that holds it."""
        self.network, self.frames, device = network, frames, network.runtime.device
        self.replays: dict[Frame, Callable[[], None]] = {}
        # All gradients end to end, for each dtype, so that one kernel zeroes, measures or scales them.
        self.gradients: list[Tensor] = []
        self._views: list[tuple[nn.Parameter, Tensor]] = []
        for dtype in dict.fromkeys(each.dtype for each in parameters):
            alike = [each for each in parameters if each.dtype == dtype]
            *starts, end = _starts([each.numel() for each in alike])
            self.gradients.append(flat := device.empty((end,), dtype))
            for each, start in zip(alike, starts, strict=True):
                self._views.append((each, flat.as_strided(each.shape, each.stride(), start)))
        self._weight, self._loss = device.empty((), torch.float32), device.empty((), torch.float32)
        self._sizes = {
            frame: list(map(len, self._padded(Batch.of_sizes(frame.sizes()), frame))) for frame in frames
        }
        self._inputs = device.empty((max(_starts(each)[-1] for each in self._sizes.values()),), torch.int64)

    def accumulate(self, batches: Sequence[Batch], weight: float) -> Tensor:
        """The sum of the losses. The parameters get the gradients of `weight` times that."""
        self.begin(weight)
        for batch in batches:
            for part, frame in fitted(batch, self.frames):
                self.add(part, frame)
        return self._loss

    def begin(self, weight: float = 0.0) -> None:
        """With no loss so far, and gradients of zero."""
        for each in (self._loss, *self.gradients):
            each.zero_()
        self._weight.fill_(weight)
        for parameter, gradient in self._views:
            parameter.grad = gradient

    def add(self, batch: Batch, frame: Frame) -> Tensor:
        """Gives the sum of the losses so far."""
        *starts, end = _starts(self._sizes[frame])
        joined = np.zeros(end, np.int64)
        for array, start in zip(self._padded(batch, frame), starts, strict=True):
            joined[start : start + len(array)] = array
        self.network.runtime.device.write(self._inputs[:end], joined)
        if frame in self.replays:
            self.replays[frame]()
        else:
            self.run(frame)
        return self._loss

    def run(self, frame: Frame) -> None:
        """What a graph captures. It is given nothing of a batch, so no capture can keep any of one."""
        runtime, sizes = self.network.runtime, self._sizes[frame]
        tensors = [
            self._inputs[start : start + size] for start, size in zip(_starts(sizes), sizes, strict=False)
        ]
        # A graph keeps its masks' places, so those must not depend on when it was captured.
        runtime.masks.draw(seed=0)
        with compiling(runtime.setup.compile), using_kernels(runtime.setup.kernels):
            loss = self.network(FramedBatch.of(tensors, frame))
            (loss * self._weight).backward()
        self._loss.add_(loss.detach())
        runtime.masks.clear()

    def _padded(self, batch: Batch, frame: Frame) -> list[Ints]:
        is_flat = self.network.runtime.setup.attention == "flash"
        return padded(batch, frame, self.network.backbone.start_id, is_flat)


def _starts(sizes: list[int]) -> list[int]:
    """Of arrays laid end to end, and after them the end."""
    return np.cumsum([0, *(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]).tolist()
