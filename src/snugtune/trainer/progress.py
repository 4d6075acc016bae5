"""Telling how far training has come, after each step and inside a long one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from snugtune.data.packing import Batch
from snugtune.machine.budget import Budget
from snugtune.models.network import Network
from snugtune.spec.results import Emit
from snugtune.step.engines.group import Group
from snugtune.trainer.state import RunState

_SECONDS_BETWEEN_REPORTS = 0.25
# A layer's backward pass, with any recomputation, against its forward pass.
_BACKWARD_WEIGHT = 1.5


class Progress:
    def __init__(self, emit: Emit, budget: Budget, state: RunState, group: Group) -> None:
        self._emit, self._budget, self._state, self._group = emit, budget, state, group
        self._started = self._reported = time.perf_counter()
        self._tokens, self._tokens_per_layer = float(state.tokens), 0.0

    def step_done(self, **figures: Any) -> None:
        self._tokens, self._state.seconds = self._state.tokens, time.perf_counter() - self._started
        self._report("step", **figures)

    @contextmanager
    def following(self, network: Network) -> Iterator[None]:
        """Counts each layer that a micro-batch passes, in either direction."""
        # Most of a GRPO step is sampling, of which nobody knows how much is left.
        layers = network.layers() if network.runtime.job.objective != "grpo" else []

        def start(_: Network, inputs: tuple[Batch]) -> None:
            # A pair's prompt counts once, and every process gets about as many tokens.
            batch = inputs[0]
            prompts = (batch.token_count - batch.trained_count) * batch.is_first_answer.mean()
            tokens = (batch.trained_count + prompts) * self._group.size * network.training
            self._tokens_per_layer = tokens / max(1, len(layers)) / (1 + _BACKWARD_WEIGHT)

        def passed(_layer: Any, _inputs: Any, output: Any) -> None:
            self._advance(1 if network.training else 0)
            hidden = output[0] if isinstance(output, tuple) else output
            if isinstance(hidden, Tensor) and hidden.requires_grad:
                hidden.register_hook(lambda _: self._advance(_BACKWARD_WEIGHT))

        hooks = [
            network.register_forward_pre_hook(start),
            *(layer.register_forward_hook(passed) for layer in layers),
        ]
        self._reported = time.perf_counter()
        self._started = self._reported - self._state.seconds
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def _advance(self, weight: float) -> None:
        self._group.pulse += 1
        self._tokens += weight * self._tokens_per_layer
        if time.perf_counter() - self._reported > _SECONDS_BETWEEN_REPORTS:
            self._report("progress")

    def _report(self, kind: str, **figures: Any) -> None:
        self._reported = time.perf_counter()
        seconds, memory = self._reported - self._started, self._budget.used_bytes()
        self._emit(
            kind,
            step=self._state.steps,
            steps=sizes[max(sizes)] if len(sizes := self._state.resized) > 1 else None,
            tokens=int(self._tokens),
            train_seconds=seconds,
            memory_bytes=memory,
            **figures,
        )
