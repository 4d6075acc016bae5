"""One optimizer step: accumulate gradients over micro-batches, measure them, and update."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from snugtune.data.packing import Batch
from snugtune.models.network import Network
from snugtune.ops.fusing import compiling
from snugtune.ops.kernels.kernel import using_kernels
from snugtune.ops.labels import labelled
from snugtune.step.graphs.passes import FramedPasses
from snugtune.step.optimizer import Optimizer, TorchAdamW


class Step:
    """Never reads a tensor's value. Whoever runs it reads `accumulate`'s result once, and decides the update."""

    def __init__(self, network: Network, parameters: list[nn.Parameter] | None = None) -> None:
        """It updates `parameters`, by default all of the network's that are trained."""
        self.network, setup = network, network.runtime.setup
        parameters = parameters or [each for each in network.parameters() if each.requires_grad]
        # torch's AdamW rounds to the nearest, and so loses most updates to a bf16 adapter.
        is_stock_adamw = (setup.path, setup.optimizer, setup.adapter_storage) == ("stock", "adamw", "fp32")
        self.optimizer = (TorchAdamW if is_stock_adamw else Optimizer)(network, parameters)
        self._lr = 0.0
        # Where micro-batches are padded to frames, for graphs.
        self.framed: FramedPasses | None = None
        if setup.update_in_backward:
            for parameter in self.optimizer.parameters:
                parameter.register_post_accumulate_grad_hook(self._update_now)

    def accumulate(
        self, batches: Sequence[Batch], lr: float, seed: int, loss_scale: float = 1.0, trained: int = 0
    ) -> Tensor:
        """The loss for each trained token, and the norm of its scaled gradient.

        `trained` is the objective's count for the whole step, where these batches are only one process's share of it.
        """
        self._lr, trained = lr, trained or sum(map(self.network.objective.count, batches))
        passes = self.framed.accumulate if self.framed else partial(self._plain_passes, seed=seed)
        loss = passes(batches, loss_scale / trained) / trained
        return torch.stack([loss, self._gradient_norm().to(loss) if self._gradients() else loss * 0])

    def _plain_passes(self, batches: Sequence[Batch], weight: float, seed: int) -> Tensor:
        losses, setup = [], self.network.runtime.setup
        for index, batch in enumerate(batches):
            self.network.runtime.masks.draw(seed + index)
            with compiling(setup.compile), using_kernels(setup.kernels):
                loss = self._backward(
                    batch, 0.0 if batch.is_filler else weight, is_last=index == len(batches) - 1
                )
            losses.append(loss * 0 if batch.is_filler else loss)
        return torch.stack(losses).sum()

    def _backward(self, batch: Batch, weight: float, is_last: bool) -> Tensor:
        loss = self.network(batch)
        (loss * weight).backward()
        return loss.detach()

    def update(self, gradient_factor: float = 1.0) -> None:
        """The factor clips the gradients, and undoes a loss scale."""
        if not (gradients := self._gradients()):
            return
        with labelled("optimizer"):
            if gradient_factor != 1:
                torch._foreach_mul_(gradients, gradient_factor)
            del gradients
            self.optimizer.update(
                [each for each in self.optimizer.parameters if each.grad is not None], self._lr
            )

    def prime(self, with_gradients: bool) -> None:
        """Brings in what only later steps would hold: optimizer state, and an earlier micro-batch's
        gradients. All of it is zeros, and no weight changes."""
        parameters = self.optimizer.parameters
        if self.framed:
            self.framed.begin()
            self.optimizer.update(parameters, lr=0.0)
            return
        is_one_at_a_time = self.network.runtime.setup.update_in_backward
        for group in [[each] for each in parameters] if is_one_at_a_time else [parameters]:
            for parameter in group:
                parameter.grad = torch.zeros_like(parameter)
            self.optimizer.update(group, lr=0.0)
        for parameter in parameters if with_gradients else ():
            parameter.grad = torch.zeros_like(parameter)

    def discard_gradients(self) -> None:
        for parameter in self.optimizer.parameters:
            parameter.grad = None

    def _gradients(self) -> list[Tensor]:
        if self.framed and self.optimizer.parameters[0].grad is not None:
            return self.framed.gradients
        return [each.grad for each in self.optimizer.parameters if each.grad is not None]

    def _gradient_norm(self) -> Tensor:
        with labelled("optimizer"):
            return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(self._gradients())).float())

    def _update_now(self, parameter: Tensor) -> None:
        assert isinstance(parameter, nn.Parameter)
        self.optimizer.update([parameter], self._lr)
