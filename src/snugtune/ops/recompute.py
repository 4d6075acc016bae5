"""Trading time for memory: layers that are computed again in backward, whole or a tile of tokens at a time."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from snugtune.ops.holding import Held, holding
from snugtune.ops.offload import CheckpointOffload
from snugtune.ops.remaking import forget_recipe

# A function of some tokens and the number of their tile.
TokenWise = Callable[[Tensor, int], Tensor]


def checkpointed(
    layer: Callable[[Tensor, bool], Any],
    hidden: Tensor,
    offload: CheckpointOffload | None,
    holds_weights: bool = False,
) -> Any:
    """`layer(hidden, is_replaying)`, keeping only `hidden`."""
    if not torch.is_grad_enabled():
        return layer(hidden, False)
    # A replay must save what the first call does, and may get a copy of this, which has no recipe.
    forget_recipe(hidden)
    calls, held = itertools.count(), Held(is_for_tiles=False) if holds_weights else None

    def run(hidden: Tensor) -> Any:
        with holding(held, is_replaying := next(calls) > 0):
            return layer(hidden, is_replaying)

    with offload.saving(hidden) if offload else nullcontext():
        return checkpoint(run, hidden, use_reentrant=False)


def in_tiles(
    function: TokenWise,
    x_TD: Tensor,
    size: int,
    is_unread: bool,
    replay: TokenWise | None = None,
    holds_weights: bool = False,
) -> Tensor:
    """`function(x_TD, part)` for work that treats each token alone and keeps its width, keeping only `x_TD`.

    A layer is replayed only for the tiles' inputs, and each tile is then replayed by itself. So the first of those
    replays is skipped where the result `is_unread` in it. `replay` keeps for backward what `function` does, and
    need not give its result.
    """
    again = replay or function
    if not size or len(x_TD) <= size:
        return (again if is_unread else function)(x_TD, 0)
    # Only the input's gradient tells when backward is done with the weights.
    can_hold = holds_weights and (x_TD.requires_grad or not torch.is_grad_enabled())
    held = Held(is_for_tiles=True) if can_hold else None

    def run(tile: Tensor, part: int, calls: Any) -> Tensor:
        with holding(held):
            return tile if is_unread else (again if next(calls) else function)(tile, part)

    tiles = (x_TD if held is None else _Releasing.apply(held, x_TD)).split(size)
    results = [
        checkpoint(run, tile, part, itertools.count(), use_reentrant=False) for part, tile in enumerate(tiles)
    ]
    if held is not None:
        held.made.clear()
    return torch.cat(results)


class _Releasing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, held: Held, x_TD: Tensor) -> Tensor:
        ctx.held = held
        return x_TD.view_as(x_TD)

    @staticmethod
    def backward(ctx: Any, dx_TD: Tensor) -> tuple[None, Tensor]:
        ctx.held.made.clear()
        return None, dx_TD
