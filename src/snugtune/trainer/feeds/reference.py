"""The starting model's log-probability of each answer, for DPO and KTO. It stands in for a second copy of the model."""

import contextlib
import zipfile
from pathlib import Path

import numpy as np

from snugtune.data.corpus import Corpus
from snugtune.data.packing import Floats, Ints
from snugtune.spec.errors import OverflowedError, SnugtuneError
from snugtune.step.engines.engine import Engine
from snugtune.trainer.feeds.feed import own_batches

_FORMAT_VERSION = 1


class Reference:
    """It has two figures for each row: of a pair's answers, or of a labelled answer and of a mismatched one."""

    def __init__(self, engine: Engine, corpus: Corpus, is_trained_on: bool, max_length: int) -> None:
        self._engine, self.corpus, self.is_trained_on, self._max_length = (
            engine,
            corpus,
            is_trained_on,
            max_length,
        )
        self.values = np.full((len(corpus), 2), np.nan)
        order = np.random.default_rng([engine.network.runtime.job.seed, 4]).permutation(len(corpus))
        # Whose answer each prompt is mismatched with.
        self._partners = np.roll(order, 1)[np.argsort(order)]

    def lacks(self, rows: Ints) -> bool:
        return bool(np.isnan(self.values[rows]).any())

    def compute(self, rows: Ints) -> None:
        own = self._scores(self.corpus, rows)
        self.values[rows] = own if self.corpus.forks is not None else np.hstack([own, self._mismatched(rows)])
        if not np.isfinite(self.values[rows]).all():
            dtype = self._engine.network.runtime.setup.dtype
            raise (OverflowedError if dtype == "fp16" else SnugtuneError)(
                f"The model's log-probabilities are not finite in {dtype}, before any training.",
                "Its weights may be damaged." if dtype == "fp32" else "Add: --set dtype=fp32",
            )

    def divergence(self, rows: Ints) -> float:
        """KTO's estimate of how far the model has moved, from answers that do not belong to their prompts."""
        return max(0.0, float((self._mismatched(rows)[:, 0] - self.values[rows, 1]).mean()))

    def mismatched(self, rows: Ints) -> Corpus:
        prompts = [self.corpus.prompt_and_answer(row)[0] for row in rows]
        answers = [self.corpus.prompt_and_answer(row)[1] for row in self._partners[rows]]
        if not (is_seq2seq := bool(self.corpus.sizes[0, 1])):
            answers = [
                each[: self._max_length - len(prompt)] for prompt, each in zip(prompts, answers, strict=True)
            ]
        return Corpus.of(prompts, answers, is_seq2seq)

    def _mismatched(self, rows: Ints) -> Floats:
        return self._scores(self.mismatched(rows), np.arange(len(rows)))

    def _scores(self, corpus: Corpus, rows: Ints) -> Floats:
        """Over all processes, with a column for each answer of a row."""
        engine, chosen = self._engine, corpus.select(rows)
        batches = list(own_batches(engine, chosen, np.arange(len(rows)), self.is_trained_on))
        sums = np.zeros((len(rows), 1 if corpus.forks is None else 2))
        for batch, tokens in zip(batches, engine.log_probabilities(batches), strict=True):
            if not batch.is_filler:
                sums[batch.indices] = batch.summed(tokens)
        return np.reshape(engine.group.sum(*sums.ravel().tolist()), sums.shape)


def load(path: Path, key: str, references: list[Reference]) -> None:
    """What is missing, damaged or from another job is simply computed again."""
    with (
        contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
        np.load(path) as saved,
    ):
        if (saved["format_version"], saved["key"]) == (_FORMAT_VERSION, key):
            for number, reference in enumerate(references):
                reference.values[:] = saved[f"arr_{number}"]


def save(path: Path, key: str, references: list[Reference]) -> None:
    # The run can do without it.
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        np.savez(path, *(each.values for each in references), format_version=_FORMAT_VERSION, key=key)
