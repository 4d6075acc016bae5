import triton
import triton.language as tl

from snugtune.ops.kernels.programs.blocks import load_wide, own_rows
from snugtune.ops.kernels.proof import Reads, Writes

_NUMBERS = 2048


def rotary(reads: Reads, writes: Writes, epsilon: float) -> None:
    _launch([*reads, None, None], writes, epsilon, is_backward=False)


def rotary_backward(reads: Reads, writes: Writes, epsilon: float) -> None:
    _launch(reads, writes, epsilon, is_backward=True)


def _launch(reads: Reads, writes: Writes, epsilon: float, is_backward: bool) -> None:
    by_head, (tokens, _, size) = [*reads[4:], *writes, None][:8], writes[0].shape
    half, heads = reads[0].shape[2], [each.shape[1] for each in writes]
    strides = [0 if each is None else each.stride(0) for each in by_head]
    columns = triton.next_power_of_2(size)
    rows = max(1, _NUMBERS // columns)
    _heads[triton.cdiv(tokens, rows), sum(heads)](
        *reads[:4], *by_head, *strides, tokens, epsilon, *heads[:2], is_backward,
        size, half, rows, columns, triton.next_power_of_2(half),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _heads(
    COS: tl.tensor, SIN: tl.tensor, Q_WEIGHT: tl.tensor, K_WEIGHT: tl.tensor, Q: tl.tensor, K: tl.tensor,
    V: tl.tensor, Q_KEPT: tl.tensor, K_KEPT: tl.tensor, Q_OUT: tl.tensor, K_OUT: tl.tensor, V_OUT: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, q_kept_stride: tl.tensor,
    k_kept_stride: tl.tensor, q_out_stride: tl.tensor, k_out_stride: tl.tensor, v_out_stride: tl.tensor,
    tokens: tl.tensor, epsilon: tl.tensor, Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr,
    IS_BACKWARD: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, HALF_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of a few tokens. The heads are the queries', the keys' and then the values'."""
    row, head = own_rows(ROWS), tl.program_id(1)
    if head < Q_HEADS:
        _head(
            COS, SIN, Q_WEIGHT, Q, Q_KEPT, Q_OUT, q_stride, q_kept_stride, q_out_stride,
            row, head * SIZE, tokens, epsilon, IS_BACKWARD, SIZE, HALF, COLUMNS, HALF_COLUMNS,
        )  # fmt: skip
    elif head < Q_HEADS + K_HEADS:
        _head(
            COS, SIN, K_WEIGHT, K, K_KEPT, K_OUT, k_stride, k_kept_stride, k_out_stride,
            row, (head - Q_HEADS) * SIZE, tokens, epsilon, IS_BACKWARD, SIZE, HALF, COLUMNS, HALF_COLUMNS,
        )  # fmt: skip
    elif V is not None:
        start = (head - Q_HEADS - K_HEADS) * SIZE
        _copy(V + row * v_stride + start, V_OUT + row * v_out_stride + start, row < tokens, 0, SIZE, COLUMNS)


@triton.jit
def _head(
    COS: tl.tensor, SIN: tl.tensor, WEIGHT: tl.tensor, X: tl.tensor, KEPT: tl.tensor, OUT: tl.tensor,
    stride: tl.tensor, kept_stride: tl.tensor, out_stride: tl.tensor, row: tl.tensor, start: tl.tensor,
    tokens: tl.tensor, epsilon: tl.tensor, IS_BACKWARD: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    COLUMNS: tl.constexpr, HALF_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """With a norm, the whole head is rotated."""
    column = tl.arange(0, HALF_COLUMNS)[None, :]
    is_inside = (row < tokens) & (column < HALF)
    source, target = X + row * stride + start, OUT + row * out_stride + start
    cos, sin = (
        load_wide(COS + row * HALF + column, is_inside),
        load_wide(SIN + row * HALF + column, is_inside),
    )
    first, second = _halves(source + column, is_inside, HALF)
    if IS_BACKWARD:
        first, second = first * cos + second * sin, second * cos - first * sin
    if WEIGHT is not None:
        first_weight, second_weight = _halves(WEIGHT + column, column < HALF, HALF)
        first_x, second_x = first, second
        if IS_BACKWARD:
            first_x, second_x = _halves(KEPT + row * kept_stride + start + column, is_inside, HALF)
        scale = tl.rsqrt(tl.sum(first_x * first_x + second_x * second_x, 1)[:, None] / SIZE + epsilon)
        first, second = first * first_weight * scale, second * second_weight * scale
        if IS_BACKWARD:
            along = tl.sum(first * first_x + second * second_x, 1)[:, None] * (scale * scale / SIZE)
            first, second = first - first_x * along, second - second_x * along
    if not IS_BACKWARD:
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(target + column, first, is_inside)
    tl.store(target + HALF + column, second, is_inside)
    if 2 * HALF < SIZE:
        _copy(source, target, row < tokens, 2 * HALF, SIZE, COLUMNS)


@triton.jit
def _halves(places: tl.tensor, is_inside: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return load_wide(places, is_inside), load_wide(places + HALF, is_inside)


@triton.jit
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    is_token: tl.tensor,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)[None, :]
    is_inside = is_token & (column >= FIRST) & (column < SIZE)
    tl.store(target + column, load_wide(source + column, is_inside), is_inside)
