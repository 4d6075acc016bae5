"""Attention over packed examples, through transformers' attention interface. No mask is ever built."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import transformers
from torch import Tensor, nn
from torch.nn import functional

from snugtune.models.passes.context import current
from snugtune.models.runtime import Runtime
from snugtune.models.traits import AttentionSite, Stream
from snugtune.ops.attention.framed import Lengths
from snugtune.ops.attention.kernels import Scoring
from snugtune.ops.attention.layout import Repeats
from snugtune.ops.attention.pattern import Pattern, PatternMaker

IMPLEMENTATION = "snugtune"


class Attender(nn.Module):
    """A child of each attention module, as `attender`."""

    def __init__(self, site: AttentionSite, runtime: Runtime) -> None:
        super().__init__()
        self.site, self.dropout, self.dtype = site, runtime.dropout(site.dropout), runtime.dtype

    def forward(
        self,
        q_THD: Tensor,
        k_THD: Tensor,
        v_THD: Tensor,
        scale: float | None,
        soft_cap: float | None,
        sinks_H: Tensor | None = None,
    ) -> Tensor:
        context = current()
        assert context is not None
        scoring = Scoring(q_THD.shape[2] ** -0.5 if scale is None else scale, self.dropout, soft_cap, sinks_H)
        width = v_THD.shape[2]
        q_THD, k_THD, v_THD = map(self._for_kernel, (q_THD, k_THD, v_THD))
        mixed_THD = context.pattern(self.site).attend(q_THD, k_THD, v_THD, scoring)
        return mixed_THD if width == self.site.head_size else mixed_THD[..., :width]

    def _for_kernel(self, x_THD: Tensor) -> Tensor:
        """Fused kernels want values as wide as keys, and each head's numbers side by side."""
        x_THD = x_THD.to(self.dtype)
        if spare := self.site.head_size - x_THD.shape[2]:
            return functional.pad(x_THD, (0, spare))
        return x_THD if x_THD.stride(2) == 1 else x_THD.contiguous()


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    q_THD, k_THD, v_THD = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    mixed_THD = module.attender(
        q_THD, k_THD, v_THD, options.get("scaling"), options.get("softcap"), options.get("s_aux")
    )
    return mixed_THD.unflatten(0, (len(query), -1)).to(value.dtype).contiguous(), None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)


def set_attention(model: Any, implementation: str) -> None:
    # An encoder and a decoder may each have their own copy of the config.
    configs = (vars(module).get("config") for module in model.modules())
    for config in {id(each): each for each in configs if hasattr(each, "_attn_implementation")}.values():
        config._attn_implementation = implementation


def patterns_of(
    maker: PatternMaker, lengths: Mapping[Stream, Lengths], shared: Repeats = 0
) -> Callable[[AttentionSite], Pattern]:
    """One pattern for each kind of site, made when it is first needed."""

    @functools.cache
    def pattern(queries: Stream, keys: Stream, causal: bool, window: int | None) -> Pattern:
        if causal:
            return maker.causal(lengths[queries], window, shared)
        if window is not None:
            return maker.around(lengths[queries], window)
        return maker.cross(lengths[queries], lengths[keys])

    return lambda site: pattern(site.queries, site.keys, site.reach.causal, site.reach.window)
