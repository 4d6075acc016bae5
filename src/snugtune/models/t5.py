"""T5, FLAN-T5, UL2 and mT5 have layers of our own, since transformers builds their position bias for a whole row."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from snugtune.data.packing import Batch
from snugtune.models.framed import FramedBatch
from snugtune.models.network import Backbone
from snugtune.models.passes.attention import set_attention
from snugtune.models.passes.elementwise import RmsNorm
from snugtune.models.runtime import Runtime
from snugtune.models.traits import AttentionNeeds, Traits
from snugtune.ops.activation import ACTIVATIONS, activate, activate_gate, activate_remakeably
from snugtune.ops.attention.cache import Recalling
from snugtune.ops.attention.framed import Lengths
from snugtune.ops.attention.kernels import Scoring
from snugtune.ops.attention.pattern import Pattern
from snugtune.ops.loss import Head, HeadFormula
from snugtune.ops.norm import is_fused
from snugtune.ops.offload import CheckpointOffload
from snugtune.ops.projections import Projections
from snugtune.ops.recompute import checkpointed, in_tiles

T5_TYPES = ("t5", "mt5")
_JOINED = (("q", "k", "v"), ("wi_0", "wi_1"))


def t5_traits(model: Any) -> Traits:
    config = model.config
    if config.dense_act_fn not in ACTIVATIONS:
        return Traits("stock", {"activations": f"the fast path lacks the activation {config.dense_act_fn}"})
    return Traits(
        "fast",
        needs=AttentionNeeds(config.d_kv, config.dropout_rate, position_bias=True, is_causal=False),
        joined=tuple(
            tuple(f"{name}.{member}" for member in group)
            for name, module in model.named_modules()
            for group in _JOINED
            if hasattr(module, group[0])
        ),
        narrow=frozenset(name for name, _ in model.named_modules() if name.endswith((".q", ".k", ".v"))),
        overflows=True,
        layout="regrouped",
        head=HeadFormula(),
    )


class _Norm(nn.Module):
    """Over the weight of the model's own norm, which stays as it is."""

    def __init__(self, source: Any, runtime: Runtime, dtype: torch.dtype) -> None:
        super().__init__()
        self.source, self.dtype, self.runtime = source, dtype, runtime
        self.formula = RmsNorm(source.variance_epsilon, plus_one=False)

    def forward(self, x_TD: Tensor) -> Tensor:
        return self.formula.of(x_TD, self.source.weight, self.runtime, self.dtype)

    def beside_stream(self, x_TD: Tensor) -> tuple[Tensor, Tensor]:
        """The norm, and the stream to add the branch to. A sharded weight is whole only inside `forward`."""
        if is_fused(self.source.weight) and not self.runtime.setup.shards_weights:
            return self.formula.of_stream(x_TD, None, self.source.weight, self.runtime, self.dtype)
        return self(x_TD), x_TD


class T5Context(NamedTuple):
    own: Pattern
    cross: Pattern | None = None
    encoded_TD: Tensor | None = None


class _Attention(nn.Module):
    def __init__(
        self, norm: Any, attention: Any, config: Any, runtime: Runtime, is_cross: bool = False
    ) -> None:
        super().__init__()
        self.norm = _Norm(norm, runtime, runtime.dtype)
        # Across, the queries read the decoder, and keys and values the encoder.
        self.q: Any = attention.q if is_cross else None
        self.projections = Projections(
            *[attention.q] * (not is_cross), attention.k, attention.v, in_pieces=runtime.setup.joins_in_pieces
        )
        self.o = attention.o
        self.weight_dropout = runtime.dropout(config.dropout_rate)
        self.dropout = runtime.residual_dropout(config.dropout_rate)
        self.heads, self.head_size = config.num_heads, config.d_kv

    def forward(self, hidden_TD: Tensor, pattern: Pattern, encoded_TD: Tensor | None = None) -> Tensor:
        normed_TD, hidden_TD = self.norm.beside_stream(hidden_TD)
        if encoded_TD is None:
            q_THD, k_THD, v_THD = self.project(normed_TD)
        else:
            q_THD, (k_THD, v_THD) = self.q(normed_TD).unflatten(1, (self.heads, -1)), self.project(encoded_TD)
        mixed_THD = pattern.attend(q_THD, k_THD, v_THD, Scoring(1.0, self.weight_dropout))
        del q_THD, k_THD, v_THD
        return self.dropout.add_to(hidden_TD, self.o(mixed_THD.flatten(1)))

    def project(self, read_TD: Tensor) -> Sequence[Tensor]:
        """Queries, keys and values, or across only the last two."""
        parts = [each.unflatten(1, (-1, self.head_size)) for each in self.projections(read_TD)]
        return parts if len(parts) > 1 else parts[0].split(self.heads, 1)

    def recall(self, hidden_BD: Tensor, kept: Recalling) -> Tensor:
        q_BHD = self.q(self.norm(hidden_BD)).unflatten(1, (self.heads, -1))
        return hidden_BD + self.o(kept.recall(q_BHD, Scoring(1.0, self.weight_dropout)).flatten(1))


