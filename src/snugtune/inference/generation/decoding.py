"""A fast-path network run a token at a time, over the very layers that training uses."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugtune.data.packing import Ints, pack
from snugtune.models.network import Network
from snugtune.models.passes.context import Context
from snugtune.models.t5 import T5Backbone, T5Context
from snugtune.models.traits import AttentionSite
from snugtune.ops.attention import kernels
from snugtune.ops.attention.cache import Cache, Filling, Recalling
from snugtune.ops.attention.kernels import Scoring
from snugtune.ops.attention.layout import positions_of
from snugtune.ops.attention.pattern import Pattern, PatternMaker
from snugtune.ops.device import Device


class Decoder(ABC):
    """One batch of sequences. Prompts end at the same column of the caches, so every step writes one column."""

    def __init__(self, network: Any, devices: Sequence[Device], rows: int, limit: int) -> None:
        self._backbone, self._head = network.backbone, network.head
        self._runtime, self._devices = network.runtime, devices
        self._rows, self.limit = rows, limit
        # Flash attention takes no bias, and plain operations would round the scores to 16 bits.
        self._kernel = kernels.KERNELS.get(self._runtime.setup.attention, kernels.efficient)
        # Of the prompt of each sequence that is still going, and of the longest at the start.
        self._lengths, self._width = np.zeros(0, np.int64), 0
        self.steps = 0
        self.caches: list[Cache] = []

    @staticmethod
    def of(network: Network, devices: Sequence[Device], rows: int, limit: int) -> "Decoder":
        """`devices` has one for each layer. There is room for `rows` sequences of `limit` new tokens."""
        kind = _T5Decoder if isinstance(network.backbone, T5Backbone) else _CausalDecoder
        return kind(network, devices, rows, limit)

    @abstractmethod
    def start(self, prompts: Sequence[Ints]) -> Tensor:
        """The logits of each prompt's first new token."""

    @abstractmethod
    def advance(self, tokens: Sequence[int]) -> Tensor:
        """Appends a token to each sequence, and gives the logits of the next."""

    @property
    @abstractmethod
    def column(self) -> int:
        """Of the caches, for the next token."""

    def fixed_inputs(self, tokens: Sequence[int], rows: int) -> Ints:
        """For each row: its next token, that token's position and column, and its prompt's first column.

        Rows beyond the tokens are idle.
        """
        inputs = np.zeros((4, rows), np.int64)
        inputs[[0, 1, 3], : len(tokens)] = tokens, self._lengths + self.steps, self._width - self._lengths
        inputs[2] = self.column
        return inputs

    @abstractmethod
    def fixed_step(self, inputs_4B: Tensor, columns: int) -> Tensor:
        """As `advance`, over so many columns and with nothing taken from the host. It counts no step."""

    def keep(self, rows: Sequence[int]) -> None:
        """Goes on with these sequences, in this order. Those that stay in their place cost nothing."""
        sources = np.array(rows, np.int64)
        self._lengths = self._lengths[sources]
        targets = np.flatnonzero(sources != np.arange(len(sources)))
        if len(targets):
            moves = self._runtime.device.put(sources[targets]), self._runtime.device.put(targets)
            for cache in self.caches:
                cache.move(*moves, used=self._width + self.steps)

    def _micro_batches(self, prompts: Sequence[Ints]) -> list[tuple[Ints, Ints, Ints, Ints]]:
        """For each: its prompts' rows, its tokens end to end, and each token's row and column."""
        self._lengths = lengths = np.array([len(prompt) for prompt in prompts], np.int64)
        self._width = int(lengths.max())
        sizes = np.stack([lengths, 0 * lengths, lengths], axis=1)
        return [
            (
                rows,
                np.concatenate([prompts[row] for row in rows]),
                np.repeat(rows, lengths[rows]),
                positions_of(lengths[rows]) + np.repeat(self._width - lengths[rows], lengths[rows]),
            )
            for rows in pack(sizes, self._runtime.setup.micro_batch_tokens)
        ]

    def _patterns(self, device: Device) -> PatternMaker:
        return replace(self._runtime.patterns, device=device)

    def _hiding(self, columns: int, window: int | None = None) -> Tensor:
        """A bias that hides the padding before each prompt, and what has left the window."""
        first = np.maximum(self._width - self._lengths, columns - (window or columns))
        return self._runtime.patterns.hiding(np.arange(columns) < first[:, None, None, None])


@dataclass(frozen=True)
class _WhereItRuns:
    """A pattern that is made for the device that its queries turn out to be on."""

    make: Callable[[torch.device], Pattern]

    def attend(self, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, scoring: Scoring) -> Tensor:
        return self.make(q_THD.device).attend(q_THD, k_THD, v_THD, scoring)


