"""Keeping checkpointed layers' inputs in host RAM between forward and backward."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugtune.ops.device import Device, Wait


@dataclass
class _Parked:
    host: Tensor
    earlier: "_Parked | None"
    depth: int
    # The device's copy, for as long as it is on its way out or back.
    moving: tuple[Tensor, Wait] | None

    def arrive(self) -> Tensor:
        assert self.moving is not None
        (tensor, wait), self.moving = self.moving, None
        wait()
        return tensor


class CheckpointOffload:
    """Each input leaves while its layer runs, and returns while the layer after it runs backward."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._latest: _Parked | None = None
        # The most numbers that each place in the chain has held.
        self._most: dict[int, int] = {}

    def saving(self, layer_input: Tensor) -> torch.autograd.graph.saved_tensors_hooks:
        # Autograd keeps these hooks, so they must not keep the tensor.
        wanted = id(layer_input)
        return torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: self._park(tensor) if id(tensor) == wanted else tensor, self._restore
        )

    def _park(self, tensor: Tensor) -> _Parked:
        if self._latest is not None:
            self._latest.arrive()
        tensor, depth = tensor.detach(), self._latest.depth + 1 if self._latest else 0
        # Freed pinned memory serves only requests of a like size, so a smaller batch would pin a second set.
        most = self._most[depth] = max(self._most.get(depth, 0), tensor.numel())
        host = self._device.host_empty((most,), tensor.dtype)[: tensor.numel()].view(tensor.shape)
        self._latest = _Parked(host, self._latest, depth, (tensor, self._device.start_copy(host, tensor)))
        return self._latest

    def _restore(self, saved: Any) -> Tensor:
        if not isinstance(saved, _Parked):
            return saved
        self._latest = None
        for parked in (saved, saved.earlier):
            if parked is not None and parked.moving is None:
                tensor = self._device.empty(tuple(parked.host.shape), parked.host.dtype)
                parked.moving = tensor, self._device.start_copy(tensor, parked.host)
        return saved.arrive()
