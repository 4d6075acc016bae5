"""What a network holds while it scores or generates: traced, and on the stock path modelled."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from snugtune.data.packing import Batch, Ints, pack
from snugtune.inference.generation.decoding import Decoder
from snugtune.inference.generation.generate import Batching
from snugtune.inference.serving.placement import LayerBytes, Needs
from snugtune.machine.allocator import rounding_factor
from snugtune.models.assemble import assemble
from snugtune.models.network import Network
from snugtune.models.source import ModelSource
from snugtune.models.targets import linear_layers, transformer_layers
from snugtune.ops.device import Device
from snugtune.ops.experts.stack import Stack
from snugtune.ops.linear import Linear
from snugtune.planner.trace.recorder import Recorder
from snugtune.planner.trace.sizes import bytes_of, key_and_value_width
from snugtune.spec.job import Job
from snugtune.spec.setup import DTYPE_BYTES, Setup

# Copies of a step's logits that sorting them, or a beam search, holds at once.
_LOGIT_COPIES = 6
# On the stock path: copies of the logits and of the scores, and activations in widths of the model.
_STOCK_COPIES, _STOCK_WIDTHS = 3, 24


@dataclass(frozen=True)
class Demand:
    """What a network will be asked to do."""

    # The `Corpus.sizes` of the examples whose loss is wanted.
    scored: Ints
    # The lengths of the prompts to answer, and the most new tokens for each.
    prompts: Ints
    limit: int = 0
    beams: int = 1
    samples: bool = False

    @property
    def longest_input(self) -> int:
        return int(max(self.scored[:, 0].max(initial=1), self.prompts.max(initial=1)))

    @property
    def widest_cache(self) -> int:
        return int(self.prompts.max()) + self.limit if len(self.prompts) else 0


class Footprint:
    """Of one model in one precision."""

    def __init__(
        self, source: ModelSource, job: Job, setup: Setup, new_token_ids: tuple[int, ...], is_cuda: bool
    ) -> None:
        self._source, self._job, self._ids, self._is_cuda = source, job, new_token_ids, is_cuda
        network, self._shallow = (
            self._on_meta(source, setup),
            source.shallow,
        )
        model = network.model
        skeleton = source.outline
        self.numbers = sum(each.numel() for each in skeleton.parameters())
        idle = (
            source.experts.numbers * (1 - source.experts.active / source.experts.each_layer)
            if source.experts
            else 0
        )
        # Those that one token passes through.
        self.active_numbers = self.numbers - round(idle)
        self.largest_numbers = max(
            (each.weight.numel() for each in linear_layers(skeleton).values()), default=0
        )
        weights = [*dict.fromkeys((*model.parameters(), *network.parameters())), *network.weights_on_device]
        self.weight_bytes = bytes_of(weights)
        # Joined projections share one block.
        blocks = dict.fromkeys(each.untyped_storage() for each in weights)
        rounding = rounding_factor([each.nbytes() for each in blocks]) if is_cuda else 1
        self._held_bytes = round(rounding * self.weight_bytes)
        self._layers = []
        for layer in transformer_layers(model).values() if setup.path != "stock" else ():
            linears = [each for each in layer.modules() if isinstance(each, Linear | Stack)]
            plain = [each.weight for each in linears if each.plain_weight is not None]
            packed = bytes_of([part for each in linears for part in each.packed or ()])
            # From disk, a weight comes as it was saved.
            width = max(DTYPE_BYTES[source.saved_dtype], DTYPE_BYTES[setup.storage])
            others = bytes_of(layer.parameters()) - bytes_of(plain) - packed
            streamed = sum(_buffer_bytes(each, width, setup) for each in linears)
            resident = packed + bytes_of(plain)
            self._layers.append(LayerBytes(int(rounding * resident), streamed, int(rounding * others)))
        self._caching = len(source.layer_kinds[-1]) if source.is_seq2seq else source.layer_count
        self._cached_bytes = key_and_value_width(network) * DTYPE_BYTES[setup.dtype]

    @property
    def cache_bytes_per_token(self) -> int:
        return max(1, self._caching * self._cached_bytes)

    def needs(self, demand: Demand, setup: Setup, batching: Batching) -> Needs:
        groups = list(batching.groups(demand.prompts, demand.limit, demand.beams))
        rows = demand.beams * max(map(len, groups), default=0)
        widths = (len(group) * (int(demand.prompts[group[0]]) + demand.limit) for group in groups)
        cache = demand.beams * max(widths, default=0) * self._cached_bytes
        if self._is_cuda:
            cache = round(cache * rounding_factor([cache // 2] * 2 * self._caching))
        vocabulary = self._source.facts.vocab_size
        # Rows that change places are copied, one layer's keys or values at a time.
        choosing = cache // 2 + rows * vocabulary * 4 * (
            _LOGIT_COPIES if demand.samples or demand.beams > 1 else 1
        )
        if setup.path == "stock":
            return Needs(
                (), self._held_bytes + self._caching * cache, self._stock_passing(demand, groups) + choosing
            )
        first = len(self._layers) - self._caching
        layers = [
            each._replace(fixed=each.fixed + cache * (at >= first)) for at, each in enumerate(self._layers)
        ]
        outside = self._held_bytes - sum(each.resident + each.fixed for each in self._layers)
        network = self._on_meta(self._shallow, setup)
        # Layers that are cast or streamed from other files' dtype bring a copy of a weight, which the trace has.
        is_cast = self._source.saved_dtype != setup.dtype == setup.storage
        try:
            passing = passing_bytes(network, demand, groups if network.backbone.decodes else [])
            if groups and not network.backbone.decodes:
                passing = max(passing, self._generating_bytes(network, demand, groups))
        except Exception:
            # The model's code, or its own cache, needs values.
            passing = self._stock_passing(demand, groups)
        passing += is_cast * self.largest_numbers * DTYPE_BYTES[setup.dtype]
        return Needs(layers, outside, passing + choosing)

    def _on_meta(self, source: ModelSource, setup: Setup) -> Network:
        return assemble(source, self._job, setup, Device("meta"), None, self._ids).eval()

    def _generating_bytes(self, network: Network, demand: Demand, groups: list[Ints]) -> int:
        """Under transformers' `generate`: reading the prompts, and the state that a hybrid keeps for each row."""
        shapes = {
            (len(each) * demand.beams, int(demand.prompts[each[0]]))
            for each in (groups[0], max(groups, key=len))
        }
        reading = max(_reading_bytes(network, *shape).max() for shape in shapes)
        state = _reading_bytes(network, max(shapes)[0], 2)[-1]
        return int(reading + state * len(self._layers) / len(network.layers()))

    def _stock_passing(self, demand: Demand, groups: list[Ints]) -> int:
        config = self._source.text_config
        heads, width = getattr(config, "num_attention_heads", 1), getattr(config, "hidden_size", 1024)

        def forward(rows: int, length: int, logits: int) -> int:
            wide = length * length * heads + logits * self._source.facts.vocab_size
            return 4 * rows * (_STOCK_COPIES * wide + _STOCK_WIDTHS * width * length)

        longest = int(demand.scored[:, 0].max(initial=0))
        reading = (forward(len(group) * demand.beams, int(demand.prompts[group[0]]), 1) for group in groups)
        return max(forward(1, longest, longest), *reading, 0)


