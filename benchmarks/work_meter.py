"""What one optimizer step asks of an emulated card, whoever takes it. It imports nothing of snugtune's."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from emulated_counters import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

# The first compiles, the second is counted, and the third is watched.
STEPS = 3
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "gemm_4bit")
_LOOKUPS = ("embedding", "index", "index_select", "gather")


class Traffic(TorchDispatchMode):
    """Adds up the tensors that each operation or Triton kernel is given and gives, products and attention apart."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = self.seen_launches = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise a peer's compiled code would run uncompiled.
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, bytes_before = func.overloadpacket.__name__.removesuffix("_"), self.bytes
        result, launches = self._seeing(lambda: func(*args, **kwargs or {}))
        is_apart = name in _PRODUCTS or "attention" in name or self.bytes != bytes_before
        if (launches or name in ("copy", "clone")) and not is_apart:
            self._add([result, result] if name in _LOOKUPS else [args, result])
        return result

    @contextlib.contextmanager
    def with_triton(self) -> Iterator[None]:
        run = JITFunction.run

        def watched(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            self._add([args, kwargs])
            return self._seeing(lambda: run(kernel, *args, **kwargs))[0]

        JITFunction.run = watched
        try:
            with self:
                yield
        finally:
            JITFunction.run = run

    def _seeing(self, call: Callable[[], Any]) -> tuple[Any, int]:
        seen, before = self.seen_launches, counters()["launches"]
        result = call()
        launches = counters()["launches"] - before
        self.seen_launches = seen + launches
        return result, launches

    def _add(self, values: Any) -> None:
        tensors = [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
        # A copy to or from the host goes over the link.
        for each in tensors if all(each.is_cuda or not each.dim() for each in tensors) else ():
            span = 1 + sum(
                (size - 1) * stride for size, stride in zip(each.shape, each.stride(), strict=True)
            )
            self.bytes += min(each.numel(), max(span, 0)) * each.element_size()


class Meter:
    def __init__(self) -> None:
        self._counts: list[dict[str, int]] = []
        self._traffic, self._watching = Traffic(), contextlib.ExitStack()
        self._allocated = 0

    def step_done(self) -> None:
        self._counts.append(counters())
        if len(self._counts) == 1:
            torch.cuda.reset_peak_memory_stats()
        elif len(self._counts) == 2:
            self._allocated = torch.cuda.max_memory_allocated()
            self._watching.enter_context(self._traffic.with_triton())
        else:
            self._watching.close()

    def result(self) -> dict[str, int]:
        """Compiled code and libraries that are called through ctypes launch kernels whose bytes are unseen."""
        first, second, third = self._counts
        return {name: second[name] - first[name] for name in ("launches", "waits")} | {
            "bytes": self._traffic.bytes,
            "unseen_launches": third["launches"] - second["launches"] - self._traffic.seen_launches,
            "allocated": self._allocated,
        }
