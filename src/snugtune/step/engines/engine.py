"""What the training loop asks of an engine, and the engine of one process on one device."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snugtune.data.packing import Batch, Floats
from snugtune.models.network import Network
from snugtune.models.towers import present_names
from snugtune.objectives.likelihood import Likelihood
from snugtune.ops.device import Device
from snugtune.ops.kernels.kernel import using_kernels
from snugtune.spec.job import Job
from snugtune.spec.setup import Setup
from snugtune.step.engines.group import Fetch, Group
from snugtune.step.recipe import LossScale, clipping_factor
from snugtune.step.step import Step


class Update(NamedTuple):
    """Of a whole step, and the same on every process."""

    loss: float
    gradient_norm: float
    # Its fp16 gradients overflowed, and the next step will scale them less.
    is_skipped: bool

    @property
    def is_sound(self) -> bool:
        return math.isfinite(self.loss) and (self.is_skipped or math.isfinite(self.gradient_norm))


class Engine(Step):
    """Every process must make the same calls in the same order, with as many batches.

    Its state has one form, whichever engine wrote it: whole tensors, under "weights/NAME" and
    "optimizer/NAME/KEY".
    """

    def __init__(self, network: Network, group: Group, parameters: list[nn.Parameter] | None = None) -> None:
        super().__init__(network, parameters)
        self.group, self.scale = group, LossScale(network.runtime.setup.dtype == "fp16")
        self._trained = network.trained_parameters()
        # False while an update is half made.
        self.is_intact = True

    @staticmethod
    def sharder(job: Job, setup: Setup, device: Device) -> Callable[[nn.Module], object] | None:
        """What `assemble` must do with each layer that it loads."""
        return None

    def take(self, batches: Sequence[Batch], trained: int, lr: float, seed: int) -> Update:
        """One optimizer step. An unsound one changes nothing, unless weights are updated during backward."""
        runtime, scale = self.network.runtime, self.scale.value
        self.is_intact = not runtime.setup.update_in_backward
        loss, scaled_norm = self._measure(batches, trained, lr, seed, scale)
        norm = scaled_norm / scale
        update = Update(loss, norm, math.isfinite(loss) and not math.isfinite(norm) and self.scale.back_off())
        if update.is_skipped or not update.is_sound:
            self.discard_gradients()
            return update
        self.is_intact = False
        # Every process's copy of a weight must round alike.
        torch.manual_seed(seed + 1)
        self.update(clipping_factor(runtime.job, norm) / scale)
        self.scale.note_good_step()
        self.is_intact = True
        return update

    def rehearse(self, batches: Iterable[Batch], accumulates: bool) -> None:
        """Meets these batches with optimizer state in place, and changes no weight."""
        for batch in batches:
            self.prime(with_gradients=accumulates)
            # With a learning rate of zero, an update during backward changes nothing.
            self.accumulate([batch], lr=0.0, seed=0, loss_scale=0.0)
            self.discard_gradients()
        self.optimizer.states.clear()

    def summed_loss(self, batches: Iterable[Batch]) -> float:
        """Over all processes' batches, with no dropout and no gradient."""
        with self.evaluating():
            total = sum(self._forward(batch).item() * (not batch.is_filler) for batch in batches)
        return self.group.sum(total)[0]

    def log_probabilities(self, batches: Iterable[Batch]) -> list[Floats]:
        """Of each trained token of this process's batches."""
        objective, self.network.objective = self.network.objective, Likelihood()
        try:
            with self.evaluating():
                return [self._forward(batch).cpu().numpy().astype(float) for batch in batches]
        finally:
            self.network.objective = objective

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.network.eval()
        try:
            with torch.no_grad(), using_kernels(self.network.runtime.setup.kernels):
                yield
        finally:
            self.network.train()

    def whole(self, parameter: Tensor) -> Tensor:
        return parameter.detach()

    def weights(self) -> dict[str, Fetch]:
        return {f"weights/{name}": partial(self.whole, each) for name, each in self._trained.items()}

    def optimizer_state(self) -> dict[str, Fetch]:
        return {
            f"optimizer/{name}/{key}": partial(self._whole_state, parameter, value)
            for name, parameter in self._trained.items()
            for key, value in _flattened(self.optimizer.states.get(self._updated(parameter), {}))
        }

    @torch.no_grad()
    def restore(self, saved: Iterable[tuple[str, Tensor]]) -> None:
        present = present_names(self.network.model)
        for key, value in saved:
            self.group.pulse += 1
            kind, saved_name, *path = key.split("/")
            if (name := present(saved_name)) is None:
                continue
            if kind == "weights":
                self._restore_weight(self._trained[name], value)
            else:
                self._restore_state(self._trained[name], path, value)

    def _measure(
        self, batches: Sequence[Batch], trained: int, lr: float, seed: int, scale: float
    ) -> list[float]:
        # Dropout differs from one process to the next.
        torch.manual_seed(own_seed := seed + (self.group.rank << 20))
        loss, scaled_norm = self.accumulate(batches, lr, own_seed, scale, trained).tolist()
        return [self.group.sum(loss)[0], scaled_norm]

    def _forward(self, batch: Batch) -> Tensor:
        return self.network(batch)

    def _updated(self, parameter: Tensor) -> Tensor:
        """The tensor that this process's optimizer holds for a parameter."""
        return parameter

    def _own_part(self, whole: Tensor) -> Tensor:
        return whole

    def _whole_state(self, parameter: Tensor, value: Tensor | int) -> Tensor:
        return torch.as_tensor(value)

    def _restore_weight(self, parameter: Tensor, value: Tensor) -> None:
        self._updated(parameter).copy_(self._own_part(value))

    def _restore_state(self, parameter: Tensor, path: list[str], value: Tensor) -> None:
        updated = self._updated(parameter)
        state = self.optimizer.states.setdefault(updated, {})
        for key in path[:-1]:
            state = state.setdefault(int(key) if key.isdigit() else key, {})
        part = self._own_part(value) if value.dim() else value
        state[path[-1]] = int(value) if value.dtype == torch.int64 else part.to(updated.device, copy=True)


def _flattened(state: dict[Any, Any]) -> Iterator[tuple[str, Tensor | int]]:
    for key, value in state.items():
        if isinstance(value, dict):
            yield from ((f"{key}/{inner}", each) for inner, each in _flattened(value))
        else:
            yield str(key), value
