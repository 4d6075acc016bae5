"""Trading time for memory: layers that are computed again in backward, whole or a tile of tokens at a time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from snugtune.ops.offload import CheckpointOffload


class Layer(nn.Module):
    """One transformer layer. A subclass gives `compute`, which ends in `self.tiled(feed_forward, ...)`."""

    def __init__(self) -> None:
        super().__init__()
        self.checkpointed = False
        self.offload: CheckpointOffload | None = None
        self.tile = 0
        self._replaying = False

    def compute(self, hidden_TD: Tensor, context: Any) -> Tensor:
        raise NotImplementedError

    def forward(self, hidden_TD: Tensor, context: Any) -> Tensor:
        if not (self.checkpointed and torch.is_grad_enabled()):
            return self.compute(hidden_TD, context)
        saving: AbstractContextManager[Any] = (
            self.offload.saving(hidden_TD) if self.offload else nullcontext()
        )
        with saving:
            return checkpoint(self._compute_or_replay(context), hidden_TD, use_reentrant=False)

    def tiled(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function(*inputs, part)` for work that treats each token alone, keeping only the inputs."""
        if not self.tile or len(inputs[0]) <= self.tile:
            return function(*inputs, 0)

        def run(*arguments: Any) -> Tensor:
            # A layer is replayed only for the tiles' inputs; each tile is then replayed by itself.
            return arguments[0] if self._replaying else function(*arguments)

        tiles = zip(*(each.split(self.tile) for each in inputs), strict=True)
        return torch.cat(
            [checkpoint(run, *tile, part, use_reentrant=False) for part, tile in enumerate(tiles)]
        )

    def _compute_or_replay(self, context: Any) -> Callable[[Tensor], Tensor]:
        calls = 0

        def run(hidden_TD: Tensor) -> Tensor:
            nonlocal calls
            calls += 1
            with self._marked(replaying=calls > 1):
                return self.compute(hidden_TD, context)

        return run

    @contextmanager
    def _marked(self, replaying: bool) -> Iterator[None]:
        self._replaying = replaying
        try:
            yield
        finally:
            self._replaying = False
