"""GaLore (Zhao et al., 2024): every weight is trained, with optimizer state for a low-rank view of its gradient."""

import torch
from torch import Tensor

from snugtune.ops.labels import labelled
from snugtune.step.rules import Rule, State

# The paper's settings.
STEPS_BETWEEN_SVDS = 200
_SCALE = 0.25


class Galore:
    def __init__(self, inner: Rule, rank: int) -> None:
        self._inner, self._rank = inner, rank

    def update(
        self, values: list[Tensor], grads: list[Tensor], states: list[State], lr: float, decay: float
    ) -> None:
        for value, grad, state in zip(values, grads, states, strict=True):
            # The basis spans the shorter side.
            if value.shape[0] > value.shape[1]:
                value, grad = value.t(), grad.t()
            state["step"] = state.get("step", 0) + 1
            if state["step"] % STEPS_BETWEEN_SVDS == 1:
                with labelled("projection"):
                    basis = torch.linalg.svd(grad, full_matrices=False).U[:, : self._rank]
                    # Laid out as a checkpoint gives it back, so that a resumed run rounds alike.
                    state["basis"] = basis.clone(memory_format=torch.contiguous_format)
                    del basis
            small_grad = state["basis"].t() @ grad
            change = torch.zeros_like(small_grad)
            self._inner.update([change], [small_grad], [state.setdefault("inner", {})], lr, 0.0)
            value.addmm_(state["basis"], change, beta=1 - lr * decay, alpha=_SCALE)
