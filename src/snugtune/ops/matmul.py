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

# For each of a layer's inputs, the tokens from which its adapter is added to a copy of the weight.
_FOLDING_TOKENS = 1.5
# Rows this long tend to be multiples of a cache's stride, and then evict each other, which costs oneDNN up to a
# third of its speed. The adapter's few columns beside them break that, and get their product on the way.
_ALIASING_WIDTH = 1024
# MKL repacks its right side, which for so few rows takes longer than the product, so a large weight goes left.
_FEW_ROWS, _LARGE_WEIGHT = 16, 2**17


def _is_decoding_sized(x_TI: Tensor, weight_IO: Tensor) -> bool:
    is_large = weight_IO.numel() >= _LARGE_WEIGHT and weight_IO.stride(0) == 1
    return is_large and 1 < len(x_TI) <= _FEW_ROWS and x_TI.dtype == torch.float32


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
        if left.dim() == 3:
            return torch.bmm(left, right)
        if self.kernel == "onednn":
            return torch.ops.mkldnn._linear_pointwise(left, right.t(), None, "none", [], "")
        if left.is_cpu and _is_decoding_sized(left, right):
            return torch.mm(right.t(), left.t()).t().contiguous()
        return torch.mm(left, right)

    def by_weight(self, x_TI: Tensor, weight_IO: Tensor) -> Tensor:
        if not self.rescaled:
            return self(x_TI, weight_IO)
        # A row of length one cannot overflow: each output is at most the length of a weight column.
        length_T1 = torch.linalg.vector_norm(x_TI, dim=-1, keepdim=True).clamp_min_(1e-30)
        return self((x_TI / length_T1).to(self.dtype), weight_IO).float().mul_(length_T1)

    def adapted(
        self, x_TI: Tensor, weight_IO: Tensor, down_IR: Tensor, up_RO: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """x (weight + scale down up), and x down."""
        if self.dtype != torch.float32 or len(x_TI) < _FOLDING_TOKENS * len(weight_IO):
            low_TR = self(x_TI, down_IR)
            return self.plus_low_rank(x_TI, weight_IO, low_TR, up_RO, scale), low_TR
        # With many tokens, a pass over the weight is cheaper than one over the output.
        if not weight_IO.is_contiguous():
            return self(x_TI, torch.addmm(weight_IO.t(), up_RO.t(), down_IR.t(), alpha=scale).t()), self(
                x_TI, down_IR
            )
        if self.kernel != "onednn" or up_RO.shape[1] < _ALIASING_WIDTH:
            return self(x_TI, torch.addmm(weight_IO, down_IR, up_RO, alpha=scale)), self(x_TI, down_IR)
        both_IO, width = torch.cat([weight_IO, down_IR], 1), up_RO.shape[1]
        both_IO[:, :width].addmm_(down_IR, up_RO, alpha=scale)
        both_TO = self(x_TI, both_IO)
        return both_TO[:, :width], both_TO[:, width:].contiguous()

    def plus_low_rank(
        self, x_TI: Tensor, weight_IO: Tensor, low_TR: Tensor, up_RO: Tensor, scale: float
    ) -> Tensor:
        """Like `by_weight`, it also takes blocks of rows with a weight for each."""
        add = Tensor.addmm_ if x_TI.dim() == 2 else Tensor.baddbmm_
        if self.outer_dtype == torch.float32:
            return add(self.by_weight(x_TI, weight_IO), low_TR, up_RO, alpha=scale)
        # Added to a product that is already rounded to 16 bits, a young adapter's share would vanish.
        return add(low_TR @ up_RO, x_TI, weight_IO, beta=scale)

    def thin(self, left: Tensor, right: Tensor, scale: float) -> Tensor:
        """A product over the tokens with one side of an adapter's rank, times `scale`."""
        if self.kernel == "torch":
            return left.new_empty((len(left), right.shape[1])).addmm_(left, right, beta=0, alpha=scale)
        if len(left) <= right.shape[1]:
            return self(left, right).mul_(scale)
        # oneDNN copies its left side unless that is contiguous, so the thin one goes there.
        return self(right.t(), left.t()).mul_(scale).t().contiguous()

    def over_tokens(self, left_TO: Tensor, right_TI: Tensor) -> Tensor:
        """The sum over tokens that gives a weight's gradient."""
        if not self.rescaled:
            return self(left_TO.t(), right_TI)
        left_O = torch.linalg.vector_norm(left_TO, dim=0).clamp_min_(1e-30)
        right_I = torch.linalg.vector_norm(right_TI, dim=0).clamp_min_(1e-30)
        product_OI = self((left_TO / left_O).to(self.dtype).t(), (right_TI / right_I).to(self.dtype))
        return product_OI.float().mul_(left_O[:, None]).mul_(right_I)
