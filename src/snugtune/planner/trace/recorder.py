"""Watching every allocation and operation of a step, on real tensors or on fake ones."""

import functools
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from snugtune.ops.labels import current_label, repetitions
from snugtune.planner.trace.operations import OpCost, tensors_in
from snugtune.planner.trace.remembering import KNOWN, run

_LEAST_MAPPED_BYTES = 2**17
_VIEW = OpCost("view")
_aten = torch.ops.aten
_DEVICE, _RAND, _ITEM = torch.ops.prim.device.default, _aten.rand.default, _aten._local_scalar_dense.default
_BERNOULLI, _SOFTMAX_BACKWARD = _aten.bernoulli_.float, _aten._softmax_backward_data.default
_allocation = functools.lru_cache(1024)(lambda size: OpCost("allocate", bytes=size))


class Recorder(TorchDispatchMode):
    def __init__(self, is_meta: bool, is_card: bool = False) -> None:
        super().__init__()
        self._is_meta, self._is_card = is_meta, is_card
        self._live: dict[int, tuple[int, Any]] = {}
        # For each tensor, by its number: its size and the part of memory that it belongs to.
        self.sizes: list[int] = []
        self.parts: list[str] = []
        # Numbers as they are allocated, and their complements as they are freed.
        self.events: list[int] = []
        # Operations that are counted in the work without having been run.
        self.spared = 0
        self.work: Counter[tuple[str, OpCost]] = Counter()
        # Values that the model's own code asked for, which a card would have to be waited for.
        self.waits = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled here, and guarding against that doubles the cost of each operation.
        return False

    def claim(self, tensors: Iterable[Tensor], part: str) -> None:
        """Count these tensors, if they are not yet counted, and under this part."""
        for tensor in tensors:
            if (number := self._track(tensor, part)) is not None:
                self.parts[number] = part

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # A plan comes here some hundred thousand times, so each lookup counts.
        kwargs = kwargs or {}
        if func is _DEVICE:
            return func(*args, **kwargs)
        label, times = current_label(), repetitions()
        self.spared += times - 1
        if func.is_view:
            self.work[label, _VIEW] += times
            return func(*args, **kwargs)
        if func is _RAND and not args[0]:
            # Some models draw a number to decide whether to skip a layer. The worst case skips none.
            return torch.tensor(0.999)
        if func is _ITEM and args[0].is_meta and args[0].dtype == torch.bool:
            # transformers asks whether a mask hides nothing, to skip it. The worst case keeps it.
            self.waits += 1
            return False
        result, known = run(func, args, kwargs, self._is_meta)
        self.work[label, known.work] += times
        if known.allocates:
            for tensor in (result,) if type(result) is Tensor else tensors_in(result):
                self._track(tensor, label)
        if func is _BERNOULLI and self._is_card:
            # torch's dropout keeps a mask of whole numbers for the tensors that are traced, and of bytes on a card.
            self.sizes[self._live[id(result.untyped_storage())][0]] = result.numel()
        if func is _SOFTMAX_BACKWARD and self._is_card:
            # A card's kernel first multiplies the gradient by the result.
            self.events.append(~self._allocate(result.nbytes, label))
        if known.scratch:
            self.events.append(~self._allocate(known.scratch, label))
        return result

    def _allocate(self, size: int, part: str) -> int:
        if size >= _LEAST_MAPPED_BYTES:
            self.work[current_label(), _allocation(size)] += repetitions()
        self.events.append(len(self.sizes))
        self.sizes.append(size)
        self.parts.append(part)
        return len(self.sizes) - 1

    def _track(self, tensor: Tensor, part: str) -> int | None:
        storage = tensor.untyped_storage()
        identity = id(storage)
        if (live := self._live.get(identity)) is not None:
            return live[0]
        if not (size := storage.nbytes()):
            return None
        number = self._allocate(size, part)
        self._live[identity] = number, weakref.ref(storage, functools.partial(self._free, identity))
        return number

    def _free(self, identity: int, _: object) -> None:
        self.events.append(~self._live.pop(identity)[0])


def forget_operations() -> None:
    """Gives back the memory of what made tracing quick."""
    KNOWN.clear()
