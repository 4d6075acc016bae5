"""Comparing a GGUF in llama.cpp with its run: the prompts' tokens, greedy answers, stopping and held-out scores."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from snugtune.data.corpus import Corpus
from snugtune.inference.evaluation.losses import example_losses
from snugtune.inference.evaluation.scores import answer_scores
from snugtune.inference.export.gguf.converting import AS_A_FOLDER
from snugtune.inference.export.gguf.llama_cpp import LlamaCpp
from snugtune.inference.export.gguf.prompts import ANSWER_TOKENS, Prompt
from snugtune.inference.export.gguf.running import complete, serving
from snugtune.inference.saved import Saved
from snugtune.inference.serving.footprint import Demand
from snugtune.inference.serving.loaded import PlannedModel, free_memory
from snugtune.inference.serving.planning import Deployment
from snugtune.spec.errors import SnugtuneError
from snugtune.spec.shipping import HeldOutScores, QuantizationCost
from snugtune.spec.using import Decoding

KEEP_ANYWAY = "--prompts 0 keeps the file without comparing it."
_SHOWN_TOKENS, _MOST_SLOTS = 4, 64


@dataclass
class _Answers:
    """One model's, with an entry for each prompt."""

    texts: list[str] = field(default_factory=list)
    stops: list[bool] = field(default_factory=list)
    # Summed over the expected answer, by the prompt's number.
    losses: dict[int, float] = field(default_factory=dict)


