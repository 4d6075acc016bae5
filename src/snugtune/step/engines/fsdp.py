"""PyTorch's FSDP2: each process holds some rows of every weight, and a layer is gathered while it runs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from snugtune.data.packing import Batch
from snugtune.models.network import Network
from snugtune.ops.device import Device
from snugtune.spec.job import Job
from snugtune.spec.setup import Setup
from snugtune.step.engines.engine import Engine
from snugtune.step.engines.group import Group


class Fsdp(Engine):
    """The optimizer gets plain tensors that share their memory with this process's shards."""

    def __init__(self, network: Network, group: Group) -> None:
        trained: list[Any] = [each for each in network.parameters() if each.requires_grad]
        self._shards: dict[Any, nn.Parameter] = {
            each: nn.Parameter(each.detach().to_local()) for each in trained
        }
        super().__init__(network, group, list(self._shards.values()))

    @staticmethod
    def sharder(job: Job, setup: Setup, device: Device) -> Callable[[nn.Module], object]:
        kind = device.torch.type
        offload = CPUOffloadPolicy(pin_memory=kind == "cuda") if setup.offload_parameters else OffloadPolicy()
        return partial(fully_shard, mesh=init_device_mesh(kind, (setup.processes,)), offload_policy=offload)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with super().evaluating():
            yield
        # The embedding and the head stay gathered for a backward pass, and none follows.
        self.network.reshard()  # type: ignore[operator]

    def whole(self, parameter: Any) -> Tensor:
        return self._gathered(parameter, parameter.detach().to_local())

    def _backward(self, batch: Batch, weight: float, is_last: bool) -> Tensor:
        # FSDP takes the mean over processes of what is already each one's share.
        loss = super()._backward(batch, weight * self.group.size, is_last)
        for parameter in self._shards if is_last else ():
            if parameter.grad is not None:
                self._updated(parameter).grad, parameter.grad = parameter.grad.to_local(), None
        return loss

    def _measure(
        self, batches: Sequence[Batch], trained: int, lr: float, seed: int, scale: float
    ) -> list[float]:
        loss, own_norm = super()._measure(batches, trained, lr, seed, scale)
        return [loss, math.sqrt(self.group.sum(own_norm * own_norm)[0])]

    def _updated(self, parameter: Any) -> Tensor:
        # FSDP may move a shard when it first runs, to pad or to pin it.
        self._shards[parameter].data = parameter.detach().to_local()
        return self._shards[parameter]

    def _own_part(self, whole: Tensor) -> Tensor:
        rows = -(-len(whole) // self.group.size)
        return whole[rows * self.group.rank :][:rows]

    def _whole_state(self, parameter: Tensor, value: Any) -> Tensor:
        return self._gathered(parameter, value) if value.dim() else value

    def _gathered(self, like: Any, part: Tensor) -> Tensor:
        part = part.to(self.network.runtime.device.torch)
        with torch.no_grad():
            spread = DTensor.from_local(
                part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
            )
            return spread.full_tensor()
