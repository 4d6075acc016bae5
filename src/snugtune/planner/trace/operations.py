"""What each tensor operation costs, in arithmetic, bytes moved and scratch memory, on any machine."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugtune.planner.trace.recurrences import fla_cost, recurrence_cost


class OpCost(NamedTuple):
    # One of the kinds that `timing` prices, or `UNKNOWN` and the operation's name.
    kind: str
    dtype: str = ""
    # Floating-point operations, or elements for the kinds that a CPU prices by the element.
    amount: int = 0
    bytes: int = 0
    launches: int = 1


# An operation with no rule costs only its launch, and the plan names it.
UNKNOWN = "unknown:"
_DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}

# Operations that launch nothing.
_FREE = """
    empty empty_like empty_strided new_empty new_empty_strided _unsafe_view lift_fresh _local_scalar_dense device
    _record_function_enter_new _record_function_exit promote_types
""".split()
# Operations beside the pointwise ones whose price is the memory that they pass over.
_MOVES = """
    _to_copy copy clone cat stack repeat flip constant_pad_nd fill zero zeros zeros_like ones ones_like full
    full_like new_zeros new_ones new_full arange scalar_tensor sum mean any all max amax min cumsum
    linalg_vector_norm tril triu slice_backward select_backward unfold_backward index_put embedding_dense_backward
    native_layer_norm native_layer_norm_backward nll_loss_backward masked_fill where lerp _softmax_backward_data
    std var cummax topk sort searchsorted scatter roll
    threshold_backward floor_divide rand lift_fresh_copy native_rms_norm _fused_rms_norm_backward
    eye softplus_backward histc logsumexp
""".split()
# These touch only the part of their first argument that the indices name.
_INDEXED = (
    "index index_select embedding gather index_fill index_add index_copy scatter_add nll_loss_forward".split()
)
# A compiled kernel's guards and wrapper take the host as long as this many launches.
_COMPILED_LAUNCHES = 8
# And one of our Triton kernels, with its arguments checked, about this many.
_KERNEL_LAUNCHES = 3
_BY_ELEMENT = {
    **dict.fromkeys(("exp", "silu", "silu_backward", "sigmoid", "log", "cos", "sin", "pow", "polar"), "exp"),
    **dict.fromkeys(("log_sigmoid_forward", "log_sigmoid_backward"), "exp"),
    **dict.fromkeys(("_softmax", "_safe_softmax", "_log_softmax", "_log_softmax_backward_data"), "exp"),
    **dict.fromkeys(("gelu", "gelu_backward", "tanh"), "tanh"),
    **dict.fromkeys(
        ("random", "bernoulli", "native_dropout", "uniform", "exponential", "rand_like"), "random"
    ),
    **dict.fromkeys(("dequantize_4bit", "dequantize_blockwise"), "dequantize"),
}


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def cost_of(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> tuple[OpCost, int]:
    """The work, and the bytes that the kernel allocates for itself while it runs."""
    name = operation.overloadpacket.__name__
    if operation.is_view or name in _FREE or torch.Tag.inplace_view in operation.tags:
        return OpCost("view"), 0
    name = name.removesuffix("_")
    inputs, outputs = list(tensors_in(args)), list(tensors_in(result))
    dtype = next((_DTYPES[each.dtype] for each in (*inputs, *outputs) if each.dtype in _DTYPES), "fp32")
    moved = sum(map(_distinct_bytes, (*inputs, *outputs)))
    if name in _ARITHMETIC:
        kind, amount, scratch = _ARITHMETIC[name](args, kwargs)
        return OpCost(kind, dtype, amount, moved), scratch
    if name in _BY_ELEMENT:
        return OpCost(_BY_ELEMENT[name], dtype, outputs[0].numel(), moved), 0
    if name in ("recurrence", "recurrence_backward"):
        *work, scratch = recurrence_cost(args, name.endswith("backward"), cost_of)
        return OpCost("recurrence", "fp32", *work), scratch
    if name.startswith("fla_delta_rule"):
        *work, scratch = fla_cost(args, name.endswith("backward"))
        return OpCost("fla", dtype, *work), scratch
    if (operation.namespace, name) == ("snugtune", "kernel") and args[0].startswith("attention"):
        (query, *_), (*_, most_keys, scores), is_backward = args[1], args[3], args[0].endswith("backward")
        # Each thread copies one head's keys and values, and sums their gradients.
        scratch = torch.get_num_threads() * (16 if is_backward else 8) * most_keys * query.shape[2]
        work = (10 if is_backward else 4) * scores * query.shape[1:].numel()
        return OpCost("c attention", dtype, work, moved, _KERNEL_LAUNCHES), scratch
    if (operation.namespace, name) == ("snugtune", "kernel"):
        return OpCost("move", dtype, 0, moved + _reread_bytes(args), _KERNEL_LAUNCHES), 0
    if operation.namespace == "snugtune" and name not in _MOVES:
        kind, amount = "move", 0
        if name.startswith("activation") and args[0] != "relu":
            kind, amount = "tanh" if "gelu" in args[0] else "exp", outputs[0].numel()
        return OpCost(kind, dtype, amount, moved, _COMPILED_LAUNCHES), 0
    if name in _INDEXED:
        whole = [each for each in (*inputs, *outputs) if each is inputs[0]]
        return OpCost("move", dtype, 0, 2 * (moved - sum(map(_distinct_bytes, whole)))), 0
    if name.startswith(("_foreach_", "_fused_adam")):
        # They return nothing, and write most of what they read.
        return OpCost("move", dtype, 0, moved * (1 if "norm" in name else 2)), 0
    is_known = name in _MOVES or torch.Tag.pointwise in operation.tags
    return OpCost("move", dtype, 0, moved) if is_known else OpCost(UNKNOWN + name, dtype), 0


def _reread_bytes(args: tuple[Any, ...]) -> int:
    """The loss reads twice the logits that it overwrites."""
    return 2 * args[2][0].nbytes if args[0] == "cross_entropy" else 0


def _distinct_bytes(tensor: Tensor) -> int:
    """A broadcast or overlapping view is read from the little memory that it spans."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return min(tensor.numel(), max(span, 0)) * tensor.element_size()


