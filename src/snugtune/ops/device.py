"""The one place that knows where tensors live: making them there, and moving them to and from the host."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from snugtune.ops.labels import labelled
from snugtune.spec.setup import Dtype

TORCH_DTYPES: dict[Dtype, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}

Wait = Callable[[], None]

_MOST_PINNED_PUT = 2**20


class Device:
    """A CPU, Apple's MPS, or "meta" for a trace. Copies finish before they return."""

    def __init__(self, name: str) -> None:
        self.torch = torch.device(name)

    @staticmethod
    def named(name: str) -> "Device":
        return CudaDevice(name) if name.startswith("cuda") else Device(name)

    @property
    def is_traced(self) -> bool:
        return self.torch.type == "meta"

    def put(self, array: NDArray[Any]) -> Tensor:
        # Always a copy, so that a real step and its trace allocate alike.
        return torch.from_numpy(array).to(self.torch, non_blocking=self.torch.type == "cuda", copy=True)

    def write(self, target: Tensor, array: NDArray[Any]) -> None:
        target.copy_(torch.from_numpy(array))

    def arange(self, start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=self.torch)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.torch)

    def host_empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with labelled("host"):
            return torch.empty(shape, dtype=dtype, device="meta" if self.is_traced else "cpu")

    def start_copy(self, target: Tensor, source: Tensor) -> Wait:
        """Copy between host and device. Call the result before using `target`, or freeing either."""
        with labelled("transfer"):
            target.copy_(source)
        return lambda: None

    def mark(self) -> Wait:
        """The result blocks any thread until the copies that were started before this have finished."""
        return lambda: None

    def synchronize(self) -> None:
        if self.torch.type == "mps":
            torch.mps.synchronize()


class CudaDevice(Device):
    """Copies run on a stream of their own, from pinned memory, beside the arithmetic."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._copies = torch.cuda.Stream(self.torch)
        _prepare_products(self.torch)

    def put(self, array: NDArray[Any]) -> Tensor:
        """A copy from pageable memory may wait for the card, so a batch's indices go through pinned memory."""
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("the step copies from the host, which a graph would not do again")
        if array.nbytes > _MOST_PINNED_PUT:
            return super().put(array)
        return self._pinned(array).to(self.torch, non_blocking=True)

    def write(self, target: Tensor, array: NDArray[Any]) -> None:
        target.copy_(self._pinned(array), non_blocking=True)

    def _pinned(self, array: NDArray[Any]) -> Tensor:
        source = torch.from_numpy(array)
        return self.host_empty(array.shape, source.dtype).copy_(source)

    def host_empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        try:
            return torch.empty(shape, dtype=dtype, pin_memory=True)
        except RuntimeError:
            # WSL limits pinned memory. Pageable memory gives the same result, without the overlap.
            return torch.empty(shape, dtype=dtype)

    def start_copy(self, target: Tensor, source: Tensor) -> Wait:
        # Earlier kernels may still write the source, or read the memory that the target now has.
        self._copies.wait_stream(arithmetic := torch.cuda.current_stream(self.torch))
        with torch.cuda.stream(self._copies):
            target.copy_(source, non_blocking=True)
        done = self._copies.record_event()

        def wait() -> None:
            finish()

        # A failed step drops `wait` uncalled, and the tensors are then held until the wait is queued after all.
        # `record_stream` would hold freed memory until the card catches up with the host, which no trace sees.
        finish = weakref.finalize(wait, lambda *_held: arithmetic.wait_event(done), target, source)
        finish.atexit = False
        return wait

    def mark(self) -> Wait:
        return self._copies.record_event().synchronize

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch)


@functools.cache
def _prepare_products(card: torch.device) -> None:
    if native := getattr(torch.backends, "python_native", None):
        # torch would compile outer products with Triton, which fails with no C compiler or on an old card.
        native.disable_operations("bmm")
    make_workspaces(card)


def make_workspaces(card: torch.device) -> None:
    """cuBLAS keeps one for each thread and stream. Made later, it would pin a large block that it was cut from."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones((8, 8), device=card, requires_grad=True)
        (x @ x).sum().backward()
