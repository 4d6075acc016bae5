"""Norms, activations, dropouts and embeddings that compute a known formula, in forms that keep less or round less."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snugtune.models.runtime import Runtime
from snugtune.ops.activation import activate
from snugtune.ops.norm import norm_of_stream, rms_norm
from snugtune.ops.remaking import with_recipe


@dataclass(frozen=True)
class RmsNorm:
    epsilon: float
    # Gemma's weight is an offset from one.
    plus_one: bool

    def bind(self, module: Any, runtime: Runtime) -> Callable[..., Any]:
        return lambda x: self.of(x, self.weight_of(module), runtime, x.dtype)

    def weight_of(self, module: Any) -> Tensor:
        return module.weight.float() + 1 if self.plus_one else module.weight

    def of(self, x: Tensor, weight_D: Tensor, runtime: Runtime, dtype: torch.dtype) -> Tensor:
        y = rms_norm(x, weight_D, self.epsilon, dtype, runtime.setup.norm)
        return self._remakeable(y, x, weight_D, runtime)

    def of_stream(
        self, stream: Tensor, branch: Tensor | None, weight_D: Tensor, runtime: Runtime, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """On the fused kernel, the norm of stream + branch, and that sum."""
        y, stream = norm_of_stream(stream, branch, weight_D, self.epsilon, dtype)
        return self._remakeable(y, stream, weight_D, runtime), stream

    def _remakeable(self, y: Tensor, x: Tensor, weight_D: Tensor, runtime: Runtime) -> Tensor:
        if not runtime.setup.recompute_elementwise:
            return y
        make = partial(rms_norm, epsilon=self.epsilon, dtype=y.dtype, kernel=runtime.setup.norm)
        return with_recipe(y, make, x, weight_D)


@dataclass(frozen=True)
class Activation:
    """transformers writes some of them out in many operations, each of which keeps a tensor."""

    name: str

    def bind(self, module: Any, runtime: Runtime) -> Callable[..., Any]:
        return lambda x: activate(self.name, x)


@dataclass(frozen=True)
class PooledDropout:
    """For a module that is called once in a forward pass, since a second call would get the same mask."""

    def bind(self, module: Any, runtime: Runtime) -> Callable[..., Any]:
        dropout = runtime.residual_dropout(module.p)
        return lambda x: dropout(x).to(x.dtype) if module.training else x


@dataclass(frozen=True)
class Embedding:
    """The model's own would round the product to the dtype that the table is stored in."""

    scale: float

    def bind(self, module: Any, runtime: Runtime) -> Callable[..., Any]:
        def forward(ids: Tensor) -> Tensor:
            rows = functional.embedding(ids, module.weight, module.padding_idx)
            return rows.to(runtime.residual_dtype) * self.scale

        return forward
