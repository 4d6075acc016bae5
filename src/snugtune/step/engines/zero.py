"""DeepSpeed's ZeRO. It keeps fp32 copies of the trained weights, and scales, clips and updates by itself."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed import utils as states
from torch import Tensor, nn

from snugtune.data.packing import Batch
from snugtune.models.network import Network
from snugtune.ops.device import TORCH_DTYPES, Device
from snugtune.spec.job import Job
from snugtune.spec.setup import Setup
from snugtune.step.engines.engine import Engine, Update
from snugtune.step.engines.group import Fetch, Group
from snugtune.step.engines.zero_config import zero_config
from snugtune.step.optimizer import set_rate
from snugtune.step.rules import BETAS, EPSILON, MOMENTS, AdamW

deepspeed.utils.logger.setLevel(logging.ERROR)
# On a CPU, DeepSpeed would spend a minute compiling this, and only its own launcher turns it on.
# A card has no such code, and there reading this table would probe the compilers for all of DeepSpeed's others.
if deepspeed.get_accelerator().device_name() == "cpu":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class Zero(Engine):
    def __init__(self, network: Network, group: Group) -> None:
        super().__init__(network, group)
        job, setup = network.runtime.job, network.runtime.setup
        if setup.shards_weights:
            _tell_what_to_gather(network)
        self._adamw = torch.optim.AdamW(self.optimizer.torch_groups(), betas=BETAS, eps=EPSILON, fused=True)
        # DeepSpeed casts every parameter to its dtype, and a quantized weight's scales must stay in fp32.
        packed = [(each, each.data) for name, each in network.named_parameters() if ".packed." in name]
        self._engine, *_ = deepspeed.initialize(
            model=network, optimizer=self._adamw, config=zero_config(job, setup)
        )
        for part, values in packed:
            part.data = values
        self._scaler, self._has_stepped = self._engine.optimizer.loss_scaler, False
        # Stage 2 links weights to their state once, when only the first group's would exist.
        for flat in (each for members in self._adamw.param_groups for each in members["params"]):
            AdamW.start(flat, self._adamw.state[flat])

    @staticmethod
    def sharder(job: Job, setup: Setup, device: Device) -> Callable[[nn.Module], object] | None:
        def shard(module: nn.Module) -> None:
            dtype = TORCH_DTYPES[setup.storage]
            # Adapters too are worked with in this dtype.
            for parameter in module.parameters():
                parameter.data = parameter.data.to(dtype)
            config = zero_config(job, setup)
            deepspeed.zero.Init(module, config_dict_or_path=config, dtype=dtype, mem_efficient_linear=False)

        return shard if setup.shards_weights else None

    def take(self, batches: Sequence[Batch], trained: int, lr: float, seed: int) -> Update:
        # The scale is ours, so that it is saved and gives up as with any engine.
        self._scaler.cur_scale, self._scaler.raise_error_at_min_scale = self.scale.value, False
        loss, _ = self._measure(batches, trained, lr, seed, 1.0)
        if not math.isfinite(loss):
            return Update(loss, math.nan, False)
        set_rate(self._adamw, lr)
        self.is_intact = False
        self._engine.step()
        has_overflowed = bool(self._engine.optimizer.overflow)
        self._has_stepped |= not has_overflowed
        norm = math.inf if has_overflowed else float(self._engine.get_global_grad_norm())
        update = Update(loss, norm, has_overflowed and self.scale.back_off())
        if not has_overflowed:
            self.scale.note_good_step()
        self.is_intact = update.is_sound
        return update

    def rehearse(self, batches: Iterable[Batch], accumulates: bool) -> None:
        """Steps that count for nothing, which leave the optimizer's state in place and at zero."""
        for batch in batches:
            self.take([replace(batch, is_filler=True)] * (1 + accumulates), 1, lr=0.0, seed=0)
        self._set_steps(0)
        self.scale.good_steps = 0

    def whole(self, parameter: Tensor) -> Tensor:
        if parameter.requires_grad:
            return states.safe_get_full_fp32_param(parameter)
        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().clone()

    def optimizer_state(self) -> dict[str, Fetch]:
        if not self._has_stepped:
            return {}
        steps = next(iter(self._adamw.state.values()))["step"]
        fetches: dict[str, Fetch] = {}
        for name, parameter in self._trained.items():
            fetches[f"optimizer/{name}/step"] = steps.clone
            for key in MOMENTS:
                fetches[f"optimizer/{name}/{key}"] = partial(
                    states.safe_get_full_optimizer_state, parameter, key
                )
        return fetches

    def restore(self, saved: Iterable[tuple[str, Tensor]]) -> None:
        if not self._has_stepped:
            self.rehearse([Batch.filler(self.network.model.config.is_encoder_decoder)], accumulates=False)
        super().restore(saved)

    def _forward(self, batch: Batch) -> Tensor:
        return self._engine(batch)

    def _backward(self, batch: Batch, weight: float, is_last: bool) -> Tensor:
        loss = self._engine(batch)
        # ZeRO takes the mean over processes of what is already each one's share.
        self._engine.backward(loss * (weight * self.group.size), scale_wrt_gas=False)
        return loss.detach()

    def _gradients(self) -> list[Tensor]:
        return []

    def _own_part(self, whole: Tensor) -> Tensor:
        """Stage 3's. DeepSpeed's own setters fail where the last share is padded."""
        flat, length = whole.flatten(), -(-whole.numel() // self.group.size)
        part = flat[length * self.group.rank :][:length].float()
        return nn.functional.pad(part, (0, length - len(part)))

    def _restore_weight(self, parameter: Tensor, value: Tensor) -> None:
        if self.network.runtime.setup.shards_weights:
            states.safe_set_local_fp32_param(parameter, self._own_part(value))
        else:
            states.safe_set_full_fp32_param(parameter, value)
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
            parameter.copy_(value)

    def _restore_state(self, parameter: Any, path: list[str], value: Tensor) -> None:
        if path == ["step"]:
            self._set_steps(int(value))
        elif self.network.runtime.setup.shards_weights:
            states.safe_set_local_optimizer_state(parameter, self._own_part(value), path[0])
        else:
            states.safe_set_full_optimizer_state(parameter, value, path[0])

    def _set_steps(self, count: int) -> None:
        for state in self._adamw.state.values():
            state["step"].fill_(count)


def _tell_what_to_gather(network: Network) -> None:
    """Stage 3 gathers a module's own weights when it is called, and every process must call alike."""
    for layer in network.layers():
        # As a whole, since the calls inside it follow each process's own count of tiles.
        states.set_z3_leaf_module(layer, True)
        layer.register_forward_pre_hook(_needing_gradient)
    for reader in (network.head, *network.backbone.readers()):
        for parameter in reader.parameters():
            deepspeed.zero.register_external_parameter(reader, parameter)


def _needing_gradient(_layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A leaf's gradients are sent once its input has one, which after a frozen embedding would be at once."""
    return inputs if inputs[0].requires_grad else (inputs[0].detach().requires_grad_(), *inputs[1:])
