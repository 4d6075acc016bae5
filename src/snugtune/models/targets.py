"""Which linear layers, experts and routers a job adapts."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from snugtune.models.experts import expert_stacks, router_weights, routers
from snugtune.models.towers import left_out, outermost
from snugtune.spec.errors import InputError, did_you_mean
from snugtune.spec.job import Job

# What an expert's layers are called in published files, with the stacks that they may be part of.
EXPERT_LAYERS = {
    **dict.fromkeys(("gate_up_proj", "gate_proj", "w1", "w3"), ("gate_up_proj",)),
    "up_proj": ("gate_up_proj", "up_proj"),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj",)),
}


class AdaptedParameter(NamedTuple):
    # Its name in PEFT's file, which wraps a module once more for each of its weights.
    key: str
    # Of the experts in a stack. None for a router.
    experts: int | None
    # (out, in)
    shape: tuple[int, int]


def linear_layers(model: Any) -> dict[str, Any]:
    """By name, all but the head, and routers and others that only borrow the class."""
    head, own_code = model.get_output_embeddings(), router_weights(model)
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not head
        and f"{name}.weight" not in own_code
        and _tried(module) is not None
    }


def is_plain_linear(module: Any) -> bool:
    return bool(_tried(module))


def _tried(module: Any) -> bool | None:
    """A subclass may do more in its forward, so a small copy of it is tried. None if it does not even fit its shape."""
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    small, x = copy.copy(module), torch.arange(12.0).view(1, 3, 4).sin() * 100
    weight = torch.arange(16.0).view(4, 4).cos()
    bias = None if getattr(module, "bias", None) is None else torch.arange(4.0)
    small._parameters = {"weight": weight, "bias": bias}
    try:
        result = small.forward(x)
        return (
            torch.allclose(result, functional.linear(x, weight, bias), atol=1e-3)
            if result.shape == x.shape
            else None
        )
    except Exception:
        # One with parts of its own may fail only for their sizes.
        return False if list(module.children()) else None


def head_name(model: Any) -> str:
    head = model.get_output_embeddings()
    return next(name for name, module in model.named_modules() if module is head)


def quantizable_layers(model: Any) -> dict[str, Any]:
    """transformers never quantizes those that overflow fp16, such as T5's `wo`."""
    wide = tuple(model._keep_in_fp32_modules or ())
    linears = linear_layers(model).items()
    return {name: module for name, module in linears if is_plain_linear(module) and not matches(name, wide)}


def transformer_layers(model: Any) -> dict[str, Any]:
    """By name, in order. None is inside another."""
    modules = dict(model.named_modules())
    marked = {name for name, each in modules.items() if isinstance(each, GradientCheckpointingLayer)}

    def is_layer(name: str) -> bool:
        # A hybrid's block may wrap marked layers, and older models mark none.
        owner, module = modules[name.rpartition(".")[0]], modules[name]
        if name in marked or not isinstance(owner, nn.ModuleList):
            return name in marked
        if marked:
            return any(isinstance(each, GradientCheckpointingLayer) for each in owner.modules())
        return bool(list(module.children())) and not hasattr(module, "in_features")

    return {name: modules[name] for name in outermost(filter(is_layer, modules))}


def matches(name: str, targets: tuple[str, ...]) -> bool:
    """PEFT's rule: a target is a layer's name, or the end of it."""
    return any(name == target or name.endswith(f".{target}") for target in targets)


def adapted_parameters(model: Any, targets: tuple[str, ...]) -> dict[str, AdaptedParameter]:
    """Stacks and routers' weights. Only a target with a dot means one, such as `experts.down_proj`."""
    dotted = tuple(each for each in targets if "." in each)
    weights = {
        name: w for name, w in (expert_stacks(model) | router_weights(model)).items() if matches(name, dotted)
    }
    found = {}
    for name, weight in weights.items():
        owner = name.rpartition(".")[0]
        siblings = [each for each in weights if each.rpartition(".")[0] == owner]
        key = owner + ".base_layer" * (len(siblings) - 1 - siblings.index(name))
        *count, rows, columns = weight.shape
        is_turned = count and model.get_submodule(owner).is_transposed
        found[name] = AdaptedParameter(
            key, count[0] if count else None, (columns, rows) if is_turned else (rows, columns)
        )
    return found