class _T5Layer(nn.Module):
    def __init__(self, block: Any, config: Any, runtime: Runtime) -> None:
        super().__init__()
        self.is_checkpointed, self.setup = False, runtime.setup
        self.offload: CheckpointOffload | None = None
        first, *middle, last = block.layer
        self.own = _Attention(first.layer_norm, first.SelfAttention, config, runtime)
        self.cross = (
            _Attention(middle[0].layer_norm, middle[0].EncDecAttention, config, runtime, True)
            if middle
            else None
        )
        self.norm = _Norm(last.layer_norm, runtime, runtime.residual_dtype)
        dense = last.DenseReluDense
        self.is_gated, self.inner_size = config.is_gated_act, config.d_ff
        in_pieces = runtime.setup.joins_in_pieces
        self.up = Projections(dense.wi_0, dense.wi_1, in_pieces=in_pieces) if self.is_gated else dense.wi
        self.down = dense.wo
        self.activation = config.dense_act_fn
        self.inner_dropout = runtime.residual_dropout(config.dropout_rate)
        self.dropout = runtime.residual_dropout(config.dropout_rate)

    def forward(self, hidden_TD: Tensor, context: T5Context) -> Tensor:
        def compute(hidden_TD: Tensor, is_replaying: bool) -> Tensor:
            hidden_TD = self.own(hidden_TD, context.own)
            if self.cross is not None:
                hidden_TD = self.cross(hidden_TD, context.cross, context.encoded_TD)
            tile, replay = self.setup.feed_forward_tile, partial(self._feed_forward, is_unread=True)
            return in_tiles(
                self._feed_forward, hidden_TD, tile, is_replaying, replay, self.setup.hold_weights
            )

        return (
            checkpointed(compute, hidden_TD, self.offload, self.setup.hold_weights)
            if self.is_checkpointed
            else compute(hidden_TD, False)
        )

    def step(self, hidden_BD: Tensor, own: Recalling, cross: Recalling) -> Tensor:
        """One generated token for each sequence, with the source's keys and values already kept."""
        assert self.cross is not None
        return self._feed_forward(self.cross.recall(self.own(hidden_BD, own), cross), 0)

    def _feed_forward(self, hidden_TD: Tensor, part: int, is_unread: bool = False) -> Tensor:
        mask_TF = self.inner_dropout.mask(torch.Size((len(hidden_TD), self.inner_size)), part)
        normed_TD, hidden_TD = self.norm.beside_stream(hidden_TD)
        up = self.up(normed_TD, part)
        del normed_TD
        if self.setup.recompute_elementwise:
            inner_TF = activate_remakeably(
                self.activation, self.is_gated, up if self.is_gated else [up], mask_TF
            )
        else:
            inner_TF = (activate_gate if self.is_gated else activate)(self.activation, up, mask_TF)
        del up
        down = self.down.replay if is_unread else self.down
        return self.dropout.add_to(hidden_TD, down(inner_TF, part), part)


