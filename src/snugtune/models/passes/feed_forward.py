"""Feed-forward modules: joined projections, an activation that keeps only its inputs, and tiles of tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from snugtune.models.passes.context import current
from snugtune.models.runtime import Runtime
from snugtune.ops.activation import activate, activate_gate, activate_remakeably
from snugtune.ops.projections import Projections
from snugtune.ops.recompute import in_tiles


@dataclass(frozen=True)
class FeedForward:
    """down(activation(gate) * up), or down(activation(up)). Its parts are given by their names in the module."""

    # Gate and up, one layer that gives both side by side, or up alone.
    projections: tuple[str, ...]
    is_gated: bool
    activation: str
    down: str
    dropout: str | None = None
    # Whether its layer only adds the result to the stream, so that no backward pass reads it.
    ends_layer: bool = False
    # Whether that layer is the last, after which only the trained positions are read.
    ends_model: bool = False

    def bind(self, module: Any, runtime: Runtime) -> Callable[..., Any]:
        setup, down = runtime.setup, module.get_submodule(self.down)
        project = Projections(*map(module.get_submodule, self.projections), in_pieces=setup.joins_in_pieces)
        dropout = module.get_submodule(self.dropout) if self.dropout else None

        def inner(x_TD: Tensor, part: int) -> Tensor:
            if setup.recompute_elementwise:
                return activate_remakeably(self.activation, self.is_gated, project(x_TD, part), None)
            if self.is_gated:
                return activate_gate(self.activation, project(x_TD, part))
            return activate(self.activation, project(x_TD, part)[0])

        def compute(x_TD: Tensor, part: int) -> Tensor:
            return down(inner(x_TD, part), part)

        def replay(x_TD: Tensor, part: int) -> Tensor:
            return down.replay(inner(x_TD, part), part)

        def forward(x: Tensor) -> Tensor:
            context, x_TD = current(), x.flatten(0, -2)
            needed_T = context.needed_T if context and self.ends_model else None
            needed_T = None if needed_T is None else needed_T.to(x.device)
            y_TD = in_tiles(
                compute,
                x_TD if needed_T is None else x_TD.index_select(0, needed_T),
                setup.feed_forward_tile,
                bool(context and context.is_replaying and self.ends_layer and dropout is None),
                replay,
                setup.hold_weights,
            ).to(x.dtype)
            if needed_T is not None:
                y_TD = y_TD.new_zeros(x_TD.shape).index_put_((needed_T,), y_TD)
            y = y_TD.unflatten(0, x.shape[:-1])
            return dropout(y) if dropout else y

        return forward
