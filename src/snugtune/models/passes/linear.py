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
from snugtune.ops.dropout import Dropout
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
    job = runtime.job
    for name, linear in linears.items():
        if matches(name, job.targets or ()):
            dropout = runtime.masks.site(job.lora_dropout, linear.matmul.outer_dtype)
            # Our mixers call layers that the model only reads, where PEFT's adapter would have no effect.
            linear.adapter = new_adapter(name, linear, runtime, dropout, is_idle=name in traits.never_called)


def new_adapter(name: str, linear: Linear, runtime: Runtime, dropout: Dropout, is_idle: bool) -> Adapter:
    job, device = runtime.job, runtime.device
    assert job.rank
    down_RI = first_adapter_values(name, (job.rank, linear.in_features), job.seed, device)
    up_OR = device.empty((linear.out_features, job.rank), torch.float32).zero_()
    magnitude_O = device.empty((linear.out_features,), torch.float32) if job.dora else None
    if magnitude_O is not None and not device.is_traced:
        magnitude_O.copy_(torch.linalg.vector_norm(linear.weight_OI(), dim=1, dtype=torch.float32))
    return Adapter(down_RI, up_OR, 0.0 if is_idle else job.lora_scale, dropout, magnitude_O)


def first_adapter_values(name: str, shape: tuple[int, ...], seed: int, device: Device) -> Tensor:
    """PEFT's distribution, from the seed and the layer's name alone, so that every setup starts the same."""
    if device.is_traced:
        return device.empty(shape, torch.float32)
    bound = shape[1] ** -0.5
    return device.put(
        np.random.default_rng([seed, *name.encode()]).uniform(-bound, bound, shape).astype(np.float32)
    )
