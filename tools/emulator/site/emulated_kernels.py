"""Computing a CUDA operation's results on the CPU, in the emulated GPU's own memory."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._decomp
from emulated_attention import ATTENTION
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten
Arguments, Keywords = tuple[Any, ...], dict[str, Any]
_CPU = torch.device("cpu")
_HALVES = torch.float16, torch.bfloat16
_NO_ARITHMETIC = {aten.copy_, aten._to_copy, aten.clone, aten.cat, aten.index_select, aten.fill_, aten.zero_}
_NO_ARITHMETIC |= {aten.embedding, aten.index}


# torch's own pytree functions would take more time than all the rest of an operation.
def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: mapped(change, each) for key, each in tree.items()}
    return (
        type(tree)([mapped(change, each) for each in tree]) if type(tree) in (tuple, list) else change(tree)
    )


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list | dict):
        for each in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(each)
    else:
        yield tree


def on_cpu(x: Any) -> Any:
    """A CUDA tensor's own memory, as a CPU tensor."""
    if isinstance(x, torch.device) and x.type == "cuda":
        return _CPU
    if not (isinstance(x, Tensor) and x.is_cuda):
        return x
    storage = x.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    return torch.empty(0, dtype=x.dtype, device=_CPU).set_(same, x.storage_offset(), x.shape, x.stride())


def compute(func: OpOverload, args: Arguments, kwargs: Keywords, results: Any, seed: int | None) -> None:
    """Like a GPU's kernels, it works in fp32 on 16-bit tensors and rounds once."""
    names, written = _signature(func)
    given = dict(zip(names, args, strict=False)) | kwargs
    widens = func.namespace == "aten" and func.overloadpacket not in _NO_ARITHMETIC
    wide = mapped(_widened, given) if widens else dict(given)
    if "generator" in wide:
        wide["generator"] = None
    if seed is not None:
        state = torch.get_rng_state()
        torch.default_generator.manual_seed(seed)
    values = _implementation(func)(*(wide[n] for n in names[: len(args)]), **{n: wide[n] for n in kwargs})
    if seed is not None:
        torch.set_rng_state(state)
    for targets, sources in [(given[n], wide[n]) for n in written if n in given] or [(results, values)]:
        for target, source in zip(leaves(targets), leaves(sources), strict=False):
            are_tensors = isinstance(target, Tensor) and isinstance(source, Tensor)
            if are_tensors and target is not source and target.numel():
                target.copy_(source.reshape(target.shape))


def _widened(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.dtype in _HALVES else x


@functools.cache
def _signature(func: OpOverload) -> tuple[list[str], list[str]]:
    """The names of its arguments, and of those that it writes."""
    arguments = func._schema.arguments
    written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    return [each.name for each in arguments], written


def _implementation(func: OpOverload) -> Callable[..., Any]:
    if func.overloadpacket in ATTENTION:
        return ATTENTION[func.overloadpacket]
    if func._overloadname == "dtype" and func.overloadpacket in (aten.mm, aten.bmm, aten.addmm):
        return lambda *args, **kwargs: func.overloadpacket(*args[:-1], **kwargs)
    if func in (aten._softmax.default, aten._log_softmax.default):
        return lambda x, dim, _: func(x, dim, False)
    if func in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default):
        return lambda gradient, y, dim, _: func(gradient, y, dim, gradient.dtype)
    if func is aten.histc.default:
        # The CPU counts only floats.
        return lambda x, *args, **kwargs: func(x.double(), *args, **kwargs)
    has_cpu_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key(func.name(), "CPU")
    return func if has_cpu_kernel or func.namespace != "aten" else torch._decomp.decomposition_table[func]
