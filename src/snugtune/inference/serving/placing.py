"""Loading a model whose layers are shared out among devices, with those that fit on none streamed."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from snugtune.models.source import ModelSource
from snugtune.models.targets import transformer_layers
from snugtune.models.weights.checkpoint import Checkpoint
from snugtune.models.weights.loading import Joined, Loader, Movable
from snugtune.ops.device import Device
from snugtune.spec.setup import Setup


@dataclass(frozen=True)
class Placement:
    """In the order in which layers run. The first device also has the embedding and the head."""

    # They come first, since an encoder runs only once for a whole answer, and they visit the first device.
    streamed: int
    # Then so many on each device.
    resident: tuple[int, ...]

    def of_layers(self, devices: Sequence[Device]) -> list[Device]:
        counts = zip(devices, self.resident, strict=True)
        return [devices[0]] * self.streamed + [device for device, count in counts for _ in range(count)]


class PlacedLoader(Loader):
    def __init__(
        self,
        source: ModelSource,
        setup: Setup,
        devices: Sequence[Device],
        checkpoint: Checkpoint,
        placement: Placement,
    ) -> None:
        super().__init__(
            source,
            setup.model_copy(update={"streamed_layers": 0, "stream_experts_only": False}),
            devices[0],
            checkpoint,
        )
        self._devices, self._placement = devices, placement

    def load(self, model: Any, layers: Movable, joined: Joined = ()) -> None:
        modules, streamed = list(transformer_layers(model).items()), self._placement.streamed
        groups = [(self._devices[0], streamed, streamed)]
        groups += [(*each, 0) for each in zip(self._devices, self._placement.resident, strict=True)]
        start = 0
        for device, count, streamed_layers in groups:
            span, start = slice(start, start + count), start + count
            loader = copy.copy(self)
            loader._setup = self._setup.model_copy(update={"streamed_layers": streamed_layers})
            loader._device = loader._first_home = device
            loader._load_frozen(layers[span])
            loader._load_parameters(model, joined, partial(_is_due, _names_in(modules[span])))
        self._load_parameters(model, joined, lambda _, parameter: parameter.is_meta)
        self._load_buffers(model)


def _names_in(layers: list[tuple[str, nn.Module]]) -> set[str]:
    # T5 keeps the position bias of a whole stack in its first layer.
    return {
        name
        for prefix, layer in layers
        for name, module in layer.named_modules(prefix=prefix)
        if type(module) is not nn.Embedding
    }


def _is_due(owners: set[str], name: str, parameter: nn.Parameter) -> bool:
    return parameter.is_meta and name.rpartition(".")[0] in owners
