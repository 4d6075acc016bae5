import triton
import triton.language as tl

from snugtune.ops.kernels.programs.blocks import block_of, load_wide, own_rows, tanh
from snugtune.ops.kernels.proof import Reads, Writes


def cross_entropy(reads: Reads, writes: Writes, smoothing: float, cap: float) -> None:
    tokens, vocabulary = writes[0].shape
    block = block_of(vocabulary, 8192)
    _cross_entropy[(triton.cdiv(tokens, block["ROWS"]),)](
        *reads, *writes, tokens, float(smoothing), float(cap), vocabulary, **block
    )


# A chunk begins at any position.
@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["LABELS", "LOSSES"])
def _cross_entropy(
    LABELS: tl.tensor,
    LOGITS: tl.tensor,
    LOSSES: tl.tensor,
    tokens: tl.tensor,
    SMOOTHING: tl.constexpr,
    CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One pass finds each row's sum of exponentials, and a second writes the gradient."""
    row = own_rows(ROWS)
    label = tl.load(LABELS + row, row < tokens, other=0)
    # Finite, so that a first block of words that a bias rules out gives no NaN.
    top = tl.full((ROWS, 1), -1e30, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    picked = tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        logits = _capped(LOGITS + row * WIDTH + column, (row < tokens) & (column < WIDTH), CAP)
        # The label's logit is taken here, since another thread may overwrite it as soon as this loop ends.
        wanted = tl.where(column == label, logits * (1 - SMOOTHING), 0.0)
        if SMOOTHING > 0:
            wanted += logits * (SMOOTHING / WIDTH)
        picked += tl.sum(wanted, 1)[:, None]
        logits = tl.where(column < WIDTH, logits, -1e30)
        higher = tl.maximum(top, tl.max(logits, 1)[:, None])
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(logits - higher), 1)[:, None]
        top = higher
    tl.store(LOSSES + row, top - picked + tl.log(total), row < tokens)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        places, is_inside = LOGITS + row * WIDTH + column, (row < tokens) & (column < WIDTH)
        logits = _capped(places, is_inside, CAP)
        target = tl.where(column == label, 1 - SMOOTHING, 0.0) + SMOOTHING / WIDTH
        dlogits = tl.exp(logits - top) / total - target
        if CAP > 0:
            dlogits *= 1 - (logits / CAP) * (logits / CAP)
        tl.store(places, dlogits, is_inside)


@triton.jit
def _capped(places: tl.tensor, is_inside: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    logits = load_wide(places, is_inside)
    if CAP > 0:
        logits = CAP * tanh(logits / CAP)
    return logits
