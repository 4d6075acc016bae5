from typing import Any

import triton
import triton.language as tl

from snugtune.ops.kernels.programs.blocks import block_of, load_wide, own_rows, tanh
from snugtune.ops.kernels.proof import Reads, Writes


def activation(reads: Reads, writes: Writes, kind: int) -> None:
    _launch([*reads, None, writes[0], None], kind)


def activation_backward(reads: Reads, writes: Writes, kind: int) -> None:
    _launch([*reads, *writes, None][:6], kind)


def _launch(tensors: list[Any], kind: int) -> None:
    tokens, width = tensors[0].shape
    block = block_of(width, 1024)
    strides = [0 if each is None else each.stride(0) for each in tensors]
    _activate[triton.cdiv(tokens, block["ROWS"]), triton.cdiv(width, block["COLUMNS"])](
        *tensors, *strides, tokens, kind, width, **block
    )


# A mask is a window on a pool, at any offset and with any stride.
@triton.jit(do_not_specialize=["tokens", "mask_stride"], do_not_specialize_on_alignment=["MASK"])
def _activate(
    X: tl.tensor,
    UP: tl.tensor,
    MASK: tl.tensor,
    DY: tl.tensor,
    RESULT: tl.tensor,
    DUP: tl.tensor,
    x_stride: tl.tensor,
    up_stride: tl.tensor,
    mask_stride: tl.tensor,
    dy_stride: tl.tensor,
    result_stride: tl.tensor,
    dup_stride: tl.tensor,
    tokens: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The result is the activation, or with DY the gradient of X."""
    row, column = own_rows(ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_inside = (row < tokens) & (column < WIDTH)
    value, slope = _value_and_slope(load_wide(X + row * x_stride + column, is_inside), KIND)
    factor = 1.0
    if MASK is not None:
        factor = load_wide(MASK + row * mask_stride + column, is_inside)
    if DY is not None:
        factor = factor * load_wide(DY + row * dy_stride + column, is_inside)
        if UP is not None:
            tl.store(DUP + row * dup_stride + column, value * factor, is_inside)
        value = slope
    if UP is not None:
        factor = factor * load_wide(UP + row * up_stride + column, is_inside)
    tl.store(RESULT + row * result_stride + column, value * factor, is_inside)


@triton.jit
def _value_and_slope(x: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """Each activation is x times a gate."""
    if KIND == 0:
        gate = tl.where(x > 0, 1.0, 0.0)
        rise = 0.0
    elif KIND == 1:
        gate = 1 / (1 + tl.exp(-x))
        rise = gate * (1 - gate)
    elif KIND == 2:
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        rise = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:
        gate = 0.5 + 0.5 * tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))
        rise = 2 * gate * (1 - gate) * 0.7978845608028654 * (1 + 3 * 0.044715 * x * x)
    return x * gate, gate + x * rise
