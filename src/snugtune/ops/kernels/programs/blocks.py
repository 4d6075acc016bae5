"""How much of a tensor one program takes."""

import triton
import triton.language as tl

_NUMBERS = 4096


def block_of(width: int, most_columns: int = 2**16) -> dict[str, int]:
    """Narrow rows go several to a program, so that each has enough to do."""
    columns = min(triton.next_power_of_2(width), most_columns)
    rows = max(1, _NUMBERS // columns)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": min(32, rows * columns // 512)}


@triton.jit
def own_rows(ROWS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load_wide(places: tl.tensor, is_inside: tl.tensor) -> tl.tensor:
    return tl.load(places, is_inside, other=0.0).to(tl.float32)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Triton's own comes from libdevice, which its interpreter cannot check."""
    fall = tl.exp(-2 * tl.abs(x))
    size = (1 - fall) / (1 + fall)
    # Near zero the difference above loses its digits.
    series = x * (1 - x * x * (1 / 3 - x * x * (2 / 15)))
    return tl.where(tl.abs(x) < 0.0625, series, tl.where(x < 0, -size, size))
