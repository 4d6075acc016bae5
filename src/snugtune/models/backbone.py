"""transformers' own forward as a backbone, with the passes that its traits allow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugtune.data.packing import Batch, Ints, as_rows
from snugtune.models.framed import FramedBatch
from snugtune.models.network import Backbone
from snugtune.models.passes.attaching import Passes
from snugtune.models.passes.attention import patterns_of
from snugtune.models.passes.context import Context, entered
from snugtune.models.runtime import Runtime
from snugtune.models.traits import Stream, Traits
from snugtune.ops.attention.layout import Repeats, places_of, positions_of, without_repeats
from snugtune.ops.device import Device
from snugtune.ops.loss import Head
from snugtune.ops.mixers.segments import Segments
from snugtune.ops.offload import CheckpointOffload

# A stream's tokens end to end, and its examples' lengths.
Streams = dict[Stream, tuple[Ints, Ints]]


class TransformersBackbone(Backbone):
    def __init__(self, model: Any, runtime: Runtime, traits: Traits, head: Head) -> None:
        super().__init__()
        self.model, self.runtime, self.traits = model, runtime, traits
        self.passes = Passes(model, runtime, traits, head)
        self._is_seq2seq = bool(model.config.is_encoder_decoder)
        self.decodes = traits.attends_only and not self._is_seq2seq
        self.has_idle_parameters = traits.has_idle_parameters
        self._pad_id = getattr(model.config.get_text_config(decoder=True), "pad_token_id", None) or 0
        setup = runtime.setup
        offload = CheckpointOffload(runtime.device) if setup.offload_checkpoints else None
        # The first layers, since backward reaches them last, when the others' activations are gone.
        for layer in self.passes.layers[: setup.checkpointed_layers]:
            layer.is_checkpointed, layer.offload = True, offload

    def layers(self) -> list[nn.Module]:
        return [self.model.get_submodule(name) for name in self.traits.streams]

    def place(self, devices: Sequence[Device]) -> None:
        super().place(devices)
        for layer, device in zip(self.passes.layers, devices, strict=False):
            layer.device = None if device.torch == self.runtime.device.torch else device.torch

    @contextmanager
    def own_forward(self, untouched: bool = False) -> Iterator[None]:
        with self.passes.own_forward(untouched):
            yield

    def train(self, mode: bool = True) -> "TransformersBackbone":
        super().train(mode)
        # In training, the wrapper around a text tower may insist on being told which tokens are images.
        for module in self.model.modules():
            if "text_config" in getattr(vars(module).get("config"), "sub_configs", ()):
                module.training = False
        return self

    def forward(self, batch: Batch) -> Tensor:
        if self.traits.layout == "single":
            return torch.cat([self._from_rows(*self._streams(each)) for each in batch.each_alone()])
        streams, predicting_at = self._streams(batch)
        if self.traits.layout == "flat":
            return self._flat(streams, predicting_at, batch.repeats() if self.decodes else 0)
        return self._from_rows(streams, predicting_at)

    def framed(self, batch: FramedBatch) -> Tensor:
        context = Context(patterns_of(self.runtime.patterns, {"target": batch.lengths}))
        context.needed_T = batch.wanted_N
        inputs = {"input_ids": batch.tokens_T[None], "position_ids": batch.positions_T[None]}
        return self._states(context, inputs).index_select(0, batch.wanted_N)

    def run(self, context: Context, wanted: Ints | None, **inputs: Tensor) -> Tensor:
        """The states that reach the head at the `wanted` places, or the logits where its formula is not known."""
        put = self.runtime.device.put
        # Examples that share a prefix may all want its last place.
        context.needed_T = None if wanted is None else put(np.unique(wanted))
        hidden_TD = self._states(context, inputs)
        return hidden_TD if wanted is None else hidden_TD.index_select(0, put(wanted))

    def _states(self, context: Context, inputs: dict[str, Tensor]) -> Tensor:
        with entered(context):
            output = self.model(**inputs, use_cache=False)
        hidden, context.hidden = output.logits if self.traits.head is None else context.hidden, None
        assert hidden is not None
        return hidden.flatten(0, -2)

    def _streams(self, batch: Batch) -> tuple[Streams, Ints]:
        """With the places among the target's tokens that predict a trained one."""
        if self._is_seq2seq:
            target = batch.decoder_inputs(self.traits.start_id), batch.lengths
            return {"source": (batch.source, batch.source_lengths), "target": target}, batch.trained_at
        if not self.traits.is_causal:
            return {"target": (batch.tokens, batch.lengths)}, batch.trained_at - 1
        tokens, lengths, predicting_at = batch.causal_inputs()
        return {"target": (tokens, lengths)}, predicting_at

    def _flat(self, streams: Streams, predicting_at: Ints, shared: Repeats) -> Tensor:
        put, inputs = self.runtime.device.put, {}
        for stream, (tokens, lengths) in streams.items():
            is_kept, prefix = without_repeats(lengths, shared), self._prefix(stream)
            inputs[f"{prefix}input_ids"] = put(tokens[None, is_kept])
            inputs[f"{prefix}position_ids"] = put(positions_of(lengths)[None, is_kept])
        context = self._context({stream: lengths for stream, (_, lengths) in streams.items()}, shared)
        return self.run(context, places_of(streams["target"][1], shared)[predicting_at], **inputs)

    def _from_rows(self, streams: Streams, predicting_at: Ints) -> Tensor:
        put, is_regrouped = self.runtime.device.put, self.traits.layout == "regrouped"
        inputs, lengths, real_tokens = {}, {}, {}
        for stream, (tokens, own_lengths) in streams.items():
            is_real = np.arange(own_lengths.max()) < own_lengths[:, None]
            inputs[f"{self._prefix(stream)}input_ids"] = put(as_rows(tokens, own_lengths, self._pad_id))
            # Our attention is causal here, or gets no padding, so it needs no mask.
            if self.traits.needs is None:
                inputs[f"{self._prefix(stream)}attention_mask"] = put(is_real.astype(np.int64))
            lengths[stream] = own_lengths if is_regrouped else np.full_like(own_lengths, own_lengths.max())
            real_tokens[stream] = np.flatnonzero(is_real)
        context = self._context(lengths)
        if is_regrouped:
            context.real_tokens = {stream: put(places) for stream, places in real_tokens.items()}
        wanted = predicting_at if is_regrouped else real_tokens["target"][predicting_at]
        return self.run(context, wanted, **inputs)

    def _context(self, lengths: dict[Stream, Ints], shared: Repeats = 0) -> Context:
        runtime = self.runtime
        segments = (
            Segments(lengths["target"], runtime.device, runtime.setup.mixer)
            if self.traits.has_mixers
            else None
        )
        return Context(patterns_of(runtime.patterns, lengths, shared), segments)

    def _prefix(self, stream: Stream) -> str:
        return "decoder_" if self._is_seq2seq and stream == "target" else ""