def _buffer_bytes(holder: Linear | Stack, width: int, setup: Setup) -> int:
    """Its room in a buffer that it is streamed through."""
    size = bytes_of(holder.packed) if holder.packed else width * holder.weight.numel()
    return size // holder.count if isinstance(holder, Stack) and setup.streams_by_expert else size


def passing_bytes(network: Network, demand: Demand, groups: list[Ints]) -> int:
    """The peak of all but weights and caches, at the fullest micro-batches and those of the longest inputs."""
    device, tokens = network.runtime.device, network.runtime.setup.micro_batch_tokens
    recorder, pads = Recorder(device.is_traced), network.runtime.setup.pads
    batches = (
        [demand.scored[each] for each in pack(demand.scored, tokens, padded=pads)]
        if len(demand.scored)
        else []
    )
    measures = [
        lambda sizes: sizes[:, 0].sum(),
        lambda sizes: sizes[:, 2].sum(),
        lambda sizes: sizes[:, 0].max(),
    ]
    worst = {id(each): each for each in (max(batches, key=measure) for measure in measures if batches)}
    with torch.no_grad(), recorder:
        for sizes in worst.values():
            network.token_losses(Batch.of_sizes(sizes))
        for group in (
            {id(each): each for each in (groups[0], max(groups, key=len))}.values() if groups else ()
        ):
            rows = len(group) * demand.beams
            decoder = Decoder.of(network, [device] * len(network.layers()), rows, max(2, demand.limit))
            decoder.start([np.zeros(length, np.int64) for length in demand.prompts[group]])
            if demand.beams > 1:
                decoder.keep([0] * rows)
            decoder.advance([0] * rows)
            recorder.claim((each for cache in decoder.caches for each in cache.tensors), "cache")
    return int(_held_bytes(recorder).max())


@torch.no_grad()
def _reading_bytes(network: Network, rows: int, length: int) -> Ints:
    """What is held over time while the model's own forward fills its cache, which is still there at the end."""
    model, ids = network.model, network.runtime.device.empty((rows, length), torch.int64)
    inputs: dict[str, Any] = {"decoder_input_ids": ids[:, :1]} if model.config.is_encoder_decoder else {}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = 1
    with network.backbone.own_forward(), Recorder(is_meta=True) as recorder:
        output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=True, **inputs)
        output["logits"] = ids
        return _held_bytes(recorder)


def _held_bytes(recorder: Recorder) -> Ints:
    counted = [
        0 if part == "cache" else size for size, part in zip(recorder.sizes, recorder.parts, strict=True)
    ]
    return np.cumsum([0, *(counted[event] if event >= 0 else -counted[~event] for event in recorder.events)])
