"""A cheap stand-in for experts, and the proof that a layer only adds their result to its stream."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from snugtune.models.experts import expert_modules
from snugtune.models.probe.proofs import agree
from snugtune.models.targets import transformer_layers

_IMPLEMENTATION = "snugtune_probe"


def thin_out_experts(model: Any) -> None:
    for module in expert_modules(model).values():
        module.config._experts_implementation = _IMPLEMENTATION


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The interface treats each token alone. Its router hardly counts here, since rounding can change its choice."""
    return hidden_states.roll(1, -1).tanh() * (0.5 + 1e-3 * top_k_weights.sum(-1, keepdim=True))


def unread_experts(model: Any, run: Callable[[], object]) -> frozenset[str]:
    """Those whose result no backward pass reads: whatever it is, the layer's result changes by just as much."""
    found: set[str] = set()

    def compare(name: str, layer: Any, args: Any, kwargs: Any, output: Any) -> None:
        changes: list[Tensor] = []

        def changed(_module: Any, _inputs: Any, result: Tensor) -> Tensor:
            changes.append(result.roll(1, -1) * 100)
            return result + changes[-1]

        with model.get_submodule(name).register_forward_hook(changed):
            other = layer.forward(*args, **kwargs)
        if isinstance(other, Tensor) and len(changes) == 1 and changes[0].numel() == other.numel():
            found.update([name] if agree(other - output, changes[0].view(other.shape), 1e-3) else [])

    with ExitStack() as hooks:
        for prefix, layer in transformer_layers(model).items():
            for name in (each for each in expert_modules(model) if each.startswith(f"{prefix}.")):
                hooks.enter_context(layer.register_forward_hook(partial(compare, name), with_kwargs=True))
        run()
    return frozenset(found)


ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _forward)
