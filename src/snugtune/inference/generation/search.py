"""Choosing tokens from a decoder's logits: greedily, by sampling, or by beam search."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugtune.data.packing import Ints
from snugtune.inference.generation.decoding import Decoder
from snugtune.inference.generation.held import HeldToLabels
from snugtune.inference.generation.replaying import Replaying
from snugtune.models.generation_config import Rules, Settings, warpers
from snugtune.spec.errors import SnugtuneError
from snugtune.spec.using import Decoding

# From logits to a token for each row.
Choose = Callable[[Tensor], list[int]]
# A sum of log-probabilities, and the tokens that have it.
Beam = tuple[float, list[int]]


def chooser(decoding: Decoding, settings: Settings | None = None, stream: Sequence[int] = ()) -> Choose:
    """`settings` are the model's own. `stream` picks one of the seed's streams of random numbers."""
    if not decoding.temperature:
        return _likeliest
    random = np.random.default_rng(None if decoding.seed is None else [decoding.seed, *stream])
    asked = decoding.model_dump(include={"top_p"}, exclude_none=True)
    warp = warpers({**(settings or {}), **asked, "temperature": max(float(decoding.temperature), 1e-6)})

    return _Sampler(warp, random)


@dataclass(frozen=True)
class _Sampler:
    warp: Any
    random: np.random.Generator

    def __call__(self, logits_BV: Tensor, streams: Sequence[np.random.Generator] = ()) -> list[int]:
        """With `streams`, each row draws from its own."""
        best_B1 = logits_BV.amax(1, keepdim=True)
        _require_finite(best_B1)
        # Less the best first, so that no temperature can make a logit overflow.
        sums_BV = self.warp(None, logits_BV.sub_(best_B1)).softmax(1).cumsum_(1)
        draws = [each.random(1, np.float32) for each in streams or [self.random] * len(sums_BV)]
        draws_B1 = torch.from_numpy(1 - np.array(draws)).to(sums_BV.device)
        return torch.searchsorted(sums_BV, draws_B1 * sums_BV[:, -1:])[:, 0].tolist()


def _likeliest(logits_BV: Tensor) -> list[int]:
    best_B, tokens_B = logits_BV.max(1)
    _require_finite(best_B)
    return tokens_B.tolist()


@dataclass(frozen=True)
class Asked:
    """A prompt with all that decides its answer, which is therefore the same in any batch."""

    prompt: Ints
    limit: int
    rules: Rules | HeldToLabels
    choose: Choose


def next_tokens(logits_BV: Tensor, asked: Sequence[Asked], answers: Sequence[list[int]]) -> list[int]:
    for logits_V, each, answer in zip(logits_BV, asked, answers, strict=True):
        each.rules.apply(logits_V, answer)
    if samplers := [each.choose for each in asked if isinstance(each.choose, _Sampler)]:
        return samplers[0](logits_BV, [each.random for each in samplers])
    return asked[0].choose(logits_BV)


def _start(decoder: Decoder | Replaying, prompts: Sequence[Ints]) -> Tensor:
    """A prompt that is asked several times in a row is read once."""
    is_new = [True, *(not np.array_equal(*pair) for pair in itertools.pairwise(prompts))]
    logits_BV = decoder.start(list(itertools.compress(prompts, is_new)))
    if all(is_new):
        return logits_BV
    decoder.keep(rows := (np.cumsum(is_new) - 1).tolist())
    return logits_BV[rows]


def search_each(
    decoder: Decoder | Replaying,
    asked: Sequence[Asked],
    stop_ids: Collection[int],
    on_token: Callable[[list[int]], None] | None = None,
) -> list[list[int]]:
    """One sequence for each prompt, which leaves the batch when it ends. `on_token` hears of the first so far."""
    answers: list[list[int]] = [[] for _ in asked]
    going, logits_BV = list(range(len(asked))), _start(decoder, [each.prompt for each in asked])
    while True:
        tokens = next_tokens(logits_BV, [asked[each] for each in going], [answers[each] for each in going])
        del logits_BV
        for prompt, token in zip(going, tokens, strict=True):
            answers[prompt].append(token)
        if on_token:
            on_token(answers[0])
        rows = [
            row
            for row, prompt in enumerate(going)
            if tokens[row] not in stop_ids and len(answers[prompt]) < asked[prompt].limit
        ]
        if not rows:
            return answers
        # The last rows fill the gaps, so that the others need not move.
        staying, moving = set(rows), (row for row in rows[::-1])
        order = [row if row in staying else next(moving) for row in range(len(rows))]
        decoder.keep(order)
        going = [going[row] for row in order]
        logits_BV = decoder.advance([tokens[row] for row in order])


def search_beams(
    decoder: Decoder | Replaying,
    asked: Sequence[Asked],
    stop_ids: Collection[int],
    width: int,
    settings: Settings,
) -> list[list[int]]:
    """As transformers does it: the best log-probability wins, over the length to the power of `length_penalty`."""
    power = 1.0 if settings.get("length_penalty") is None else settings["length_penalty"]
    early = settings.get("early_stopping")
    beams: dict[int, list[Beam]] = {prompt: [(0.0, [])] for prompt in range(len(asked))}
    ended: list[list[Beam]] = [[] for _ in asked]

    def may_improve(prompt: int, score: float, length: int) -> bool:
        if len(ended[prompt]) < width:
            return True
        length = asked[prompt].limit if early == "never" and power > 0 else length
        return early is not True and score / length**power > ended[prompt][-1][0]

    logits_BV = decoder.start([each.prompt for each in asked])
    while True:
        vocabulary, logits_BV = logits_BV.shape[1], logits_BV.log_softmax(1)
        for row, (prompt, tokens) in enumerate((at, ids) for at, each in beams.items() for _, ids in each):
            asked[prompt].rules.apply(logits_BV[row], tokens)
        sums_B1 = logits_BV.new_tensor([[score] for each in beams.values() for score, _ in each])
        scores_PN = logits_BV.add_(sums_B1).view(len(beams), -1)
        # So many that `width` of them go on, however many end here.
        best = scores_PN.topk(min((1 + len(stop_ids)) * width, scores_PN.shape[1]))
        _require_finite(best.values[:, 0])
        rows: list[int] = []
        candidates = zip(list(beams), best.values.tolist(), best.indices.tolist(), strict=True)
        for number, (prompt, scores, places) in enumerate(candidates):
            earlier, going = beams.pop(prompt), list[tuple[int, Beam]]()
            length = len(earlier[0][1]) + 1
            for rank, (score, place) in enumerate(zip(scores, places, strict=True)):
                beam, token = divmod(place, vocabulary)
                tokens = [*earlier[beam][1], token]
                if token not in stop_ids and length < asked[prompt].limit:
                    going.append((number * len(earlier) + beam, (score, tokens)))
                elif rank < width and score > -math.inf:
                    ended[prompt].append((score / length**power, tokens))
            ended[prompt] = sorted(ended[prompt], reverse=True)[:width]
            # Labels may leave fewer ways to go on than there are beams.
            if going and going[0][1][0] > -math.inf and may_improve(prompt, going[0][1][0], length):
                rows += [row for row, _ in going[:width]]
                beams[prompt] = [each for _, each in going[:width]]
        if not beams:
            return [each[0][1] for each in ended]
        decoder.keep(rows)
        logits_BV = decoder.advance([tokens[-1] for each in beams.values() for _, tokens in each])


def _require_finite(logits: Tensor) -> None:
    if not logits.isfinite().all():
        raise SnugtuneError(
            "The model's logits are not finite.",
            "Add `--set dtype=fp32`. If that fails too, its weights are damaged.",
        )
