"""Our linear layers in place of the model's, with their adapters."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from snugtune.models.experts import routers
from snugtune.models.runtime import Runtime
from snugtune.models.targets import linear_layers, matches, quantizable_layers, transformer_layers
from snugtune.models.traits import Traits
from snugtune.ops.device import Device
from snugtune.ops.linear import Adapter, Linear
from snugtune.ops.matmul import Matmul


def our_linear(module: Any, matmul: Matmul) -> Linear:
    return Linear(module.weight, module.bias, matmul, transposed=isinstance(module, Conv1D))


def swap_linears(model: Any, runtime: Runtime, narrow: Collection[str]) -> dict[str, Linear]:
    """Under an fp32 stream, all but the `narrow` ones take and give fp32, and only multiply in 16 bits."""
    ours = {
        module: (name, our_linear(module, runtime.matmul if name in narrow else runtime.stream_matmul))
        for name, module in linear_layers(model).items()
    }
    # A layer that two parents share has two names.
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in ours:
            model.set_submodule(name, ours[module][1])
    return dict(ours.values())


def movable_layers(model: Any, traits: Traits, is_stock: bool) -> list[list[str]]:
    """For each transformer layer of a skeleton, the linear layers that can be quantized or streamed."""
    names = (quantizable_layers if is_stock else linear_layers)(model)
    # Rounding a router would send tokens to other experts, and save next to nothing.
    fixed = tuple(f"{name}." for name in (*traits.read_directly, *routers(model)))
    return [
        [name for name in names if name.startswith(f"{prefix}.") and not f"{name}.".startswith(fixed)]
        for prefix in transformer_layers(model)
    ]


def add_adapters(linears: dict[str, Linear], runtime: Runtime, traits: Traits) -> None:
    job, device = runtime.job, runtime.device
    assert job.rank and job.alpha and job.targets
    for name, linear in linears.items():
        if matches(name, job.targets):
            down_RI = first_adapter_values(name, (job.rank, linear.in_features), job.seed, device)
            up_OR = device.empty((linear.out_features, job.rank), torch.float32).zero_()
            dropout = runtime.masks.site(job.lora_dropout, linear.matmul.outer_dtype)
            # Our mixers call layers that the model only reads, where PEFT's adapter would have no effect.
            scale = 0.0 if name in traits.never_called else job.alpha / job.rank
            linear.adapter = Adapter(down_RI, up_OR, scale, dropout)


def first_adapter_values(name: str, shape: tuple[int, ...], seed: int, device: Device) -> Tensor:
    """PEFT's distribution, from the seed and the layer's name alone, so that every setup starts the same."""
    if device.is_traced:
        return device.empty(shape, torch.float32)
    bound = shape[1] ** -0.5
    return device.put(
        np.random.default_rng([seed, *name.encode()]).uniform(-bound, bound, shape).astype(np.float32)
    )
