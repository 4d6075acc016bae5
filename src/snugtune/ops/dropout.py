"""Dropout that costs one multiply and stores no mask.

Drawing a random number for each element costs a CPU about 90 multiplies. Here each micro-batch draws one
pool of mask values, and every mask is a window on it at an offset of its own. Each element is dropped with
the stated probability, independently of the rest of its row and of its column. In a large tensor the rows'
windows overlap, shifted against each other.
"""

import math
import random

import torch
from torch import Tensor, nn

from snugtune.ops.device import Device

POOL_SIZE = 2**20


class MaskPool:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._kinds: set[tuple[float, torch.dtype]] = set()
        self._pools: dict[tuple[float, torch.dtype], Tensor] = {}
        self._sites = 0
        self._seed = 0

    def site(self, probability: float, dtype: torch.dtype) -> "Dropout":
        """Dropout for one place in the model, whose tensors have this dtype."""
        self._sites += 1
        if probability:
            self._kinds.add((probability, dtype))
        return Dropout(self, probability, dtype, self._sites)

    def draw(self, seed: int) -> None:
        """New masks, for one micro-batch's forward, recomputation and backward.

        The values come from the device's generator, also in a graph's replay. `seed` only places the windows.
        """
        self._seed = seed
        self.clear()
        for probability, dtype in sorted(self._kinds, key=str):
            scale = _rounded(1 / (1 - probability), dtype)
            bits = self._device.empty((POOL_SIZE // 4,), torch.int64).random_(-(2**63), None)
            # The share kept follows the rounded scale, so that the mean stays exactly one.
            kept = bits.view(torch.int16) < min(round(2**16 / scale) - 2**15, 2**15 - 1)
            self._pools[probability, dtype] = kept.to(dtype).mul_(scale)

    def clear(self) -> None:
        self._pools.clear()

    def mask(self, site: "Dropout", shape: torch.Size, part: int) -> Tensor:
        rows, width = math.prod(shape[:-1]), shape[-1]
        pool = self._pools[site.probability, site.dtype]
        row_stride = max(1, min(width, POOL_SIZE // 2 // rows))
        span = (rows - 1) * row_stride + width
        if span > POOL_SIZE // 4 * 3:
            pool = pool.repeat(span // POOL_SIZE + 2)
        # A function of the place alone, so that a checkpointed layer gets the same mask again.
        offset = random.Random((self._seed << 64) + (site.index << 32) + part).randrange(len(pool) - span)
        strides = [row_stride * math.prod(shape[axis + 1 : -1]) for axis in range(len(shape) - 1)]
        return pool.as_strided(shape, (*strides, 1), offset)


class Dropout(nn.Module):
    def __init__(self, pool: MaskPool, probability: float, dtype: torch.dtype, index: int) -> None:
        super().__init__()
        self.pool, self.probability, self.dtype, self.index = pool, probability, dtype, index

    @property
    def rate(self) -> float:
        return self.probability if self.training else 0.0

    def mask(self, shape: torch.Size, part: int = 0) -> Tensor | None:
        """`part` tells apart the tiles or blocks that pass through one site."""
        return self.pool.mask(self, shape, part) if self.rate else None

    def forward(self, x: Tensor, part: int = 0) -> Tensor:
        mask = self.mask(x.shape, part)
        return x if mask is None else x * mask

    def add_to(self, residual: Tensor, branch: Tensor, part: int = 0) -> Tensor:
        mask = self.mask(branch.shape, part)
        return residual + branch if mask is None else torch.addcmul(residual, branch, mask)


def _rounded(value: float, dtype: torch.dtype) -> float:
    unit = torch.finfo(dtype).eps * 2 ** math.floor(math.log2(value))
    return round(value / unit) * unit
