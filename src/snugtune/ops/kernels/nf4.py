"""bitsandbytes' NF4 to a weight in one launch, where its own operations take three for doubly quantized scales."""

import numpy as np
import torch
from torch import Tensor

from snugtune.ops.kernels.kernel import Kernel
from snugtune.ops.kernels.proof import Reads, Writes, random_like
from snugtune.spec.errors import import_extra

# Numbers for each scale, and scales for each of theirs.
BLOCK, SCALES_BLOCK = 64, 256
# It ends inside the third block of scales.
_SAMPLED_NUMBERS = (2 * SCALES_BLOCK + 3) * BLOCK


def decode_nf4(parts: list[Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`parts` are those of `formats.Nf4` with double quantization."""
    weight = parts[0].new_empty(shape, dtype=dtype)
    nf4([each.contiguous() for each in parts], [weight.view(-1)])
    return weight


def _nf4(reads: Reads, writes: Writes) -> None:
    (packed, small_scales, outer_scales, code, mean), (weight,) = reads, writes
    import_extra("bitsandbytes.functional", "quantize", "NF4")
    operations = torch.ops.bitsandbytes
    scales = operations.dequantize_blockwise.default(
        small_scales, outer_scales, code, SCALES_BLOCK, torch.float32
    )
    numbers = operations.dequantize_4bit.default(
        packed, scales.add_(mean), BLOCK, "nf4", (1, len(weight)), weight.dtype
    )
    weight.copy_(numbers.view(-1))


def _sample(reads: Reads, writes: Writes, random: np.random.Generator) -> tuple[Reads, Writes]:
    lengths = _SAMPLED_NUMBERS // 2, _SAMPLED_NUMBERS // BLOCK, 3, 256, 1
    parts = [random_like(each, length, random) for each, length in zip(reads, lengths, strict=True)]
    return parts, [random_like(writes[0], _SAMPLED_NUMBERS, random)]


nf4 = Kernel(_nf4, _sample)
