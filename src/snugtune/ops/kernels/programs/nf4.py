import triton
import triton.language as tl

from snugtune.ops.kernels.nf4 import BLOCK, SCALES_BLOCK
from snugtune.ops.kernels.programs.blocks import own_rows
from snugtune.ops.kernels.proof import Reads, Writes

_ROWS = 64


def nf4(reads: Reads, writes: Writes) -> None:
    count = len(writes[0])
    _decode[(triton.cdiv(count, _ROWS * BLOCK),)](*reads, *writes, count, BLOCK, SCALES_BLOCK, _ROWS)


@triton.jit
def _decode(
    PACKED: tl.tensor,
    SCALES: tl.tensor,
    OUTER_SCALES: tl.tensor,
    CODE: tl.tensor,
    MEAN: tl.tensor,
    WEIGHT: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    SCALES_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A row is the numbers that share a scale. Each byte holds two of them, the first in its high half."""
    row = own_rows(ROWS)
    has_row = row * BLOCK < count
    small_scale = tl.load(CODE + tl.load(SCALES + row, has_row, other=0).to(tl.int32))
    scale = small_scale * tl.load(OUTER_SCALES + row // SCALES_BLOCK, has_row, other=0.0) + tl.load(MEAN)
    byte_at = row * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    byte = tl.load(PACKED + byte_at, byte_at < (count + 1) // 2, other=0).to(tl.int32)
    at = row * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(WEIGHT + at, _level(tl.interleave(byte >> 4, byte & 15)) * scale, at < count)


@triton.jit
def _level(code: tl.tensor) -> tl.tensor:
    """The sixteen levels of NF4, chosen bit by bit, which costs no read of memory."""
    ones, twos, fours = (code & 1) != 0, (code & 2) != 0, (code & 4) != 0
    first = _among(ones, twos, -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453)
    second = _among(ones, twos, -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0)
    third = _among(
        ones, twos, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224
    )
    fourth = _among(ones, twos, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0)
    return tl.where(code < 8, tl.where(fours, second, first), tl.where(fours, fourth, third))


@triton.jit
def _among(
    ones: tl.tensor, twos: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor
) -> tl.tensor:
    return tl.where(twos, tl.where(ones, fourth, third), tl.where(ones, second, first))
