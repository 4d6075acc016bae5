"""The usual attention module, with joined projections and a rotation that keeps nothing for backward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugtune.models.passes.context import current
from snugtune.models.passes.elementwise import RmsNorm
from snugtune.models.runtime import Runtime
from snugtune.ops.kernels.kernel import KERNELS
from snugtune.ops.projections import Projections
from snugtune.ops.rotary import HeadNorms, Rotation, rotate_fused

# An argument of a call, by its place or its keyword.
Argument = int | str


@dataclass(frozen=True)
class AttentionBlock:
    """output(attention(rotate(norm(q)), rotate(norm(k)), v)). Its parts are given by their names in the module."""

    # Three layers, or one that gives queries, keys and values side by side.
    projections: tuple[str, ...]
    # None, or one for each head of the queries and one for the keys.
    norms: tuple[str, ...]
    output: str
    dropout: str | None
    heads: tuple[int, int, int]
    head_size: int
    scale: float | None
    soft_cap: float | None
    hidden_at: Argument
    # Where the module is given its cosines and sines, if it rotates.
    angles_at: Argument | None
    # The length of the tuple that it returns.
    results: int
    # The formula of both norms, where they were proven to have the same.
    norm_formula: RmsNorm | None = None

    def bind(self, module: Any, runtime: Runtime) -> Callable[..., Any]:
        own, setup = module.forward, runtime.setup
        project = Projections(*map(module.get_submodule, self.projections), in_pieces=setup.joins_in_pieces)
        norms, output = list(map(module.get_submodule, self.norms)), module.get_submodule(self.output)
        dropout = module.get_submodule(self.dropout) if self.dropout else None

        def fused_norms(rotate: Rotation) -> HeadNorms | None:
            """None where the kernel cannot stand in for them. A sharded weight is whole only in its own call."""
            if not norms:
                return HeadNorms()
            formula, is_whole = self.norm_formula, 2 * rotate.cos.shape[2] == self.head_size
            if (
                not formula
                or not is_whole
                or setup.shards_weights
                or any(x.weight.requires_grad for x in norms)
            ):
                return None
            return HeadNorms(formula.weight_of(norms[0]), formula.weight_of(norms[1]), formula.epsilon)

        def heads(hidden_TD: Tensor, rotate: Rotation | None) -> tuple[Tensor, ...]:
            parts = [each.unflatten(1, (-1, self.head_size)) for each in project(hidden_TD)]
            if rotate and KERNELS.is_on and (head_norms := fused_norms(rotate)):
                return rotate_fused(parts, self.heads, rotate, head_norms)
            if len(parts) == 1 and rotate and not norms:
                return rotate(parts[0], sum(self.heads[:2])).split(self.heads, 1)
            q_THD, k_THD, v_THD = parts if len(parts) == 3 else parts[0].split(self.heads, 1)
            if norms:
                q_THD, k_THD = norms[0](q_THD), norms[1](k_THD)
            if rotate and KERNELS.is_on:
                return rotate_fused((q_THD, k_THD, v_THD), self.heads, rotate, HeadNorms())
            return (rotate(q_THD), rotate(k_THD), v_THD) if rotate else (q_THD, k_THD, v_THD)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if (context := current()) is None:
                return own(*args, **kwargs)
            given = dict[Argument, Any](enumerate(args)) | kwargs
            hidden_1TD, rotate = given[self.hidden_at], None
            if self.angles_at is not None:
                rotate = _rotation(given[self.angles_at], context.shared, runtime.dtype)
            # Views that take a dimension away or add one cost nothing in backward, where indexing would.
            mixed_THD = module.attender(*heads(hidden_1TD.squeeze(0), rotate), self.scale, self.soft_cap)
            y_1TD = output(mixed_THD.flatten(1)).unsqueeze(0).to(hidden_1TD.dtype)
            return (dropout(y_1TD) if dropout else y_1TD), *[None] * (self.results - 1)

        return forward


def _rotation(angles: tuple[Tensor, Tensor], shared: dict[int, Any], dtype: torch.dtype) -> Rotation:
    """transformers gives each angle twice."""
    if (key := id(angles[0])) not in shared:
        halves = (each[0, :, None, : each.shape[2] // 2].to(dtype).contiguous() for each in angles)
        # The tensor is kept, so that no other can get its identity.
        shared[key] = Rotation(*halves), angles[0]
    return shared[key][0]
