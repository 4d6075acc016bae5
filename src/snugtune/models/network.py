"""The root module of a training step: a backbone, the head, and an objective over the two."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugtune.data.packing import Batch
from snugtune.models.balancing import Balancing
from snugtune.models.framed import FramedBatch
from snugtune.models.runtime import Runtime
from snugtune.objectives.choosing import objective_for
from snugtune.objectives.sft import Sft
from snugtune.ops.device import Device
from snugtune.ops.linear import Adapter
from snugtune.ops.loss import Head, NewRows

MAGNITUDE_KEY = "lora_magnitude_vector"


class Backbone(nn.Module):
    """From a batch to the hidden states of the positions that predict its trained tokens."""

    # Whether it can generate a token at a time by itself. Otherwise transformers' `generate` drives its model.
    decodes = True
    # Whether a batch may leave some parameter without a gradient.
    has_idle_parameters = False
    # The first input of an encoder-decoder's decoder, where that is one token for all examples.
    start_id: int | None = None

    def forward(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def framed(self, batch: FramedBatch) -> Tensor:
        """The same at a frame's `wanted_N`, with nothing taken from the host."""
        raise NotImplementedError

    def layers(self) -> list[nn.Module]:
        """The transformer layers, in the order in which they run."""
        raise NotImplementedError

    def readers(self) -> list[nn.Module]:
        """The modules outside the layers that read their children's weights without calling them."""
        return []

    def place(self, devices: Sequence[Device]) -> None:
        """Moves each layer to its device."""
        for layer, device in zip(self.layers(), devices, strict=False):
            layer.to(device.torch)

    @contextmanager
    def own_forward(self, untouched: bool = False) -> Iterator[None]:
        """For calling the transformers model itself. `untouched` leaves only our linear layers and casts in it."""
        yield


class Network(nn.Module):
    def __init__(
        self, model: Any, runtime: Runtime, backbone: Backbone, head: Head, new_rows: NewRows | None
    ) -> None:
        super().__init__()
        self.runtime, self.backbone, self.head, self.new_rows = runtime, backbone, head, new_rows
        self.objective = objective_for(runtime.job)
        self.balancing: Balancing | None = None
        # Not a child, since T5's backbone holds the same weights under layers of its own.
        self._model = (model,)
        # Streamed weights and their buffers, which are no parameters.
        self.weights_on_device: list[Tensor] = []
        self.weights_on_host: list[Tensor] = []
        self.streamed_bytes = 0

    @property
    def model(self) -> Any:
        """The transformers model."""
        return self._model[0]

    def forward(self, batch: Batch | FramedBatch) -> Tensor:
        """The sum of the batch's losses."""
        if isinstance(batch, FramedBatch):
            assert isinstance(self.objective, Sft)
            hidden_ND = self.backbone.framed(batch)
            return self.objective.padded_loss(hidden_ND, self.head, batch.labels_N, batch.counts_N)
        if self.balancing is None or not self.training:
            return self._loss(batch)
        self.balancing.begin()
        return self._loss(batch) + self.balancing.loss(batch, self.runtime.device)

    def _loss(self, batch: Batch) -> Tensor:
        return self.objective.loss(self.backbone(batch), self.head, batch, self.runtime.device)

    def token_losses(self, batch: Batch) -> Tensor:
        """Of each trained token, a chunk of positions at a time and with no gradient."""
        chunk, labels_T = self.runtime.setup.loss_chunk, self.runtime.device.put(batch.labels)
        chunks = zip(self.backbone(batch).split(chunk), labels_T.split(chunk), strict=True)
        return torch.cat(
            [
                functional.cross_entropy(self.head.logits(hidden_CD), labels_C, reduction="none")
                for hidden_CD, labels_C in chunks
            ]
        )

    def layers(self) -> list[nn.Module]:
        return self.backbone.layers()

    def adapters(self) -> dict[str, tuple[Tensor, Tensor]]:
        """LoRA's A and B, by their name in PEFT's file, which for a linear layer is its own."""
        return {
            getattr(module, "key", name.removesuffix(".adapter")): (module.down_RI, module.up_OR)
            for name, module in self.model.named_modules()
            if isinstance(module, Adapter)
        }

    def magnitudes(self) -> dict[str, Tensor]:
        """DoRA's, by their name in PEFT's file."""
        return {
            f"{name.removesuffix('.adapter')}.{MAGNITUDE_KEY}": module.magnitude_O
            for name, module in self.model.named_modules()
            if isinstance(module, Adapter) and module.magnitude_O is not None
        }

    def trained_parameters(self) -> dict[str, Tensor]:
        """By names that are the same on every path and under every engine."""
        if self.runtime.job.method == "lora":
            pairs = self.adapters().items()
            named = {
                f"{name}.lora_{side}": each
                for name, pair in pairs
                for side, each in zip("AB", pair, strict=True)
            } | self.magnitudes()
        else:
            named = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        return named | ({"new_rows": self.new_rows.change_ND} if self.new_rows else {})

    def train(self, mode: bool = True) -> "Network":
        self.model.train(mode)
        return super().train(mode)
