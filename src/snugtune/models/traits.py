"""What a model's forward was seen to do, which decides the passes that apply to it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from snugtune.models.runtime import Runtime
from snugtune.ops.loss import HeadFormula
from snugtune.spec.setup import PathName

# An encoder's tokens, or a decoder's.
Stream = Literal["source", "target"]
# How examples reach the layers: end to end with their positions given, end to end after being embedded as padded
# rows, as padded rows throughout, or one at a time.
Layout = Literal["flat", "regrouped", "padded", "single"]


@dataclass(frozen=True)
class Reach:
    """Whom a query sees."""

    causal: bool
    # How many tokens back, the query's own included, and if it is not causal as many forward.
    window: int | None = None


@dataclass(frozen=True)
class AttentionSite:
    """One module's call of transformers' attention interface."""

    queries: Stream
    keys: Stream
    reach: Reach
    head_size: int
    key_heads: int
    dropout: float = 0.0
    soft_cap: bool = False
    sinks: bool = False


@dataclass(frozen=True)
class AttentionNeeds:
    """What a model asks of an attention kernel."""

    head_size: int
    dropout: float = 0.0
    position_bias: bool = False
    soft_cap: bool = False
    sinks: bool = False
    window: bool = False
    is_causal: bool = True


class Formula(Protocol):
    """What a module was proven to compute."""

    def bind(self, module: Any, runtime: Runtime) -> Callable[..., Any]:
        """A forward for such a module, over its own weights."""


@dataclass(frozen=True)
class Traits:
    """Modules are given by their names in the model."""

    # The best that the model can take.
    path: PathName
    # Why a pass does not apply, by the pass's name.
    skipped: dict[str, str] = field(default_factory=dict)
    # None where the model's own attention runs.
    needs: AttentionNeeds | None = None
    # Linear layers that read the same input, and can be multiplied as one.
    joined: tuple[tuple[str, ...], ...] = ()
    # Those that give queries, keys and values, which stay in 16 bits beside a stream in fp32.
    narrow: frozenset[str] = frozenset()
    # Whether the residual stream is known to pass fp16's range.
    overflows: bool = False
    layout: Layout = "flat"
    # Whether no token's state depends on a later one.
    is_causal: bool = True
    # The decoder's first input. None where it is each example's own last token, as in mBART.
    start_id: int | None = None
    attention: dict[str, AttentionSite] = field(default_factory=dict)
    formulas: dict[str, Formula] = field(default_factory=dict)
    has_mixers: bool = False
    has_delta_rule: bool = False
    has_experts: bool = False
    # Those whose result their layer only adds to the stream, so that a replay can skip them.
    unread_experts: frozenset[str] = frozenset()
    # For each layer, in the order in which they run.
    streams: dict[str, Stream] = field(default_factory=dict)
    # None where the logits are no known function of the head's product.
    head: HeadFormula | None = None
    # Linear layers whose weight the model's own code multiplies by, so that it must stay a plain tensor.
    read_directly: frozenset[str] = frozenset()
    # Those that a formula of ours calls although the model does not, so that an adapter on them must do nothing.
    never_called: frozenset[str] = frozenset()
    has_idle_parameters: bool = False

    @property
    def attends_only(self) -> bool:
        """Whether nothing but causal attention carries anything from one token to another."""
        return self.path == "fast" and self.layout == "flat" and self.is_causal and not self.has_mixers

    @property
    def why_not_fast(self) -> str:
        return self.skipped.get("packing") or next(iter(self.skipped.values()), "")
