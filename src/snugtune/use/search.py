"""Choosing tokens from a decoder's logits: greedily, by sampling, or by beam search."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from snugtune.data.packing import Ints
from snugtune.models.decoding import Decoder
from snugtune.spec.errors import SnugtuneError
from snugtune.spec.using import Decoding

# From logits to a token for each row.
Choose = Callable[[Tensor], list[int]]
# The same, given each row's answer so far, by the number of its prompt.
ChooseNext = Callable[[Tensor, dict[int, list[int]]], list[int]]
# A sum of log-probabilities, and the tokens that have it.
Beam = tuple[float, list[int]]


def chooser(decoding: Decoding) -> Choose:
    random = np.random.default_rng(decoding.seed)

    def choose(logits_BV: Tensor) -> list[int]:
        best_B1, tokens_B1 = logits_BV.max(1, keepdim=True)
        _require_finite(best_B1)
        if decoding.temperature:
            # Less the best first, so that no temperature can make a logit overflow.
            scaled_BV = logits_BV.sub_(best_B1).div_(max(decoding.temperature, 1e-6))
            chances_BV, order_BV = scaled_BV.softmax(1).sort(1, descending=True)
            sums_BV = chances_BV.cumsum_(1)
            last_B1 = (sums_BV[:, :-1] < decoding.top_p).sum(1, keepdim=True)
            draws_B1 = torch.from_numpy(random.random((len(sums_BV), 1), np.float32)).to(sums_BV.device)
            tokens_B1 = order_BV.gather(1, torch.searchsorted(sums_BV, draws_B1 * sums_BV.gather(1, last_B1)))
        return tokens_B1[:, 0].tolist()

    return choose


def penalizing(choose: Choose, penalty: float, starts: Sequence[Ints]) -> ChooseNext:
    """transformers' rule, for the tokens that a decoder has read: a prompt's `starts`, and its answer so far."""

    starts = [np.unique(each) for each in starts] if penalty != 1 else starts

    def choose_next(logits_BV: Tensor, answers: dict[int, list[int]]) -> list[int]:
        if penalty != 1:
            seen = [
                np.append(starts[prompt], np.array(answer, np.int64)) for prompt, answer in answers.items()
            ]
            places = np.concatenate([row * logits_BV.shape[1] + ids for row, ids in enumerate(seen)])
            places_N = torch.from_numpy(places).to(logits_BV.device)
            logits_N = logits_BV.take(places_N)
            logits_BV.view(-1)[places_N] = torch.where(logits_N > 0, logits_N / penalty, logits_N * penalty)
        return choose(logits_BV)

    return choose_next


def search_each(
    decoder: Decoder,
    prompts: Sequence[Ints],
    limits: Sequence[int],
    stop_ids: Collection[int],
    choose: ChooseNext,
    on_token: Callable[[list[int]], None] | None = None,
) -> list[list[int]]:
    """One sequence for each prompt, which leaves the batch when it ends. `on_token` hears of the first so far."""
    answers: list[list[int]] = [[] for _ in prompts]
    going, tokens = list(range(len(prompts))), choose(decoder.start(prompts), dict(enumerate(answers)))
    while True:
        for prompt, token in zip(going, tokens, strict=True):
            answers[prompt].append(token)
        if on_token:
            on_token(answers[0])
        rows = [
            row
            for row, prompt in enumerate(going)
            if tokens[row] not in stop_ids and len(answers[prompt]) < limits[prompt]
        ]
        if not rows:
            return answers
        # The last rows fill the gaps, so that the others need not move.
        staying, moving = set(rows), (row for row in rows[::-1])
        order = [row if row in staying else next(moving) for row in range(len(rows))]
        decoder.keep(order)
        going = [going[row] for row in order]
        tokens = choose(
            decoder.advance([tokens[row] for row in order]), {each: answers[each] for each in going}
        )


def search_beams(
    decoder: Decoder, prompts: Sequence[Ints], limits: Sequence[int], stop_ids: Collection[int], width: int
) -> list[list[int]]:
    """As transformers does by default: the best mean log-probability of a token wins."""
    beams: dict[int, list[Beam]] = {prompt: [(0.0, [])] for prompt in range(len(prompts))}
    ended: list[list[Beam]] = [[] for _ in prompts]
    logits_BV = decoder.start(prompts)
    while True:
        vocabulary = logits_BV.shape[1]
        sums_B1 = logits_BV.new_tensor([[score] for each in beams.values() for score, _ in each])
        scores_PN = logits_BV.log_softmax(1).add_(sums_B1).view(len(beams), -1)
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
                if token not in stop_ids and length < limits[prompt]:
                    going.append((number * len(earlier) + beam, (score, tokens)))
                elif rank < width:
                    ended[prompt].append((score / length, tokens))
            ended[prompt] = sorted(ended[prompt], reverse=True)[:width]
            if going and (len(ended[prompt]) < width or going[0][1][0] / length > ended[prompt][-1][0]):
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