class _CausalDecoder(Decoder):
    def start(self, prompts: Sequence[Ints]) -> Tensor:
        batches = self._micro_batches(prompts)
        last_BD = torch.cat([self._read(*batch) for batch in batches])
        order = np.argsort(np.concatenate([rows for rows, *_ in batches]))
        return self._head.logits(last_BD[self._runtime.device.put(order)])

    def advance(self, tokens: Sequence[int]) -> Tensor:
        positions = self._lengths + self.steps
        self.steps += 1
        bias = functools.cache(lambda window: self._hiding(self._width + self.steps, window))
        hidden_BD = self._run(
            self._runtime.device.put(np.array([tokens, positions], np.int64)),
            lambda cache, window, _: Recalling(cache, self._kernel, bias(window)),
        )
        return self._head.logits(hidden_BD)

    @property
    def column(self) -> int:
        return self._width + self.steps

    def fixed_step(self, inputs_4B: Tensor, columns: int) -> Tensor:
        column_1, place_S = inputs_4B[2, :1], self._runtime.device.arange(0, columns)

        @functools.cache
        def bias(window: int | None) -> Tensor:
            first_B111 = inputs_4B[3].maximum(column_1 + 1 - (window or columns))[:, None, None, None]
            is_hidden = (place_S < first_B111) | (place_S > column_1)
            return kernels.aligned(self._runtime.patterns.hiding(is_hidden))

        return self._head.logits(
            self._run(
                inputs_4B, lambda cache, window, _: Recalling(cache, self._kernel, bias(window), column_1)
            )
        )

    def _read(self, rows: Ints, tokens: Ints, token_rows: Ints, columns: Ints) -> Tensor:
        lengths = self._lengths[rows]
        causal = functools.cache(lambda device, window: self._patterns(device).causal(lengths, window))
        places = functools.cache(lambda device: (device.put(token_rows), device.put(columns)))
        return self._run(
            self._runtime.device.put(np.stack([tokens, positions_of(lengths)])),
            lambda cache, window, device: Filling(causal(device, window), cache, *places(device)),
            np.cumsum(lengths) - 1,
        )

    def _run(
        self,
        inputs_2T: Tensor,
        make: Callable[[Cache, int | None, Device], Pattern],
        wanted: Ints | None = None,
    ) -> Tensor:
        """The inputs begin with the tokens and their positions."""
        home, calls = self._runtime.device, itertools.count()
        devices = {each.torch: each for each in self._devices}

        def pattern(site: AttentionSite) -> Pattern:
            # A cache for each call, since some models pass through a layer more than once.
            if (number := next(calls)) == len(self.caches):
                self.caches.append(Cache(self._rows, self._width + self.limit))
            return _WhereItRuns(
                lambda here: make(self.caches[number], site.reach.window, devices.get(here, home))
            )

        inputs = {"input_ids": inputs_2T[:1], "position_ids": inputs_2T[1:2]}
        return self._backbone.run(Context(pattern), wanted, **inputs)


class _T5Decoder(Decoder):
    def start(self, prompts: Sequence[Ints]) -> Tensor:
        batches, blocks = self._micro_batches(prompts), self._backbone.decoder.blocks
        self._own = [Cache(self._rows, self.limit) for _ in blocks]
        self._cross = [Cache(self._rows, self._width) for _ in blocks]
        self.caches = self._own + self._cross
        self._decoder_devices = self._devices[-len(blocks) :]
        for rows, tokens, token_rows, columns in batches:
            encoded_TD = self._encode(tokens, self._lengths[rows])
            for block, cache, device in zip(blocks, self._cross, self._decoder_devices, strict=True):
                k_THD, v_THD = block.cross.project(encoded_TD.to(device.torch))
                cache.write(k_THD, v_THD, device.put(token_rows), device.put(columns))
        self._by_distance_HN = self._backbone.decoder.by_distance(self.limit).to(self._runtime.dtype)
        return self.advance([self._backbone.start_id] * len(prompts))

    def advance(self, tokens: Sequence[int]) -> Tensor:
        self.steps += 1
        own_bias = self._by_distance_HN[None, :, None, self.limit - self.steps : self.limit].contiguous()
        return self._step(
            self._runtime.device.put(np.array(tokens, np.int64)), own_bias, self._hiding(self._width)
        )

    @property
    def column(self) -> int:
        return self.steps

    def fixed_step(self, inputs_4B: Tensor, columns: int) -> Tensor:
        arange, hiding, column_1 = (
            self._runtime.device.arange,
            self._runtime.patterns.hiding,
            inputs_4B[2, :1],
        )
        distance_S = arange(0, columns) - column_1
        own_HS = self._by_distance_HN.index_select(1, distance_S + self.limit - 1) + hiding(distance_S > 0)
        cross_B11S = hiding(arange(0, self._width) < inputs_4B[3, :, None, None, None])
        biases = kernels.aligned(own_HS[None, :, None]), kernels.aligned(cross_B11S)
        return self._step(inputs_4B[0], *biases, column_1)

    def _step(
        self, tokens_B: Tensor, own_bias: Tensor, cross_bias: Tensor, column_1: Tensor | None = None
    ) -> Tensor:
        backbone, home = self._backbone, self._runtime.device
        hidden_BD = backbone.embedding(tokens_B).to(self._runtime.residual_dtype)
        layers = zip(backbone.decoder.blocks, self._own, self._cross, self._decoder_devices, strict=True)
        for block, own, cross, device in layers:
            hidden_BD = block.step(
                hidden_BD.to(device.torch),
                Recalling(own, self._kernel, own_bias, column_1),
                Recalling(cross, self._kernel, cross_bias),
            )
        return self._head.logits(backbone.scaled(backbone.decoder.norm(hidden_BD.to(home.torch))))

    def _encode(self, tokens: Ints, lengths: Ints) -> Tensor:
        stack, home = self._backbone.encoder, self._runtime.device
        by_distance_HN = stack.by_distance(int(lengths.max()))
        pattern = functools.cache(
            lambda device: self._patterns(device).biased(
                lengths, by_distance_HN.to(device.torch), causal=False
            )
        )
        hidden_TD = self._backbone.embedding(home.put(tokens)).to(self._runtime.residual_dtype)
        for block, device in zip(stack.blocks, self._devices, strict=False):
            hidden_TD = block(hidden_TD.to(device.torch), T5Context(pattern(device)))
        return stack.norm(hidden_TD.to(home.torch))