def trains_routers(model: Any, job: Job) -> bool:
    own = tuple(f"{name}." for name in routers(model))
    names = (name for name in (*linear_layers(model), *router_weights(model)) if f"{name}.".startswith(own))
    return any(job.method != "lora" or matches(name, job.targets or ()) for name in names)


def resolve_targets(
    model: Any, targets: tuple[str, ...] | None, adapts_experts: bool = True
) -> tuple[str, ...]:
    names, in_routers = list(linear_layers(model)), tuple(f"{name}." for name in routers(model))
    stacks, weights = (
        list(find(model)) if adapts_experts else [] for find in (expert_stacks, router_weights)
    )
    routing = [name for name in names if f"{name}.".startswith(in_routers)]
    spared = {
        *routing,
        *_misread_by_peft(model, names),
        *(name for name in names if _is_in_scan(model, name)),
    }
    usual = _every_target(model, [name for name in names if name not in spared])
    groups = {
        "all-linear": usual + endings(stacks),
        "experts": endings(stacks),
        "router": endings([*routing, *weights]),
    }
    if targets is None:
        return groups["all-linear"]

    def meant(target: str) -> tuple[str, ...]:
        is_parameter = "." in target and any(matches(name, (target,)) for name in (*stacks, *weights))
        if is_parameter or any(matches(name, (target,)) for name in names):
            return (target,)
        inside = [name for name in stacks if matches(name, EXPERT_LAYERS.get(target, ()))]
        inside += [name for name in weights if matches(name, (f"{target}.weight",))]
        return groups.get(target) or endings(inside)

    found = {target: meant(target) for target in targets}
    # The targets of a saved run may also name layers of a vision tower.
    for target in targets if any(found.values()) else ():
        found[target] = found[target] or (target,) * any(matches(name, (target,)) for name in left_out(model))
    if unmatched := [target for target, each in found.items() if not each]:
        short_names = short_names_of(names) + tuple(each for each in ("experts", "router") if groups[each])
        raise InputError(
            f"No linear layer of this model is called {' or '.join(unmatched)}.",
            f"{did_you_mean(unmatched[0], short_names)}Its linear layers are: {', '.join(short_names)}. "
            "Leave --targets out to adapt them all.",
        )
    return tuple(dict.fromkeys(each for group in found.values() for each in group))


def endings(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(".".join(name.split(".")[-2:]) for name in names))


def short_names_of(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.rpartition(".")[2] for name in names))


def _every_target(model: Any, names: list[str]) -> tuple[str, ...]:
    # PEFT must not find a target's name on any other module.
    others = short_names_of(dict(model.named_modules()).keys() - set(names))
    return short_names_of(names) if set(others).isdisjoint(short_names_of(names)) else tuple(names)


def _misread_by_peft(model: Any, names: list[str]) -> set[str]:
    """It renames an adapter's keys by the rules for the model's files, and a few of those spoil a right name."""
    rules = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    keys = {name: f"base_model.model.{name}.lora_A.weight" for name in names}
    return {name for name, key in keys.items() if not key.endswith(rename_source_key(key, rules, [])[0])}


def _is_in_scan(model: Any, name: str) -> bool:
    """Mamba's scan reads these weights and would skip their adapters. PEFT refuses to load one on `out_proj`."""
    owner, _, last = name.rpartition(".")
    is_mamba = all(hasattr(model.get_submodule(owner), each) for each in ("A_log", "D"))
    return is_mamba and last in ("out_proj", "dt_proj")
