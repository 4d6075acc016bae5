"""A model of its full depth and width that has values, and yet takes next to no memory or time.

A linear layer treats each token alone whatever its weight, so a thin random product can stand in for it.
All the rest is the model's own code.
"""

import random
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from snugtune.models.probe.thin_experts import thin_out_experts
from snugtune.models.source import ModelSource
from snugtune.models.targets import linear_layers
from snugtune.models.weights.initializing import compute_buffers
from snugtune.ops.device import Device
from snugtune.ops.linear import Linear
from snugtune.ops.matmul import Matmul

_RANK, _OFFSETS, _MOST_DRAWN = 8, 4096, 2**16


class ThinLinear(Linear):
    def __init__(self, module: Any, noise: Tensor, offsets: random.Random) -> None:
        super().__init__(module.weight, module.bias, Matmul(), isinstance(module, Conv1D))
        # Where the model's own code multiplies by the weight, a call must give the same.
        self.is_thin = True
        self._factors = [
            noise[offsets.randrange(_OFFSETS) :][: _RANK * width].view(_RANK, width)
            for width in (self.in_features, self.out_features)
        ]

    def forward(self, x: Tensor, part: int = 0) -> Tensor:
        if not self.is_thin:
            return super().forward(x)
        down_RI, up_RO = self._factors
        y = (x.float() @ down_RI.t() * (2 * _RANK * self.in_features) ** -0.5) @ up_RO
        return y if self.bias is None else y + self.bias


def stand_in(source: ModelSource) -> Any:
    """In fp32 on the CPU, frozen and out of training. The caller looks after torch's random state."""
    model, offsets = source.skeleton(), random.Random(0)
    compute_buffers(model, Device("cpu"))
    widest = max(sum(each.shape) for each in model.parameters())
    noise, made = torch.randn(_RANK * widest + _OFFSETS), dict[Tensor, nn.Parameter]()
    for module in model.modules():
        for name, empty in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if empty not in made:
                values = _values(
                    empty, noise[offsets.randrange(_OFFSETS) :], isinstance(module, nn.Embedding)
                )
                # Large biases would drown what tells one token from another.
                made[empty] = nn.Parameter(values * 0.1 if name == "bias" else values, False)
            setattr(module, name, made[empty])
    linears = {*linear_layers(model).values(), model.get_output_embeddings()}
    thin = {each: ThinLinear(each, noise, offsets) for each in model.modules() if each in linears}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in thin:
            model.set_submodule(name, thin[module])
    thin_out_experts(model)
    return model.eval()


def _values(like: Tensor, noise: Tensor, is_table: bool) -> Tensor:
    if not like.is_floating_point():
        return torch.zeros(like.shape, dtype=like.dtype)
    if like.dim() < 2:
        return torch.randn(like.shape) * 0.2 + 0.5
    size = 1.0 if is_table else like[0].numel() ** -0.5
    if like.numel() <= _MOST_DRAWN:
        return torch.randn(like.shape) * size
    # Each row is the one before it, moved on by one number.
    return (noise[: sum(like.shape)] * size).as_strided(like.shape, [1] * like.dim())
