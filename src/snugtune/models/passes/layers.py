"""What happens around each transformer layer: regrouping, moving between devices, and checkpointing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snugtune.models.passes.context import current, entered
from snugtune.models.traits import Stream
from snugtune.ops.offload import CheckpointOffload
from snugtune.ops.recompute import checkpointed


class LayerForward:
    def __init__(
        self, own: Callable[..., Any], stream: Stream, first_dtype: torch.dtype | None, holds_weights: bool
    ) -> None:
        """`first_dtype` is that of the residual stream, for the layer at which it begins."""
        self._own, self._stream, self._first_dtype = own, stream, first_dtype
        self.is_checkpointed, self._holds_weights = False, holds_weights
        self.offload: CheckpointOffload | None = None
        # Where the layer is, if not beside the embedding.
        self.device: torch.device | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_named = not args
        hidden, args = (kwargs.pop("hidden_states"), args) if is_named else (args[0], args[1:])
        context, home = current(), hidden.device
        if context is not None and self._stream in context.real_tokens and len(hidden) > 1:
            hidden = hidden.flatten(0, 1).index_select(0, context.real_tokens[self._stream])[None]
        if self._first_dtype is not None:
            hidden = hidden.to(self._first_dtype)
        if self.device is not None:
            hidden, args = _moved((hidden, args), self.device)
            kwargs = {name: _moved(value, self.device) for name, value in kwargs.items()}

        def run(hidden: Tensor, is_replaying: bool) -> Any:
            with entered(context):
                if context is not None:
                    context.is_replaying = is_replaying
                return (
                    self._own(hidden_states=hidden, **kwargs)
                    if is_named
                    else self._own(hidden, *args, **kwargs)
                )

        if self.is_checkpointed:
            result = checkpointed(run, hidden, self.offload, self._holds_weights)
        else:
            result = run(hidden, False)
        return result if self.device is None else _moved(result, home)


def _moved(value: Any, device: torch.device) -> Any:
    """Dictionaries and caches stay as they are, since layers write into them."""
    if type(value) is tuple:
        return tuple(_moved(each, device) for each in value)
    return value.to(device) if isinstance(value, Tensor) else value
