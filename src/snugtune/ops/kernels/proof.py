"""Checking a kernel against its plain form, on random tensors that are laid out like those of its first call.

The call's own values would prove little: a rehearsal's gradients are zeros, and so is half of a new adapter.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Tensors, with None for an optional one that is not given.
Reads = Sequence[Any]
Writes = Sequence[Tensor]
# From a call's tensors to small random ones.
Sampler = Callable[[Reads, Writes, np.random.Generator], tuple[Reads, Writes]]

# Enough rows to end inside a later block, and few enough to take no memory worth planning.
_SAMPLED_NUMBERS, _LEAST_ROWS, _MOST_ROWS = 2**15, 3, 131
# Both forms compute in fp32, so in 16 bits they differ by one rounding at most.
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 2**-9, torch.bfloat16: 2**-6}


def prove(
    launch: Callable[..., None],
    plain: Callable[..., None],
    sample: Sampler,
    reads: Reads,
    writes: Writes,
    options: Sequence[float],
) -> None:
    results = []
    with torch.no_grad():
        for form in (launch, plain):
            # numpy's generator, since drawing from torch's would move the run's dropout.
            few_reads, few_writes = sample(reads, writes, np.random.default_rng(0))
            form(few_reads, few_writes, *options)
            results.append([each.cpu() for each in few_writes])
    for number, (found, expected) in enumerate(zip(*results, strict=True), 1):
        limits, size = torch.finfo(expected.dtype), expected.float().abs()
        allowed = _TOLERANCES[expected.dtype] * (size + size.mean()) + 2 * limits.tiny * limits.eps
        # Written so that NaN fails.
        if wrong := int((~((found.float() - expected.float()).abs() <= allowed)).sum()):
            raise ArithmeticError(
                f"{wrong} of {size.numel()} numbers in result {number} differ from plain PyTorch's"
            )


def few_rows(reads: Reads, writes: Writes, random: np.random.Generator) -> tuple[Reads, Writes]:
    """For a kernel whose tensors have a row for each token, apart from weights of one dimension."""
    widest = max(each.shape[1:].numel() for each in (*reads, *writes) if each is not None)
    rows = min(_MOST_ROWS, max(_LEAST_ROWS, _SAMPLED_NUMBERS // widest | 1))

    def few(like: Tensor) -> Tensor:
        return random_like(like, len(like) if like.dim() == 1 else rows, random)

    return [each if each is None else few(each) for each in reads], list(map(few, writes))


def random_like(like: Tensor, rows: int, random: np.random.Generator) -> Tensor:
    shape = (rows, *like.shape[1:])
    # A single row counts as dense whatever its stride, and several with that stride would not.
    strides = (like.shape[1:].numel(), *like.stride()[1:]) if like.is_contiguous() else like.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if like.is_floating_point():
        values = torch.from_numpy(2 * random.standard_normal(span, np.float32))
    else:
        values = torch.from_numpy(random.integers(256, size=span))
    return values.to(like.dtype).to(like.device).as_strided(shape, strides)
