"""Matrix products, by the kernel that the setup names."""

import os
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snugtune.spec.setup import MatmulKernel

# oneDNN keeps compiled code for each shape, about 300 KiB of it, and every micro-batch brings new shapes.
# It reads these at its first product.
for _cache_size in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache_size, "192")


@dataclass(frozen=True)
class Matmul:
    dtype: torch.dtype = torch.float32
    # PyTorch gives fp32 products to MKL, which on some AMD processors has under half of oneDNN's speed.
    kernel: MatmulKernel = "torch"
    # For values that may pass fp16's range: fp32 comes in and goes out, and only the product is in 16 bits.
    rescaled: bool = False

    @property
    def outer_dtype(self) -> torch.dtype:
        return torch.float32 if self.rescaled else self.dtype

    def widened(self) -> "Matmul":
        return replace(self, rescaled=self.dtype == torch.float16)

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        if self.kernel == "onednn":
            return torch.ops.mkldnn._linear_pointwise(left, right.t(), None, "none", [], "")
        return torch.mm(left, right)

    def by_weight(self, x_TI: Tensor, weight_IO: Tensor) -> Tensor:
        if not self.rescaled:
            return self(x_TI, weight_IO)
        # A row of length one cannot overflow: each output is at most the length of a weight column.
        length_T1 = torch.linalg.vector_norm(x_TI, dim=1, keepdim=True).clamp_min_(1e-30)
        return self((x_TI / length_T1).to(self.dtype), weight_IO).float().mul_(length_T1)

    def plus_low_rank(self, x_TI: Tensor, weight_IO: Tensor, low_TR: Tensor, up_RO: Tensor) -> Tensor:
        if self.outer_dtype == torch.float32:
            return self.by_weight(x_TI, weight_IO).addmm_(low_TR, up_RO)
        # Added to a product that is already rounded to 16 bits, a young adapter's share would vanish.
        return torch.mm(low_TR, up_RO).addmm_(x_TI, weight_IO)

    def over_tokens(self, left_TO: Tensor, right_TI: Tensor) -> Tensor:
        """The sum over tokens that gives a weight's gradient."""
        if not self.rescaled:
            return self(left_TO.t(), right_TI)
        left_O = torch.linalg.vector_norm(left_TO, dim=0).clamp_min_(1e-30)
        right_I = torch.linalg.vector_norm(right_TI, dim=0).clamp_min_(1e-30)
        product_OI = self((left_TO / left_O).to(self.dtype).t(), (right_TI / right_I).to(self.dtype))
        return product_OI.float().mul_(left_O[:, None]).mul_(right_I)
