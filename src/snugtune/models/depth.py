"""The kinds of a model's layers, and the same model with fewer of them."""

import math
import re
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

from torch import nn

from snugtune.models.configs import DEPTH_KEYS, text_stacks
from snugtune.models.targets import transformer_layers

# In a shallow model, any short list may be as long as its layers.
_ABOUT_LAYERS = re.compile("layer|pattern|_types|_list|_idxs|window|intermediate_size")


def set_depth(config: Any, depth: int) -> None:
    for stack in text_stacks(config).values():
        count, overrides = _count(stack), _overrides(stack)
        values, numbers = _lists(stack)
        chosen = _chosen(_stated_kinds(stack), depth)
        for key, each in values.items():
            setattr(stack, key, type(each)(each[index] for index in chosen))
        for key, each in numbers.items():
            setattr(stack, key, type(each)(place for place, index in enumerate(chosen) if index in each))
        for key in (*DEPTH_KEYS, stack.attribute_map.get("num_hidden_layers")):
            if vars(stack).get(key) is not None:
                setattr(stack, key, depth)
        # The last layers read the keys and values of earlier ones.
        if shared := vars(stack).get("num_kv_shared_layers"):
            stack.num_kv_shared_layers = max(0, depth - (count - shared))
        if overrides:
            stack.per_layer_config = {
                place: overrides[index] for place, index in enumerate(chosen) if index in overrides
            }


def shorten_towers(config: Any) -> None:
    """They are built only to be removed, which takes longer than a few text layers do."""
    for key in ("vision_config", "audio_config"):
        tower = getattr(config, key, None) if key in config.sub_configs else None
        if tower is not None and not _lists(tower)[0]:
            vars(tower).update({name: 1 for name in ("depth", "num_hidden_layers") if vars(tower).get(name)})


def layer_kinds(config: Any, model: Any) -> list[list[int]]:
    """For each stack, a number for each layer. Layers that are built and set alike have the same number."""
    built: dict[str, list[Hashable]] = {}
    for name, layer in transformer_layers(model).items():
        built.setdefault(name.rpartition(".")[0], []).append(_build(layer))
    stated = [_stated_kinds(stack) for stack in text_stacks(config).values()]
    numbers: dict[Hashable, int] = {}
    found = []
    for index, builds in enumerate(built.values()):
        own = stated[min(index, len(stated) - 1)]
        kinds = zip(builds, own if len(own) == len(builds) else [None] * len(builds), strict=True)
        found.append([numbers.setdefault((index, kind), len(numbers)) for kind in kinds])
    return found


def period(stacks: Sequence[Sequence[int]]) -> int:
    def of_stack(kinds: Sequence[int]) -> int:
        return next(size for size in range(1, len(kinds) + 1) if kinds[size:] == kinds[:-size])

    return math.lcm(*map(of_stack, stacks))


def _build(layer: nn.Module) -> Hashable:
    # T5 keeps the position bias of a whole stack in its first layer.
    return tuple(
        (type(module), *(tuple(each.shape) for each in module.parameters(recurse=False)))
        for module in layer.modules()
        if type(module) is not nn.Embedding
    )


def _count(stack: Any) -> int:
    count = getattr(stack, "num_hidden_layers", None)
    return count if isinstance(count, int) and count > 0 else 1


def _lists(stack: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that have a value for each layer, and those that list some layers by number."""
    values, numbers, count = {}, {}, _count(stack)
    for key, each in vars(stack).items():
        if not isinstance(each, list | tuple) or not each or not _ABOUT_LAYERS.search(key):
            continue
        is_numbers = all(type(index) is int and 0 <= index < count for index in each)
        if is_numbers and all(first < second for first, second in pairwise(each)):
            numbers[key] = each
        elif len(each) == count:
            values[key] = each
    return values, numbers


def _overrides(stack: Any) -> dict[int, dict[str, Any]]:
    if not stack.is_heterogeneous:
        return {}
    return {int(index): each for index, each in stack.to_dict()["per_layer_config"].items()}


def _stated_kinds(stack: Any) -> list[Hashable]:
    (values, numbers), overrides = _lists(stack), _overrides(stack)
    return [
        repr([overrides.get(i), *(each[i] for each in values.values()), *(i in n for n in numbers.values())])
        for i in range(_count(stack))
    ]


def _chosen(kinds: list[Hashable], depth: int) -> list[int]:
    """The first layers, of which the last give way to kinds that would be left out."""
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    order = [*firsts, *(index for index in range(len(kinds)) if index not in firsts)]
    return sorted(order[:depth]) + [index % len(kinds) for index in range(len(kinds), depth)]
