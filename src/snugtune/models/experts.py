"""The experts of a model, and their routers, found by transformers' experts interface."""

from typing import Any, NamedTuple

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import MergeModulelist

# In the order in which a module holds them.
STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")
_ACTIVE_KEYS = (
    *("top_k", "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k"),
    "experts_per_token",
)


class ExpertSizes(NamedTuple):
    layers: int
    # In the layer that has most, and for each token.
    each_layer: int
    active: int
    # Of all the model's experts.
    numbers: int


def expert_sizes(model: Any) -> ExpertSizes | None:
    if not (stacks := expert_stacks(model).values()):
        return None
    numbers = sum(each.numel() for each in stacks)
    return ExpertSizes(len(expert_modules(model)), max(map(len, stacks)), active_experts(model), numbers)


def expert_modules(model: Any) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if name.endswith(".experts") and {"has_gate", "is_transposed"} <= vars(module).keys()
    }


def has_own_experts(model: Any) -> bool:
    """Whether it has experts that do not go through the interface, and so can only run as they are written."""
    known = tuple(name.rpartition(".")[0] for name in expert_modules(model))
    return any(
        ((vars(each).get("num_experts") or 0) > 1 or "experts" in each._modules)
        and not any(f"{name}.".startswith(f"{block}.") or block.startswith(name) for block in known)
        for name, each in model.named_modules()
    )


def expert_stacks(model: Any) -> dict[str, nn.Parameter]:
    """Each projection's weights for all the experts of a layer, by their name."""
    return {
        f"{name}.{own}": stack
        for name, module in expert_modules(model).items()
        for own, stack in module.named_parameters(recurse=False)
        if own in STACK_NAMES
    }


def publishes_each_expert(model: Any) -> bool:
    """Whether its files have tensors of their own for each expert, which were linear layers before transformers 5."""
    steps = (each for rule in get_model_conversion_mapping(model) for each in getattr(rule, "operations", ()))
    return any(isinstance(each, MergeModulelist) for each in steps)


def routers(model: Any) -> dict[str, Any]:
    return {
        f"{name}.{own}": child
        for name, block in model.named_modules()
        if "experts" in block._modules
        for own, child in block.named_children()
        if own in ("gate", "router")
    }


def router_weights(model: Any) -> dict[str, nn.Parameter]:
    """Those that belong to no plain linear layer, so that LoRA adapts the weight itself."""
    return {
        f"{name}.weight": weight
        for name, router in routers(model).items()
        if (weight := router._parameters.get("weight")) is not None
        and weight.dim() == 2
        and type(router).forward is not nn.Linear.forward
    }


def active_experts(model: Any) -> int:
    """How many of them a token visits."""
    places = (*list(routers(model).values())[:1], model.config.get_text_config())
    values = (vars(place).get(key) for place in places for key in _ACTIVE_KEYS)
    return next((each for each in values if type(each) is int and each > 0), 1)
