import triton
import triton.language as tl

from snugtune.ops.kernels.programs.blocks import block_of, load_wide, own_rows
from snugtune.ops.kernels.proof import Reads, Writes


def norm(reads: Reads, writes: Writes, epsilon: float) -> None:
    (tokens, width), (y, scale, *total) = reads[0].shape, writes
    block = block_of(width)
    _forward[(triton.cdiv(tokens, block["ROWS"]),)](
        *reads, y, scale, total[0] if total else None, tokens, epsilon, width, **block
    )


def norm_backward(reads: Reads, writes: Writes) -> None:
    tokens, width = reads[0].shape
    block = block_of(width)
    _backward[(triton.cdiv(tokens, block["ROWS"]),)](*reads, *writes, tokens, width, **block)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    X: tl.tensor,
    WEIGHT: tl.tensor,
    BRANCH: tl.tensor,
    Y: tl.tensor,
    SCALE: tl.tensor,
    TOTAL: tl.tensor,
    tokens: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = own_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    at, is_inside = row * WIDTH + column, (row < tokens) & (column < WIDTH)
    x = load_wide(X + at, is_inside)
    if BRANCH is not None:
        # Backward reads the rounded sum, so that is what is normalized.
        total = (x + load_wide(BRANCH + at, is_inside)).to(TOTAL.dtype.element_ty)
        tl.store(TOTAL + at, total, is_inside)
        x = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
    tl.store(SCALE + row, scale, row < tokens)
    tl.store(Y + at, x * scale * load_wide(WEIGHT + column, column < WIDTH), is_inside)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    DY: tl.tensor,
    X: tl.tensor,
    WEIGHT: tl.tensor,
    SCALE: tl.tensor,
    DSTREAM: tl.tensor,
    DX: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = own_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    at, is_inside = row * WIDTH + column, (row < tokens) & (column < WIDTH)
    scale = load_wide(SCALE + row, row < tokens)
    unit = load_wide(X + at, is_inside) * scale
    dunit = load_wide(DY + at, is_inside) * load_wide(WEIGHT + column, column < WIDTH)
    dx = (dunit - unit * (tl.sum(dunit * unit, 1)[:, None] / WIDTH)) * scale
    if DSTREAM is not None:
        dx += load_wide(DSTREAM + at, is_inside)
    tl.store(DX + at, dx, is_inside)
