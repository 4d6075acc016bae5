"""Decoding steps replayed as a CUDA graph, each graph after it has reproduced a plain step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from snugtune.data.packing import Ints
from snugtune.inference.generation.decoding import Decoder
from snugtune.models.runtime import Runtime
from snugtune.ops.graphs import TOLERANCES, GraphError, captured, finding_of, give_back
from snugtune.spec.findings import Finding

# An answer that ends within so many tokens would not repay a capture.
PLAIN_STEPS = 4
# A graph reads this many columns of the caches ahead, and then a wider one is captured.
STEPS_OF_A_GRAPH = 256


@dataclass
class Graphs:
    """For all the batches of one loaded model."""

    stream: torch.cuda.Stream = field(default_factory=torch.cuda.Stream)
    # Why they are no longer tried.
    failure: Finding | None = None


class Replaying:
    """Around a decoder whose layers are all on one card. A step's logits last only until the next step."""

    def __init__(self, decoder: Decoder, runtime: Runtime, graphs: Graphs) -> None:
        self._decoder, self._runtime, self._graphs = decoder, runtime, graphs
        self._replay: Callable[[], None] | None = None
        # What the graph reads and writes.
        self._inputs_4B = self._logits_BV = torch.empty(0)
        self._rows = self._columns = 0

    def start(self, prompts: Sequence[Ints]) -> Tensor:
        return self._decoder.start(prompts)

    def keep(self, rows: Sequence[int]) -> None:
        self._decoder.keep(rows)

    def advance(self, tokens: Sequence[int]) -> Tensor:
        decoder = self._decoder
        if self._replay and len(tokens) <= self._rows and decoder.column < self._columns:
            self._runtime.device.write(self._inputs_4B, decoder.fixed_inputs(tokens, self._rows))
            self._replay()
            decoder.steps += 1
            return self._logits_BV[: len(tokens)]
        self._drop()
        if self._graphs.failure or not PLAIN_STEPS <= decoder.steps < decoder.limit - PLAIN_STEPS:
            return decoder.advance(tokens)
        inputs = decoder.fixed_inputs(tokens, len(tokens))
        plain_BV = decoder.advance(tokens)
        try:
            self._capture(inputs, plain_BV)
        # A model's own code may raise anything under capture.
        except Exception as error:
            self._graphs.failure = finding_of(error)
        else:
            return plain_BV
        del plain_BV
        self._drop()
        give_back()
        # Again, since a wrong replay has written over this step's keys and values.
        decoder.steps -= 1
        return decoder.advance(tokens)

    def _capture(self, inputs: Ints, plain_BV: Tensor) -> None:
        """Its first replay takes the step that was just taken, and writes the same column of the caches."""
        decoder, self._rows = self._decoder, len(plain_BV)
        self._columns = decoder.column + min(STEPS_OF_A_GRAPH, decoder.limit - decoder.steps)
        self._inputs_4B = self._runtime.device.put(inputs)

        def step() -> None:
            self._logits_BV = decoder.fixed_step(self._inputs_4B, self._columns)

        give_back()
        with torch.cuda.stream(self._graphs.stream):
            self._replay = captured(step, torch.cuda.graph_pool_handle())
        self._replay()
        # Against the spread of a row's logits, since what they have in common changes no choice.
        errors_B = self._logits_BV.sub_(plain_BV).square_().mean(1).sqrt()
        if (~(errors_B <= TOLERANCES[self._runtime.setup.dtype] * plain_BV.std(1))).any():
            raise GraphError(f"a replayed decoding step gives logits that are off by {errors_B.max():.3g}")

    def _drop(self) -> None:
        """Before the next capture, since a graph takes its stream's cuBLAS workspace with it."""
        self._replay, self._logits_BV = None, torch.empty(0)
