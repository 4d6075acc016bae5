"""Answering prompts in batches of like length."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from snugtune.data.packing import Ints
from snugtune.models.decoding import Decoder
from snugtune.models.families.t5 import decoder_start_id
from snugtune.models.network import Network
from snugtune.models.saving import generation_settings
from snugtune.ops.device import Device
from snugtune.spec.model_facts import ModelFacts
from snugtune.spec.using import Decoding
from snugtune.use.search import chooser, penalizing, search_beams, search_each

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

    def answers(
        self, prompts: Sequence[Ints], decoding: Decoding, on_token: OnToken | None = None
    ) -> Iterator[dict[int, list[int]]]:
        """For each batch, the new tokens by the number of their prompt. They end in a stop id, or were cut."""
        assert decoding.max_new_tokens is not None
        lengths, choose = np.array([len(prompt) for prompt in prompts]), chooser(decoding)
        for group in self.batching.groups(lengths, decoding.max_new_tokens, decoding.beams):
            batch = [prompts[index] for index in group]
            limits = [min(decoding.max_new_tokens, room_to_answer(self.facts, len(each))) for each in batch]
            with torch.no_grad():
                if self.network.kit.setup.path == "stock":
                    found = self._by_transformers(batch, min(limits), decoding, on_token)
                else:
                    decoder = Decoder.of(self.network, self.devices, len(batch) * decoding.beams, max(limits))
                    if decoding.beams > 1:
                        found = search_beams(decoder, batch, limits, self.stop_ids, decoding.beams)
                    else:
                        starts = batch
                        if self.facts.is_seq2seq:
                            starts = [np.array([decoder_start_id(self.network.model.config)])] * len(batch)
                        choose_next = penalizing(choose, decoding.repetition_penalty, starts)
                        found = search_each(decoder, batch, limits, self.stop_ids, choose_next, on_token)
                    del decoder
            yield dict(zip(group.tolist(), found, strict=True))

    def _by_transformers(
        self, prompts: list[Ints], limit: int, decoding: Decoding, on_token: OnToken | None
    ) -> list[list[int]]:
        model, device = self.network.model, self.network.kit.device
        model.generation_config = generation_settings(model.config, self.stop_ids, limit)
        lengths = np.array([len(prompt) for prompt in prompts])
        is_real = np.arange(lengths.max()) < lengths[:, None]
        # A causal model goes on from its last column, so its padding comes first.
        is_real = is_real if self.facts.is_seq2seq else is_real[:, ::-1]
        ids = np.full(is_real.shape, model.generation_config.pad_token_id, np.int64)
        if not self.facts.is_seq2seq:
            # transformers penalizes padding as a repeat too, and the pad token may be the end token.
            ids[:] = [prompt[:1] for prompt in prompts]
        ids[is_real] = np.concatenate(prompts)
        options: dict[str, Any] = {
            "num_beams": decoding.beams,
            "repetition_penalty": decoding.repetition_penalty,
        }
        if decoding.temperature:
            options |= {
                "do_sample": True,
                "temperature": decoding.temperature,
                "top_p": decoding.top_p,
                "top_k": 0,
            }
        if on_token and decoding.beams == 1:
            options["streamer"] = _Streamer(on_token)
        with torch.random.fork_rng([device.torch.index] if device.torch.type == "cuda" else []):
            torch.manual_seed(int(np.random.default_rng(decoding.seed).integers(2**62)))
            output = model.generate(
                device.put(ids), attention_mask=device.put(is_real.astype(np.int64)), **options
            )
        rows = output[:, 1 if self.facts.is_seq2seq else lengths.max() :].tolist()
        ends = (
            next((at + 1 for at, token in enumerate(row) if token in self.stop_ids), None) for row in rows
        )
        return [row[:end] for row, end in zip(rows, ends, strict=True)]


def room_to_answer(facts: ModelFacts, prompt_length: int) -> int:
    """Only a learned table of positions has a hard end."""
    if not (facts.positions_are_learned and facts.max_positions):
        return 2**62
    return facts.max_positions - (1 if facts.is_seq2seq else prompt_length)


class _Streamer:
    """transformers first puts the prompt, and then each token."""

    def __init__(self, on_token: OnToken) -> None:
        self._on_token = on_token
        self._tokens: list[int] | None = None

    def put(self, tokens: torch.Tensor) -> None:
        self._tokens = [] if self._tokens is None else [*self._tokens, int(tokens[0])]
        self._on_token(self._tokens)

    def end(self) -> None:
        pass
