"""Frozen layers that visit the device one at a time, from host RAM or from their files."""

import itertools
import math
import tempfile
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import torch
from torch import Tensor

from snugtune.ops.device import Device, Wait
from snugtune.ops.formats import PartSpec
from snugtune.spec.cache import cache_folder
from snugtune.spec.errors import InputError
from snugtune.spec.units import format_size

_ALIGNMENT = 512
_MOST_PIECES, _LEAST_PIECE = 4, 2**16
# The most pinned memory that `on_host` takes for each byte of a layer.
PINNED_EXCESS = 1.07

# Starts filling a buffer on the device with the numbered layer.
Loader = Callable[[int, Tensor], Wait]


class BufferLayout:
    """Where a layer's tensors lie in one buffer of bytes."""

    def __init__(self) -> None:
        self.size = 0
        self._places: list[tuple[int, int, PartSpec]] = []

    def add(self, specs: list[PartSpec]) -> range:
        first = len(self._places)
        for shape, dtype in specs:
            size = math.prod(shape) * dtype.itemsize
            self._places.append((self.size, self.size + size, (shape, dtype)))
            self.size += -(-size // _ALIGNMENT) * _ALIGNMENT
        return range(first, len(self._places))

    def views(self, buffer: Tensor, numbers: range) -> list[Tensor]:
        places = self._places[numbers.start : numbers.stop]
        return [buffer[start:stop].view(dtype).view(shape) for start, stop, (shape, dtype) in places]


class LayerStream:
    """Two buffers take turns: one holds the layer at work, while the next layer arrives in the other."""

    def __init__(self, buffers: list[Tensor], sizes: list[int], load: Loader) -> None:
        self.buffers, self._sizes, self._load = buffers, sizes, load
        self._holding: list[int | None] = [None, None]
        self._arriving: list[Wait | None] = [None, None]
        self._current = -1

    def layer(self, index: int) -> Tensor:
        if index != self._current:
            going_backward = index == self._current - 1
            self._current = index
            self._request(index)
            self._finish(index % 2)
            following = index - 1 if going_backward else index + 1
            if 0 <= following < len(self._sizes):
                self._request(following)
        return self.buffers[index % 2]

    def _request(self, index: int) -> None:
        slot = index % 2
        if self._holding[slot] != index:
            self._finish(slot)
            self._holding[slot] = index
            self._arriving[slot] = self._load(index, self.buffers[slot][: self._sizes[index]])

    def _finish(self, slot: int) -> None:
        wait, self._arriving[slot] = self._arriving[slot], None
        if wait is not None:
            wait()


def on_host(device: Device, layer: Tensor) -> list[Tensor]:
    """A copy of its bytes, end to end in a few pieces, since pinned memory is rounded up to a power of two."""
    sizes: list[int] = []
    while (rest := len(layer) - sum(sizes)) > _LEAST_PIECE and len(sizes) < _MOST_PIECES - 1:
        sizes.append(2 ** (rest.bit_length() - 1))
    pieces = layer.split([each for each in (*sizes, rest) if each])
    return [device.host_empty((len(each),), torch.uint8).copy_(each) for each in pieces]


def from_ram(device: Device, layers: list[list[Tensor]]) -> Loader:
    def load(index: int, buffer: Tensor) -> Wait:
        pieces = layers[index]
        waits = list(map(device.start_copy, buffer.split(list(map(len, pieces))), pieces))

        def wait() -> None:
            for each in waits:
                each()

        return wait

    return load


def from_files(device: Device, read: Callable[[int, Tensor], None], sizes: list[int]) -> Loader:
    """`read` fills host memory, on a thread. A CPU's buffers are host memory themselves."""
    reader = ThreadPoolExecutor(1, thread_name_prefix="snugtune-stream")
    if device.torch.type == "cpu":
        return lambda index, buffer: reader.submit(read, index, buffer).result
    return _Staging(device, read, sizes, reader).load


class _Staging:
    """While a card computes one layer, the next is copied to it, and the one after that is read."""

    def __init__(
        self, device: Device, read: Callable[[int, Tensor], None], sizes: list[int], reader: Executor
    ) -> None:
        self._device, self._read, self._sizes, self._reader = device, read, sizes, reader
        self._pinned = [device.host_empty((max(sizes),), torch.uint8) for _ in range(2)]
        # For each of the two: the layer that was last read into it, and the wait until its last copy has left.
        self._readings: dict[int, tuple[int, Future[Tensor]]] = {}
        self._emptied: list[Wait] = [lambda: None] * 2
        self._latest = -1

    def load(self, index: int, buffer: Tensor) -> Wait:
        wait = self._device.start_copy(buffer, self._reading(index).result())
        self._emptied[index % 2] = self._device.mark()
        following, self._latest = index + (1 if index > self._latest else -1), index
        if 0 <= following < len(self._sizes):
            self._reading(following)
        return wait

    def _reading(self, index: int) -> Future[Tensor]:
        slot = index % 2
        if self._readings.get(slot, (None,))[0] != index:
            self._readings[slot] = index, self._reader.submit(self._fill, index, self._emptied[slot])
        return self._readings[slot][1]

    def _fill(self, index: int, until_empty: Wait) -> Tensor:
        until_empty()
        self._read(index, layer := self._pinned[index % 2][: self._sizes[index]])
        return layer


def spilled(read: Callable[[int, Tensor], None], sizes: list[int]) -> Callable[[int, Tensor], None]:
    """For layers that are costly to make: each is made once, into a nameless file that goes when this does."""
    # Not the system's temporary folder, which may be in RAM.
    folder = cache_folder("spill")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        for index, size in enumerate(sizes):
            read(index, layer := torch.zeros(size, dtype=torch.uint8))
            file.write(layer.numpy().data)
        file.flush()
    except OSError as error:
        raise InputError(
            f"The layers that do not fit need {format_size(sum(sizes))} in {folder}: {error.strerror}.",
            "Free some space, or set SNUGTUNE_CACHE to a larger disk.",
        ) from error

    starts = [0, *itertools.accumulate(sizes)]

    def read_back(index: int, buffer: Tensor) -> None:
        file.seek(starts[index])
        file.readinto(buffer.numpy().data)

    weakref.finalize(read_back, file.close)
    return read_back
