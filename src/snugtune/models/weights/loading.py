"""Giving a skeleton its weights, one tensor at a time, in the form and the place that the setup asks for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugtune.models.source import ModelSource
from snugtune.models.weights.checkpoint import Checkpoint
from snugtune.models.weights.named import StoredWeights
from snugtune.models.weights.precision import TensorDtypes
from snugtune.models.weights.quantizing import Frozen, Quantizer
from snugtune.models.weights.streaming import Streamer, detach_weight, read_in_range
from snugtune.ops.device import TORCH_DTYPES, Device
from snugtune.ops.experts.stack import Stack
from snugtune.ops.formats import PartSpec, Plain, Shape, bitsandbytes
from snugtune.ops.linear import Linear
from snugtune.spec.setup import Setup

Fill = Callable[[Sequence[Tensor]], None]
# Groups of linear layers, by their names in the model, whose weights lie end to end in one block.
Joined = Sequence[Sequence[str]]


# For each transformer layer, what can be quantized or streamed, by the name of its weight.
Movable = list[dict[str, Linear | Stack]]


class Loader:
    """With no checkpoint, tensors get their shapes and dtypes but no values, which is all that a trace needs."""

    def __init__(
        self, source: ModelSource, setup: Setup, device: Device, checkpoint: Checkpoint | None
    ) -> None:
        self._source, self._setup, self._device = source, setup, device
        # Not inside a step, where its tables could become fake tensors. A trace on "meta" needs none of it.
        if setup.quantize in ("nf4", "fp4") and (not device.is_traced or setup.path == "stock"):
            bitsandbytes(setup.quantize.upper())
        self._stored = StoredWeights(source, checkpoint) if checkpoint else None
        self.quantizer = Quantizer(source, setup.quantize, self._stored)
        self._storage = TORCH_DTYPES[setup.storage]
        # Weights that will be sharded stay on "meta" until `materialize`, so that no process holds them all.
        self._first_home = Device("meta") if setup.shards_weights else device
        self._waiting: dict[Tensor, tuple[list[nn.Parameter], Fill]] = {}
        # Tensors that hold weights without being parameters, for a trace to count.
        self.on_device: list[Tensor] = []
        self.on_host: list[Tensor] = []
        self.streamed_bytes = 0

    def settle_head(self, model: Any) -> None:
        """A config does not always tell whether the head is the embedding. The files do."""
        if self._stored is not None:
            self._stored.settle_ties(model)

    def load(self, model: Any, layers: Movable, joined: Joined = ()) -> None:
        self._load_frozen(layers)
        self._load_parameters(model, joined)
        self._load_buffers(model)

    def _load_frozen(self, layers: Movable) -> None:
        streamed = self._to_stream(layers)
        if streamed:
            streamer = Streamer(self._setup, self._device, self.quantizer, self._stored is not None)
            streamer.stream(
                [[(self._streamed(*each), each[1]) for each in layer.items()] for layer in streamed]
            )
            self.on_device += streamer.on_device
            self.on_host += streamer.on_host
            self.streamed_bytes = streamer.size
        gone = {name for layer in streamed for name in layer}
        for name, holder in (each for layer in layers for each in layer.items() if each[0] not in gone):
            if frozen := self.quantizer.frozen(name, tuple(holder.weight.shape), holder.transposed):
                self._keep_quantized(frozen, holder)

    def _to_stream(self, layers: Movable) -> Movable:
        """Of the layers that have something to stream, the same share as of all."""
        count = self._setup.streamed_layers
        if not (count and self._setup.stream_experts_only):
            able = layers
        else:
            stacks = (
                {name: each for name, each in layer.items() if isinstance(each, Stack)} for layer in layers
            )
            able = [dict[str, Linear | Stack](each) for each in stacks if each]
            count = -(-count * len(able) // len(layers))
        # Spread out, so that resident layers give the transfers time.
        return [able[index] for index in sorted({number * len(able) // count for number in range(count)})]

    def materialize(self, module: nn.Module) -> None:
        """Gives the module's waiting parameters their values, in place."""
        for first in [each for each in module.parameters() if each in self._waiting]:
            parameters, fill = self._waiting.pop(first)
            tensors = [self._device.empty(tuple(each.shape), each.dtype) for each in parameters]
            fill(tensors)
            for parameter, tensor in zip(parameters, tensors, strict=True):
                torch.utils.swap_tensors(parameter, nn.Parameter(tensor, parameter.requires_grad))

    def _parameters(self, specs: list[PartSpec], fill: Fill) -> list[nn.Parameter]:
        made = [nn.Parameter(self._first_home.empty(*spec), requires_grad=False) for spec in specs]
        if self._setup.shards_weights:
            self._waiting[made[0]] = made, fill
        else:
            fill(made)
        return made

    def _streamed(self, name: str, holder: Linear | Stack) -> Frozen:
        shape = tuple(holder.weight.shape)
        if quantized := self.quantizer.frozen(name, shape, holder.transposed):
            return quantized
        dtype = self._storage if self._setup.stream_from == "ram" else self._dtype_on_disk(name, shape)
        return Frozen(name, shape, holder.transposed, Plain(dtype))

    def _dtype_on_disk(self, name: str, shape: Shape) -> torch.dtype:
        if self._stored is None:
            return TORCH_DTYPES[self._source.saved_dtype]
        stored = self._stored.get([name], shape)
        # One that is widened or converted passes through a copy anyway.
        return stored.dtype if stored.make is None else self._storage

    def _keep_quantized(self, frozen: Frozen, holder: Linear | Stack) -> None:
        def fill(parts: Sequence[Tensor]) -> None:
            if self._stored is not None:
                self.quantizer.fill(frozen, parts, self._device)

        packed = holder.packed = nn.ParameterList()
        packed.extend(self._parameters(frozen.format.parts(frozen.shape), fill))
        detach_weight(frozen, holder, lambda: list(packed), self._device, self._storage)

    def head_rows(self, model: Any, rows: range) -> Tensor:
        """Also of a head that waits to be sharded."""
        weight = model.get_output_embeddings().weight
        if weight.is_meta and self._stored is not None:
            return self._stored.head(model).rows(rows)
        return weight.detach()[rows.start : rows.stop : rows.step]

    def _load_parameters(
        self, model: Any, joined: Joined, is_due: Callable[[str, nn.Parameter], bool] | None = None
    ) -> None:
        owners: dict[nn.Parameter, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if ".packed." not in name:
                owners.setdefault(parameter, []).append(name)
        due = {each: names for each, names in owners.items() if not is_due or is_due(names[0], each)}
        places = self._end_to_end({names[0]: parameter for parameter, names in due.items()}, joined)
        dtypes = TensorDtypes(self._source, model, self._storage, self._setup.shards_weights)
        for parameter, names in due.items():
            if names[0] in places:
                self._read_tied(names, [loaded := nn.Parameter(places[names[0]], requires_grad=False)])
            else:
                spec = tuple(parameter.shape), dtypes.of_parameter(names[0], parameter)
                (loaded,) = self._parameters([spec], partial(self._read_tied, names))
            for name in names:
                _put(model, name, loaded)

    def _load_buffers(self, model: Any) -> None:
        """Those that are saved with a model. The others only get their dtypes."""
        dtypes = TensorDtypes(self._source, model, self._storage, is_uniform=False)
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            # An empty one stands for a weight that is kept elsewhere.
            if not buffer.numel():
                continue
            dtype = dtypes.of_buffer(name, buffer)
            if self._stored is not None and name in self._stored.names:
                _put(model, name, loaded := self._device.empty(tuple(buffer.shape), dtype))
                self._stored.get([name], tuple(buffer.shape)).read_into(loaded)
            elif dtype != buffer.dtype:
                _put(model, name, buffer.to(dtype))

    def _end_to_end(self, parameters: dict[str, nn.Parameter], joined: Joined) -> dict[str, Tensor]:
        """Room for the weights that are multiplied as one. A streamed or quantized group needs none."""
        places: dict[str, Tensor] = {}
        for group in () if self._setup.shards_weights else joined:
            names = [f"{member}.weight" for member in group]
            if all(name in parameters for name in names):
                heights = [len(parameters[name]) for name in names]
                block = self._device.empty((sum(heights), parameters[names[0]].shape[1]), self._storage)
                places.update(zip(names, block.split(heights), strict=True))
        return places

    def _read_tied(self, names: list[str], targets: Sequence[Tensor]) -> None:
        if self._stored is not None:
            read_in_range(self._stored.get(names, tuple(targets[0].shape)), targets[0])


def _put(model: Any, name: str, tensor: Tensor) -> None:
    module, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module), attribute, tensor)
