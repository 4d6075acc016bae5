import triton
import triton.language as tl

from snugtune.ops.kernels.adapters import MOST_ADAPTERS
from snugtune.ops.kernels.proof import Reads, Writes

_BLOCK = 1024


def join_adapters(reads: Reads, writes: Writes) -> None:
    _launch(writes, reads, is_joining=True)


def part_adapters(reads: Reads, writes: Writes) -> None:
    _launch(reads, writes, is_joining=False)


def _launch(joined: Writes, matrices: Writes, is_joining: bool) -> None:
    count, (rank, width) = len(matrices) // 2, matrices[0].shape
    spare, heights = MOST_ADAPTERS - count, [len(each) for each in matrices[1::2]]
    _adapters[(triton.cdiv(rank * max(width, count * max(heights)), _BLOCK),)](
        *joined,
        *matrices,
        *[None] * 2 * spare,
        *heights,
        *[0] * spare,
        width,
        rank,
        count,
        is_joining,
        _BLOCK,
    )


@triton.jit
def _adapters(
    DOWN: tl.tensor, UP: tl.tensor, DOWN_0: tl.tensor, UP_0: tl.tensor, DOWN_1: tl.tensor, UP_1: tl.tensor,
    DOWN_2: tl.tensor, UP_2: tl.tensor, height_0: tl.tensor, height_1: tl.tensor, height_2: tl.tensor,
    width: tl.tensor, RANK: tl.constexpr, COUNT: tl.constexpr, IS_JOINING: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, size = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), RANK * width
    _adapter(DOWN, UP, DOWN_0, UP_0, at, size, 0, height_0, 0, RANK, COUNT, IS_JOINING)
    if COUNT > 1:
        _adapter(DOWN, UP, DOWN_1, UP_1, at, size, height_0, height_1, 1, RANK, COUNT, IS_JOINING)
    if COUNT > 2:
        _adapter(DOWN, UP, DOWN_2, UP_2, at, size, height_0 + height_1, height_2, 2, RANK, COUNT, IS_JOINING)


@triton.jit
def _adapter(
    DOWN: tl.tensor, UP: tl.tensor, OWN_DOWN: tl.tensor, OWN_UP: tl.tensor, at: tl.tensor, size: tl.tensor,
    top: tl.tensor, height: tl.tensor, NUMBER: tl.constexpr, RANK: tl.constexpr, COUNT: tl.constexpr,
    IS_JOINING: tl.constexpr,
) -> None:  # fmt: skip
    """`at` counts through the adapter's rows of each joined matrix."""
    row, column = at // (COUNT * RANK), at % (COUNT * RANK) - NUMBER * RANK
    is_own = (row < height) & (column >= 0) & (column < RANK)
    down, own_down = DOWN + NUMBER * size + at, OWN_DOWN + at
    up, own_up = UP + top * (COUNT * RANK) + at, OWN_UP + row * RANK + column
    if IS_JOINING:
        tl.store(down, tl.load(own_down, at < size).to(tl.float32), at < size)
        tl.store(up, tl.load(own_up, is_own, other=0.0).to(tl.float32), row < height)
    else:
        tl.store(own_down, tl.load(down, at < size).to(tl.float32), at < size)
        tl.store(own_up, tl.load(up, is_own).to(tl.float32), is_own)
