"""Weights may be stored in another dtype than the one that the model computes in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from snugtune.ops.experts.layer import Experts
from snugtune.ops.linear import Adapter, Linear


def loose_parameters(module: nn.Module, read_directly: set[nn.Module]) -> list[tuple[nn.Module, str]]:
    """The owners and names of those that no linear layer, experts layer or embedding casts."""
    if isinstance(module, Linear | Experts | Adapter | nn.Embedding) and module not in read_directly:
        return []
    is_experts = isinstance(module._modules.get("ours"), Experts)
    own = [
        (module, name)
        for name, each in module.named_parameters(recurse=False)
        if each.is_floating_point() and not is_experts
    ]
    children = () if module in read_directly else module.children()
    return own + [each for child in children for each in loose_parameters(child, read_directly)]


def with_casts(
    forward: Callable[..., Any], parameters: list[tuple[nn.Module, str]], dtype: torch.dtype
) -> Callable[..., Any]:
    """For the length of each call, the owners hold cast copies, through which gradients flow."""

    def run(*args: Any, **kwargs: Any) -> Any:
        held: list[Any] = [owner._parameters[name] for owner, name in parameters]
        try:
            for (owner, name), parameter in zip(parameters, held, strict=True):
                owner._parameters[name] = parameter.to(dtype)
            return forward(*args, **kwargs)
        finally:
            for (owner, name), parameter in zip(parameters, held, strict=True):
                owner._parameters[name] = parameter

    return run


def with_result_in(forward: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        return result.to(dtype) if isinstance(result, Tensor) and result.is_floating_point() else result

    return run