Rule = Callable[[tuple[Any, ...], dict[str, Any]], tuple[str, int, int]]


def _product(first: int, kind: str = "matmul") -> Rule:
    return lambda args, _: (kind, 2 * args[first].numel() * args[first + 1].shape[-1], 0)


def _attention(kind: str, query_at: int, causal_at: int, longest_at: int | None = None) -> Rule:
    def rule(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, int, int]:
        query, key, is_backward = args[query_at], args[query_at + 1], query_at == 1
        keys = key.shape[2] if longest_at is None else args[longest_at]
        if query.dim() == 3:
            # Flat tokens: the lengths are in a tensor, so a token's example is taken as between mean and longest.
            ends = args[6 if is_backward else 3]
            keys = (keys + len(query) // (len(ends) - 1)) // 2
        if len(args) > causal_at and args[causal_at]:
            # A block of keys with all later queries hides only its own triangle.
            hidden = keys * keys // (2 * max(keys, query.shape[2])) if longest_at is None else keys // 2
            keys = min(keys - hidden, kwargs.get("window_size_left") or keys)
        scratch = _backward_scratch(kind, query, key, args[6]) if is_backward else 0
        # Two products forward and five backward.
        return kind, (10 if is_backward else 4) * query.numel() * keys, scratch

    return rule


def _backward_scratch(kind: str, query: Tensor, key: Tensor, ends: Any) -> int:
    """GPU kernels sum the queries' gradient in fp32, in whole blocks."""
    width = query.shape[-1]
    if kind == "efficient":
        examples, heads, length, _ = query.shape
        return 4 * examples * heads * _up(length, 64 if width <= 64 else 128) * _up(width, 64)
    if kind != "flash":
        return 0
    rows = len(query) + 128 * (len(ends) - 1) if query.dim() == 3 else len(query) * _up(query.shape[1], 128)
    # Each query head first gets its own gradients for the keys and values that it shares.
    repeated = 2 * query.nbytes if key.numel() < query.numel() else 0
    return 4 * rows * query.shape[-2] * _up(width, 32 if width <= 128 else 64) + repeated


def _up(size: int, block: int) -> int:
    return -(-size // block) * block


def _convolution(input_at: int, products: int) -> Rule:
    def rule(args: tuple[Any, ...], _: dict[str, Any]) -> tuple[str, int, int]:
        x_BCL, weight = args[input_at], args[input_at + 1]
        return "batched matmul", products * x_BCL.numel() // x_BCL.shape[1] * weight.numel(), 0

    return rule


def _svd(args: tuple[Any, ...], _: dict[str, Any]) -> tuple[str, int, int]:
    # Golub and Van Loan's count for a thin SVD with both sets of vectors.
    short, long = sorted(args[0].shape)
    return "svd", 6 * long * short**2 + 20 * short**3, 4 * (long * short + 4 * short**2)


_ARITHMETIC: dict[str, Rule] = {
    "mm": _product(0),
    "addmm": _product(1),
    "bmm": _product(0, "batched matmul"),
    "baddbmm": _product(1, "batched matmul"),
    "_linear_pointwise": lambda args, _: ("onednn", 2 * args[0].numel() * args[1].shape[0], 0),
    "_scaled_dot_product_flash_attention_for_cpu": _attention("cpu attention", 0, 4),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention("cpu attention", 1, 7),
    "_scaled_dot_product_efficient_attention": _attention("efficient", 0, 6),
    "_scaled_dot_product_efficient_attention_backward": _attention("efficient", 1, 11),
    "_flash_attention_forward": _attention("flash", 0, 8, longest_at=6),
    "_flash_attention_backward": _attention("flash", 1, 11, longest_at=9),
    "linalg_solve_triangular": lambda args, _: ("batched matmul", args[1].numel() * args[0].shape[-1], 0),
    "convolution": _convolution(0, 2),
    "convolution_backward": _convolution(1, 4),
    "_linalg_svd": _svd,
    "optimizer_update_8bit_blockwise": lambda args, _: ("8-bit update", args[1].numel(), 0),
}