class Proof:
    def __init__(self, saved: Saved, prompts: list[Prompt], deployment: Deployment) -> None:
        self._saved, self._prompts = saved, prompts
        self._limit = min(saved.answer_limit, ANSWER_TOKENS)
        self._scored = [at for at, each in enumerate(prompts) if each.is_held_out and each.expected.strip()]
        # llama.cpp tells an encoder-decoder's probabilities to no program.
        self._targets = {
            at: ids
            for at in (() if saved.source.is_seq2seq else self._scored)
            if (ids := self._target(prompts[at]))
        }
        asked = [np.array(prompts[at].ids) for at in self._targets]
        self._corpus = Corpus.of(asked, list(self._targets.values()), is_seq2seq=False) if asked else None
        scored = self._corpus.sizes if self._corpus else np.zeros((0, 3), np.int64)
        lengths = np.array([len(each.ids) for each in prompts])
        self.tokens = int(lengths.max()) + ANSWER_TOKENS
        # From 32 tokens a step llama.cpp multiplies through BLAS, which is many times faster in a portable build.
        self.slots = 1 if saved.source.is_seq2seq else min(_MOST_SLOTS, len(prompts) + len(self._targets))
        self.model = PlannedModel.plan(saved, Demand(scored, lengths, self._limit), deployment)

    def compare(self, llama_cpp: LlamaCpp, files: Sequence[object], folder: Path) -> dict[str, Any]:
        """The two models take turns in memory. Gives fields of `Export`."""
        ask = self._completed if self._saved.source.is_seq2seq else self._served
        shipped = ask(llama_cpp, files, folder)
        own = self._own_answers()
        same_stops = [ours == theirs for ours, theirs in zip(own.stops, shipped.stops, strict=True)]
        texts = zip(own.texts, shipped.texts, same_stops, strict=True)
        return {
            "prompts": len(self._prompts),
            # Any prompt with other tokens has raised an error.
            "same_prompt_tokens": 1.0,
            "same_answers": fmean(ours == theirs and is_same for ours, theirs, is_same in texts),
            "same_stops": fmean(same_stops),
            "held_out": self._cost(own, shipped),
        }

    def _target(self, prompt: Prompt) -> list[int]:
        encoder = self._saved.prompter.encoder
        ids = list(encoder.encode_texts([prompt.expected])[0][:ANSWER_TOKENS])
        return [] if set(ids) & set(self._saved.stop_ids) else ids

    def _text(self, ids: list[int]) -> str:
        said = [each for each in ids if each not in self._saved.stop_ids]
        return self._saved.prompter.continuation_text([], said).strip()

    def _served(self, llama_cpp: LlamaCpp, files: Sequence[object], folder: Path) -> _Answers:
        prompts, end_id = self._prompts, self._saved.stop_ids[0]
        # The server ends first, so that no thread is left waiting for it.
        with (
            ThreadPoolExecutor(self.slots) as pool,
            serving(llama_cpp, files, self.slots, self.tokens, folder) as server,
        ):
            self._require_same_ids([server.prompt_ids(each) for each in prompts])
            answering = [pool.submit(server.answer, each.ids, self._limit) for each in prompts]
            scoring = {
                at: pool.submit(server.loss, prompts[at].ids, ids) for at, ids in self._targets.items()
            }
            answers, stops = zip(*(each.result() for each in answering), strict=True)
            losses = {at: loss for at, each in scoring.items() if (loss := each.result()) is not None}
        if any(end_id in ids[:-1] for ids in answers):
            end = self._saved.prompter.encoder.tokenizer.convert_ids_to_tokens(end_id)
            message = f"llama.cpp writes on past the run's end token {end!r}, so the GGUF was removed."
            raise SnugtuneError(message, f"{KEEP_ANYWAY} {AS_A_FOLDER}")
        return _Answers(list(map(self._text, answers)), list(stops), losses)

    def _completed(self, llama_cpp: LlamaCpp, files: Sequence[object], folder: Path) -> _Answers:
        each_one = (complete(llama_cpp, files, each, self._limit, folder) for each in self._prompts)
        ids, texts, stops = zip(*each_one, strict=True)
        self._require_same_ids(ids)
        return _Answers(list(texts), list(stops))

    def _require_same_ids(self, found: Sequence[list[int]]) -> None:
        wrong = [(prompt, ids) for prompt, ids in zip(self._prompts, found, strict=True) if prompt.ids != ids]
        if not wrong:
            return
        (prompt, ids), encoder = wrong[0], self._saved.prompter.encoder
        at = next(at for at, (ours, theirs) in enumerate(zip_longest(prompt.ids, ids)) if ours != theirs)
        ours, theirs = (
            encoder.tokenizer.convert_ids_to_tokens(each[at : at + _SHOWN_TOKENS])
            for each in (prompt.ids, ids)
        )
        is_same_text = "".join(encoder.decode(prompt.ids).split()) == "".join(encoder.decode(ids).split())
        cause = (
            "splits or spaces the same text differently"
            if is_same_text or not prompt.messages or self._saved.source.is_seq2seq
            else "makes another text of the chat template"
        )
        raise SnugtuneError(
            f"llama.cpp gives {len(wrong)} of {len(found)} prompts other tokens than the run does, so the GGUF "
            f"was removed. It {cause}: at token {at + 1} of {prompt.where or 'a test prompt'}, the run has {ours} "
            f"and llama.cpp has {theirs}.",
            f"{KEEP_ANYWAY} {AS_A_FOLDER}",
        )

    def _own_answers(self) -> _Answers:
        answers: dict[int, list[int]] = {}
        with self.model.loaded() as generator:
            self.model.switch_on(generator)
            losses = example_losses(generator.network, self._corpus)[:, 0].tolist() if self._corpus else []
            # With no penalties or forced tokens, which a GGUF does not carry.
            plain, asked = replace(generator, settings={}), [np.array(each.ids) for each in self._prompts]
            for batch in plain.answers(asked, Decoding(max_new_tokens=self._limit)):
                answers |= batch
            del generator, plain
        free_memory()
        return _Answers(
            [self._text(answers[at]) for at in range(len(answers))],
            [answers[at][-1] in self._saved.stop_ids for at in range(len(answers))],
            dict(zip(self._targets, losses, strict=True)),
        )

    def _cost(self, own: _Answers, shipped: _Answers) -> QuantizationCost | None:
        if not self._scored:
            return None
        expected = [self._prompts[at].expected for at in self._scored]
        tokens = sum(len(self._targets[at]) for at in shipped.losses)

        def scores(answers: _Answers) -> HeldOutScores:
            loss = sum(answers.losses[at] for at in shipped.losses) / tokens if tokens else None
            if not self._saved.usage.is_chat:
                return HeldOutScores(loss=loss)
            found = answer_scores([answers.texts[at] for at in self._scored], expected)
            return HeldOutScores(loss=loss, exact_match=found["exact_match"], chrf=found["chrf"])

        return QuantizationCost(examples=len(self._scored), run=scores(own), gguf=scores(shipped))
