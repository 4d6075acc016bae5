"""Cheap results, such as a norm's, that a linear layer makes again in backward instead of keeping them.

The operation that gave such a result keeps its own inputs anyway, so the linear layer shares those.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Recipe(NamedTuple):
    make: Callable[..., Tensor]
    inputs: tuple[Tensor | None, ...]
    # Of the result, which is of no use once it has been changed in place.
    version: int


def with_recipe(result: Tensor, make: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """`result` is what `make(*inputs)` gives."""
    if result.requires_grad:
        kept = tuple(each if each is None else each.detach() for each in inputs)
        vars(result)["recipe"] = Recipe(make, kept, result._version)
    return result


def forget_recipe(x: Tensor) -> None:
    vars(x if x._base is None else x._base).pop("recipe", None)


def recipe_of(x: Tensor) -> Recipe | None:
    """Also for a view that only groups the whole result's dimensions in another way."""
    whole = x if x._base is None else x._base
    if (recipe := vars(whole).get("recipe")) is None:
        return None
    is_whole = x.numel() == whole.numel() and x.is_contiguous() and whole.is_contiguous()
    return recipe if is_whole and recipe.version == x._version else None
