"""A deep model's traits from those of its few kinds of layer. They serve a trace, which has no values to get wrong."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from snugtune.models.passes.feed_forward import FeedForward
from snugtune.models.source import ModelSource
from snugtune.models.traits import Traits


def deepened(traits: Traits, shallow: ModelSource, whole: ModelSource) -> Traits | None:
    """Each layer gets the traits of one of its kind. None if `shallow` lacks a kind."""
    kinds, few_kinds = ([kind for stack in each.layer_kinds for kind in stack] for each in (whole, shallow))
    if set(kinds) != set(few_kinds):
        return None
    like = dict(zip(few_kinds, shallow.layer_names, strict=True))
    pairs = [(name, like[kind]) for name, kind in zip(whole.layer_names, kinds, strict=True)]
    inside = tuple(f"{name}." for name in shallow.layer_names)

    def spread(values: dict[str, Any]) -> dict[str, Any]:
        outside = {key: value for key, value in values.items() if not f"{key}.".startswith(inside)}
        return outside | {
            name + key.removeprefix(model): value
            for name, model in pairs
            for key, value in values.items()
            if f"{key}.".startswith(f"{model}.")
        }

    def spread_names(names: Iterable[str]) -> frozenset[str]:
        return frozenset(spread(dict.fromkeys(names)))

    formulas, narrows = (
        spread(traits.formulas),
        any(getattr(each, "ends_model", False) for each in traits.formulas.values()),
    )
    for name, each in formulas.items():
        if isinstance(each, FeedForward):
            formulas[name] = replace(
                each, ends_model=narrows and each.ends_layer and name.startswith(f"{pairs[-1][0]}.")
            )
    return replace(
        traits,
        attention=spread(traits.attention),
        formulas=formulas,
        streams=spread(traits.streams),
        read_directly=spread_names(traits.read_directly),
        unread_experts=spread_names(traits.unread_experts),
        never_called=spread_names(traits.never_called),
    )
