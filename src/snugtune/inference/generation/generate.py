"""Answering prompts in batches of like length."""

import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from snugtune.data.packing import Ints
from snugtune.inference.generation.decoding import Decoder
from snugtune.inference.generation.held import HeldToLabels
from snugtune.inference.generation.replaying import Graphs, Replaying
from snugtune.inference.generation.search import Asked, chooser, search_beams, search_each
from snugtune.inference.generation.stock_search import can_be_padded, search_stock
from snugtune.models.generation_config import Rules, Settings
from snugtune.models.network import Network
from snugtune.ops.device import Device
from snugtune.spec.findings import Finding
from snugtune.spec.model_facts import ModelFacts
from snugtune.spec.using import Decoding

OnToken = Callable[[list[int]], None]


@dataclass(frozen=True)
class Batching:
    """The most that a batch may have: sequences, and tokens in its caches, padding and answers included."""

    rows: int
    cached_tokens: int

    def groups(self, lengths: Ints, limit: int, beams: int) -> Iterator[Ints]:
        """Longest first, so that the first batch meets the peak."""
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            count = max(1, min(self.rows, self.cached_tokens // (int(lengths[order[0]]) + limit)) // beams)
            yield order[:count]
            order = order[count:]


@dataclass(frozen=True)
class Generator:
    network: Network
    # One for each layer.
    devices: Sequence[Device]
    batching: Batching
    facts: ModelFacts
    stop_ids: tuple[int, ...]
    # The model's generation config.
    settings: Settings = field(default_factory=dict)
    # Where decoding steps are replayed.
    graphs: Graphs | None = None

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (self.graphs.failure,) if self.graphs and self.graphs.failure else ()

    def answers(
        self,
        prompts: Sequence[Ints],
        decoding: Decoding,
        on_token: OnToken | None = None,
        held: HeldToLabels | None = None,
    ) -> Iterator[dict[int, list[int]]]:
        """For each batch, the new tokens by the number of their prompt. They end in a stop id, or were cut."""
        most, model = decoding.max_new_tokens, self.network.model
        assert most is not None
        settings = {**self.settings, **decoding.model_dump(include={"repetition_penalty"}, exclude_none=True)}
        streams = _streams(prompts)

        def ask(number: int) -> Asked:
            prompt, limit = prompts[number], self._limit(len(prompts[number]), most)
            rules = held or Rules(
                model, settings, self.stop_ids, self.network.runtime.device.put(prompt), limit
            )
            return Asked(prompt, limit, rules, chooser(decoding, settings, streams[number]))

        for group in self._groups(np.array([len(prompt) for prompt in prompts]), most, decoding.beams):
            found = self._search([ask(number) for number in group], decoding.beams, on_token)
            yield dict(zip(group, found, strict=True))

    def was_cut(self, prompt: Ints, answer: list[int], most: int) -> bool:
        """An end token that the model's config forces at the limit is no ending of its own."""
        is_forced = self.settings.get("forced_eos_token_id") is not None
        return answer[-1] not in self.stop_ids or (
            is_forced and len(answer) == self._limit(len(prompt), most)
        )

    def _limit(self, prompt_length: int, most: int) -> int:
        return min(most, self.facts.room_to_answer(prompt_length))

    def _groups(self, lengths: Ints, most: int, beams: int) -> Iterator[list[int]]:
        is_stock = not self.network.backbone.decodes
        is_paddable = is_stock and can_be_padded(self.network.model)

        def kind(number: int) -> int:
            length = int(lengths[number])
            return self._limit(length, most) if is_paddable else length if is_stock else 0

        for group in self.batching.groups(lengths, most, beams):
            yield from (list(alike) for _, alike in itertools.groupby(group.tolist(), kind))

    @torch.no_grad()
    def _search(self, asked: list[Asked], beams: int, on_token: OnToken | None) -> list[list[int]]:
        if not self.network.backbone.decodes:
            with self.network.backbone.own_forward():
                return search_stock(self.network, asked, self.stop_ids, beams, self.settings, on_token)
        limit = max(each.limit for each in asked)
        plain = Decoder.of(self.network, self.devices, len(asked) * beams, limit)
        decoder = Replaying(plain, self.network.runtime, self.graphs) if self.graphs else plain
        if beams > 1:
            return search_beams(decoder, asked, self.stop_ids, beams, self.settings)
        return search_each(decoder, asked, self.stop_ids, on_token)


def _streams(prompts: Sequence[Ints]) -> list[tuple[int, int]]:
    """A prompt's random numbers follow from its tokens, and from how often it has been asked already."""
    asked: Counter[int] = Counter()
    streams = []
    for checksum in (zlib.crc32(prompt.tobytes()) for prompt in prompts):
        streams.append((checksum, asked[checksum]))
        asked[checksum] += 1
    return streams
