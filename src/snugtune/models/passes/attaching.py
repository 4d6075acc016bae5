"""Applying the passes to one instance of a model, in one fixed order.

A pass gives a module of this instance another `forward`. The module keeps its class, its weights and their names.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from snugtune.models.passes import precision
from snugtune.models.passes.attention import IMPLEMENTATION, Attender, set_attention
from snugtune.models.passes.attention_block import AttentionBlock
from snugtune.models.passes.context import current
from snugtune.models.passes.elementwise import RmsNorm
from snugtune.models.passes.layers import LayerForward
from snugtune.models.passes.residuals import ResidualLayer
from snugtune.models.runtime import Runtime
from snugtune.models.traits import Traits
from snugtune.ops.device import TORCH_DTYPES
from snugtune.ops.loss import Head


class Passes:
    def __init__(self, model: Any, runtime: Runtime, traits: Traits, head: Head) -> None:
        self.runtime, self._traits, self._held = runtime, traits, (model, head)
        self.layers: list[LayerForward] = []
        # Each module whose forward was replaced, with the one that it had of its own, if any.
        self._replaced: list[tuple[nn.Module, Any]] = []
        self._is_untouched = False
        for apply in (
            self._attention,
            self._formulas,
            self._residuals,
            self._casts,
            self._layers,
            self._head,
        ):
            apply(model)

    @contextmanager
    def own_forward(self, untouched: bool) -> Iterator[None]:
        model, needs = self._held[0], self._traits.needs
        # Eager attention rounds scores to 16 bits, which Qwen2's are too large for, but it alone caps them.
        is_fused = needs and not (needs.soft_cap or needs.sinks) and model._supports_sdpa
        set_attention(model, "sdpa" if is_fused else "eager")
        self._is_untouched, had_cudnn = untouched, torch.backends.cudnn.enabled
        # A hybrid's convolution would load cuDNN, whose kernels take memory that no plan has.
        torch.backends.cudnn.enabled = False
        try:
            yield
        finally:
            self._is_untouched, torch.backends.cudnn.enabled = False, had_cudnn
            set_attention(model, IMPLEMENTATION if needs else "eager")

    def remove(self) -> None:
        for module, earlier in reversed(self._replaced):
            vars(module).pop("forward", None)
            vars(module).update({"forward": earlier} if earlier else {})
        set_attention(self._held[0], "eager")

    def _replace(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._replaced.append((module, vars(module).get("forward")))
        module.forward = forward

    def _either(self, untouched: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (untouched if self._is_untouched else ours)(*args, **kwargs)

    def _attention(self, model: Any) -> None:
        set_attention(model, IMPLEMENTATION if self._traits.needs else "eager")
        for name, site in self._traits.attention.items():
            model.get_submodule(name).attender = Attender(site, self.runtime)
        for module in model.modules():
            # These frequencies change only past a length that the planner rules out, and checking waits for the card.
            kinds = vars(module).get("rope_type")
            if isinstance(kinds, str | dict) and "dynamic" in str(kinds):
                module.rope_type = "default" if isinstance(kinds, str) else dict.fromkeys(kinds, "default")

    def _formulas(self, model: Any) -> None:
        for name, formula in self._traits.formulas.items():
            module = model.get_submodule(name)
            if isinstance(formula, AttentionBlock) and formula.norms:
                first, second = (self._traits.formulas.get(f"{name}.{each}") for each in formula.norms)
                if isinstance(first, RmsNorm) and first == second:
                    formula = replace(formula, norm_formula=first)
            self._replace(module, self._either(module.forward, formula.bind(module, self.runtime)))

    def _residuals(self, model: Any) -> None:
        setup = self.runtime.setup
        # A sharded norm's weight is whole only inside the norm's own call.
        for name in self._traits.streams if setup.kernels != "plain" and not setup.shards_weights else ():
            layer = model.get_submodule(name)
            parts = {
                each: self._traits.formulas.get(f"{name}.{child}") for child, each in layer.named_children()
            }
            if ResidualLayer.suits(parts):
                self._replace(layer, ResidualLayer(layer.forward, parts, self.runtime))

    def _casts(self, model: Any) -> None:
        dtype, head = self.runtime.residual_dtype, model.get_output_embeddings()
        in_layers = {each for name in self._traits.streams for each in model.get_submodule(name).modules()}
        direct = set(map(model.get_submodule, self._traits.read_directly))
        # A layer casts for all inside it, since a module may read its child's weight without calling it.
        readers = {
            layer: precision.loose_parameters(layer, direct)
            for layer in map(model.get_submodule, self._traits.streams)
        }
        for owner, name in precision.loose_parameters(model, direct):
            if owner not in in_layers and owner is not head:
                readers.setdefault(owner, []).append((owner, name))
        # Our own formulas read a wider weight as it is.
        exact = set(map(model.get_submodule, self._traits.formulas)) if dtype != torch.float32 else set()
        storage = TORCH_DTYPES[self.runtime.setup.storage]
        for reader, parameters in readers.items():
            # What transformers keeps in fp32 beside narrower weights stays so.
            if every := [
                (each, name) for each, name in parameters if getattr(each, name).dtype == storage != dtype
            ]:
                some = [(each, name) for each, name in every if each not in exact]
                untouched, ours = (
                    precision.with_casts(reader.forward, each, dtype) for each in (every, some)
                )
                self._replace(reader, self._either(untouched, ours))
        for module in model.modules():
            if isinstance(module, nn.Embedding) and module.weight.dtype != dtype:
                self._replace(module, precision.with_result_in(module.forward, dtype))

    def _layers(self, model: Any) -> None:
        begun = set()
        for name, stream in self._traits.streams.items():
            layer = model.get_submodule(name)
            first_dtype = None if stream in begun else self.runtime.residual_dtype
            begun.add(stream)
            self.layers.append(
                LayerForward(layer.forward, stream, first_dtype, self.runtime.setup.hold_weights)
            )
            self._replace(layer, self.layers[-1])

    def _head(self, model: Any) -> None:
        head = self._held[1]

        def forward(hidden: Tensor) -> Tensor:
            if (context := current()) is None or self._traits.head is None:
                return head.product(hidden)
            context.hidden = hidden
            # The logits of no token, on which whatever the model does next costs nothing.
            return hidden.new_empty((*hidden.shape[:-2], 0, head.vocabulary))

        self._replace(model.get_output_embeddings(), forward)