class _Stack(nn.Module):
    def __init__(self, stack: Any, config: Any, runtime: Runtime) -> None:
        super().__init__()
        self.runtime, self.config, self.is_decoder = runtime, config, stack.is_decoder
        attention = stack.block[0].layer[0].SelfAttention
        self.bias_table, self._bucket_of = (
            attention.relative_attention_bias,
            attention._relative_position_bucket,
        )
        self.blocks = nn.ModuleList(_T5Layer(block, config, runtime) for block in stack.block)
        self.norm = _Norm(stack.final_layer_norm, runtime, runtime.dtype)
        self.first_dropout = runtime.residual_dropout(config.dropout_rate)
        self.last_dropout = runtime.dropout(config.dropout_rate)

    def forward(
        self,
        hidden_TD: Tensor,
        lengths: Lengths,
        cross: Pattern | None = None,
        encoded_TD: Tensor | None = None,
    ) -> Tensor:
        own = self.runtime.patterns.biased(
            lengths, self.by_distance(int(lengths.max())), causal=self.is_decoder
        )
        hidden_TD = self.first_dropout(hidden_TD.to(self.runtime.residual_dtype))
        for block in self.blocks:
            hidden_TD = block(hidden_TD, T5Context(own, cross, encoded_TD))
        return self.last_dropout(self.norm(hidden_TD))

    def by_distance(self, longest: int) -> Tensor:
        """Each head's bias for a key's position less a query's, from 1 - longest upward."""
        buckets_N = self._bucket_of(
            self.runtime.device.arange(1 - longest, longest),
            bidirectional=not self.is_decoder,
            num_buckets=self.config.relative_attention_num_buckets,
            max_distance=self.config.relative_attention_max_distance,
        )
        return self.bias_table(buckets_N).t()


class T5Backbone(Backbone):
    def __init__(self, model: Any, runtime: Runtime, head: Head) -> None:
        super().__init__()
        self.runtime, config, setup = runtime, model.config, runtime.setup
        # For when the model's own forward runs, whose stream may be wider than its head.
        set_attention(model, "eager")
        model.lm_head.forward = head.product
        self.embedding = model.shared
        self.encoder, self.decoder = (
            _Stack(model.encoder, config, runtime),
            _Stack(model.decoder, config, runtime),
        )
        self._output_scale = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else None
        self.start_id: int = decoder_start_id(config)
        offload = CheckpointOffload(runtime.device) if setup.offload_checkpoints else None
        for layer in [*self.encoder.blocks, *self.decoder.blocks][: setup.checkpointed_layers]:
            layer.is_checkpointed, layer.offload = True, offload

    def layers(self) -> list[nn.Module]:
        return [*self.encoder.blocks, *self.decoder.blocks]

    def readers(self) -> list[nn.Module]:
        return [self.encoder.norm, self.decoder.norm]

    def forward(self, batch: Batch) -> torch.Tensor:
        put, previous = self.runtime.device.put, batch.decoder_inputs(self.start_id)
        # A source is encoded once, and the tokens of all its answers look at it as those of one answer do.
        is_first = batch.is_first_answer
        source, asking = batch.source[np.repeat(is_first, batch.source_lengths)], np.flatnonzero(is_first)
        readers = np.add.reduceat(batch.lengths, asking)
        return self._states(
            put(source), batch.source_lengths[is_first], put(previous), batch.lengths, readers
        )

    def framed(self, batch: FramedBatch) -> Tensor:
        assert batch.source_T is not None and batch.source_lengths is not None
        hidden_TD = self._states(
            batch.source_T, batch.source_lengths, batch.tokens_T, batch.lengths, batch.lengths
        )
        return hidden_TD.index_select(0, batch.wanted_N)

    def _states(
        self,
        source_T: Tensor,
        source_lengths: Lengths,
        previous_T: Tensor,
        lengths: Lengths,
        readers: Lengths,
    ) -> Tensor:
        encoded_TD = self.encoder(self.embedding(source_T), source_lengths)
        cross = self.runtime.patterns.cross(readers, source_lengths)
        return self.scaled(self.decoder(self.embedding(previous_T), lengths, cross, encoded_TD))

    def scaled(self, hidden_TD: Tensor) -> Tensor:
        """As the head takes it."""
        return hidden_TD * self._output_scale if self._output_scale else hidden_TD


def decoder_start_id(config: Any) -> int:
    """Where a config does not say, T5 starts its decoder with the pad token, and others with a first token."""
    start_id = getattr(config, "decoder_start_token_id", None)
    if start_id is None and config.model_type not in T5_TYPES:
        start_id = getattr(config.get_text_config(decoder=True), "bos_token_id", None)
    return (config.pad_token_id or 0) if start_id is None else start_id
