"""Linear layers that read the same input, such as queries, keys and values, as one product where they can be."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from snugtune.ops.joining import as_one
from snugtune.ops.linear import Linear
from snugtune.ops.matmul import Matmul
from snugtune.ops.product import Pieces, Weighted, project

# Joined adapters act as one with a block-diagonal matrix, whose zeros cost nothing only while it is thin.
_MOST_JOINED_RANK = 96


class Projections(nn.Module):
    def __init__(self, *layers: Linear, in_pieces: bool = False) -> None:
        """`in_pieces` joins quantized layers too: in their result and their adapters, and not in their weights."""
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self._layers, self._in_pieces = layers, in_pieces

    def forward(self, x_TI: Tensor, part: int = 0) -> list[Tensor]:
        """One output for each layer, or a single one that holds them all side by side."""
        layers = self._layers
        if (joined := self._as_one()) is None:
            return [layer(x_TI, part) for layer in layers]
        x_TI = x_TI.to(joined.matmul.outer_dtype)
        biases: list[Tensor] = [each.bias for each in layers if each.bias is not None]
        bias_O = torch.cat(biases) if biases else None
        if not (adapters := [each.adapter for each in layers if each.adapter]):
            return [project(joined, x_TI, bias_O)]
        down_RI, up_OR = as_one([(each.down_RI, each.up_OR) for each in adapters], x_TI.dtype)
        return [project(joined, x_TI, bias_O, down_RI, up_OR, adapters[0].scale)]

    def _as_one(self) -> Weighted | Pieces | None:
        layers, matmul = self._layers, self._layers[0].matmul
        if len(layers) == 1 or not _are_alike(layers):
            return None
        # The loader lays frozen weights end to end where the setup asks for it, so that joining copies nothing.
        weights = [each.weight for each in layers if each.plain_weight is not None]
        if len(weights) == len(layers) and all(_follows(*pair) for pair in pairwise(weights)):
            return _Joined(layers, matmul)
        # Only torch's own products write into a part of a tensor, and only those that need no rescaling.
        can_write_parts = matmul.kernel == "torch" and not matmul.rescaled
        is_in_pieces = self._in_pieces and can_write_parts and not weights and layers[0].adapter
        return Pieces(layers, matmul) if is_in_pieces else None


@dataclass
class _Joined:
    layers: Sequence[Linear]
    matmul: Matmul
    transposed: bool = False
    # It is frozen, so autograd need not know it.
    plain_weight: Tensor | None = None

    def weight_OI(self) -> Tensor:
        first = self.layers[0].weight
        height = sum(each.out_features for each in self.layers)
        return first.as_strided((height, first.shape[1]), first.stride()).to(self.matmul.dtype)


def _are_alike(layers: Sequence[Linear]) -> bool:
    adapters = [each.adapter for each in layers if each.adapter]
    return (
        len(adapters) in (0, len(layers))
        and len({each.bias is None for each in layers}) == 1
        and not any(each.dropout.rate or each.magnitude_O is not None for each in adapters)
        and sum(len(each.down_RI) for each in adapters) <= _MOST_JOINED_RANK
    )


def _follows(first: Tensor, second: Tensor) -> bool:
    return (
        second.storage_offset() == first.storage_offset() + first.numel()
        and second.untyped_storage() is first.untyped_storage()
        and not first.requires_grad
    )
