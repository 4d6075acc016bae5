"""Each operation's cost and result, remembered by the layouts of its arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugtune.planner.trace.operations import OpCost, cost_of, tensors_in

Remake = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Known(NamedTuple):
    work: OpCost
    scratch: int
    allocates: bool
    # How to make the result of a meta operation again without running it, if that is possible.
    remake: Remake | None


# Meta kernels are written in Python and take ten times as long as looking their results up.
KNOWN: dict[Any, Known] = {}
_META = torch.device("meta")
_SCALARS = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


def run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_meta: bool) -> tuple[Any, Known]:
    # An operation's own hash is written in Python. It lives as long as the process, so its identity serves.
    key = [id(func), is_meta, *kwargs]
    _add_signature(args, key)
    if kwargs:
        _add_signature(kwargs.values(), key)
    known = KNOWN.get(signature := tuple(key))
    if known is not None and known.remake is not None:
        return known.remake(args, kwargs), known
    result = func(*args, **kwargs)
    if known is None:
        remake = _remaker(func, args, kwargs, result) if is_meta else None
        work, scratch = cost_of(func, args, kwargs, result)
        known = KNOWN[signature] = Known(work, scratch, not func._schema.is_mutable, remake)
    return result, known


def _add_signature(values: Any, key: list[Any]) -> None:
    for value in values:
        kind = type(value)
        if kind in _SCALARS:
            key += kind, value
        elif isinstance(value, Tensor):
            key += value.shape, value.stride(), value.dtype, value.is_meta
        elif isinstance(value, (tuple, list)):
            key += list, len(value)
            _add_signature(value, key)
        else:
            key += kind, value


def _remaker(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Remake | None:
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
        each is None or (isinstance(each, Tensor) and each.is_meta) for each in results
    ):
        return None
    given = {id(tensor.untyped_storage()) for tensor in tensors_in(args)}
    if any(id(each.untyped_storage()) in given for each in tensors_in(results)):
        return None
    if isinstance(result, Tensor):
        return _maker_of(result)
    container, makers = list if isinstance(result, list) else tuple, list(map(_maker_of, results))
    return lambda args, kwargs: container([make(args, kwargs) for make in makers])


def _maker_of(like: Tensor | None) -> Remake:
    if like is None:
        return lambda args, kwargs: None
    shape, stride, dtype = tuple(like.shape), like.stride(), like.dtype
    return lambda args, kwargs: torch.empty_strided(shape, stride, dtype=dtype, device=_META)
