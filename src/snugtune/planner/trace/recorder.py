"""Watching every allocation and operation of a step, on real tensors or on fake ones."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from snugtune.ops.labels import current_label, repetitions
from snugtune.planner.trace.operations import OpCost, cost_of, tensors_in


class _Known(NamedTuple):
    work: OpCost
    scratch: int
    # How to make the result of a meta operation again without running it, if that is possible.
    remake: Any


# Meta kernels are written in Python and take ten times as long as looking their results up.
_known: dict[Any, _Known] = {}
_LEAST_MAPPED_BYTES = 2**17
_VIEW = _Known(OpCost("view"), 0, None)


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
        kwargs = kwargs or {}
        label = current_label()
        self.spared += (repetitions() - 1) * (func is not torch.ops.prim.device.default)
        if func.is_view or func is torch.ops.prim.device.default:
            self.work[label, _VIEW.work] += func.is_view * repetitions()
            return func(*args, **kwargs)
        if func is torch.ops.aten.rand.default and not args[0]:
            # Some models draw a number to decide whether to skip a layer. The worst case skips none.
            return torch.tensor(0.999)
        if (
            func is torch.ops.aten._local_scalar_dense.default
            and args[0].is_meta
            and args[0].dtype == torch.bool
        ):
            # transformers asks whether a mask hides nothing, to skip it. The worst case keeps it.
            self.waits += 1
            return False
        key = (func, _signature(args), _signature(tuple(kwargs.items())))
        known = _known.get(key)
        if known is not None and known.remake is not None and self._is_meta:
            result = known.remake(args, kwargs)
        else:
            result = func(*args, **kwargs)
            if known is None or self._is_meta:
                remake = _remaker(func, args, kwargs, result) if self._is_meta else None
                known = _known[key] = _Known(*cost_of(func, args, kwargs, result), remake)
        self.work[label, known.work] += repetitions()
        if not func._schema.is_mutable:
            for tensor in tensors_in(result):
                self._track(tensor, label)
        if self._is_card and func is torch.ops.aten.bernoulli_.float:
            # torch's dropout keeps a mask of whole numbers for the tensors that are traced, and of bytes on a card.
            self.sizes[self._live[id(result.untyped_storage())][0]] = result.numel()
        if self._is_card and func is torch.ops.aten._softmax_backward_data.default:
            # A card's kernel first multiplies the gradient by the result.
            self.events.append(~self._allocate(result.nbytes, label))
        if known.scratch:
            self.events.append(~self._allocate(known.scratch, label))
        return result

    def _allocate(self, size: int, part: str) -> int:
        if size >= _LEAST_MAPPED_BYTES:
            self.work[current_label(), OpCost("allocate", bytes=size)] += repetitions()
        self.events.append(len(self.sizes))
        self.sizes.append(size)
        self.parts.append(part)
        return len(self.sizes) - 1

    def _track(self, tensor: Tensor, part: str) -> int | None:
        storage = tensor.untyped_storage()
        identity = id(storage)
        if identity not in self._live:
            if not (size := storage.nbytes()):
                return None
            self._live[identity] = (
                self._allocate(size, part),
                weakref.ref(storage, lambda _: self._free(identity)),
            )
        return self._live[identity][0]

    def _free(self, identity: int) -> None:
        self.events.append(~self._live.pop(identity)[0])


def forget_operations() -> None:
    """Gives back the memory of what made tracing quick."""
    _known.clear()


def _signature(values: Any) -> Any:
    return tuple(
        (value.shape, value.stride(), value.dtype, value.is_meta)
        if isinstance(value, Tensor)
        else _signature(value)
        if isinstance(value, tuple | list)
        else (type(value), value)
        for value in values
    )


def _remaker(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    if result is None:
        return lambda args, kwargs: None
    if torch.Tag.inplace_view in func.tags:
        return None
    if args and result is args[0]:
        return lambda args, kwargs: args[0]
    if result is kwargs.get("out"):
        return lambda args, kwargs: kwargs["out"]
    results = [result] if isinstance(result, Tensor) else result
    if not isinstance(results, tuple | list) or not all(
        isinstance(each, Tensor) and each.is_meta for each in results
    ):
        return None
    given = {id(tensor.untyped_storage()) for tensor in tensors_in(args)}
    if any(id(each.untyped_storage()) in given for each in results):
        return None
    layouts = [(each.shape, each.stride(), each.dtype) for each in results]
    container = (
        (lambda made: made[0]) if isinstance(result, Tensor) else list if isinstance(result, list) else tuple
    )
    return lambda args, kwargs: container(
        [torch.empty_strided(shape, stride, dtype=dtype, device="meta") for shape, stride, dtype in layouts]
    )
