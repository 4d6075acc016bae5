"""Tokenized examples in flat arrays, which may be memory-mapped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_ROWS_AT_ONCE = 64

# Token ids, and which of them are trained.
Tokens = tuple[NDArray[np.int32], NDArray[np.bool_]]


@dataclass(frozen=True)
class Corpus:
    """Stored example `i` is `tokens[offsets[i]:offsets[i + 1]]`; `rows` lists those in this corpus.

    For an encoder-decoder, the first `source_lengths[i]` tokens are the encoder's input and the rest are the
    target, all trained, with no decoder start token. For a causal model `source_lengths` is zero, and
    `trained` marks the tokens that are predicted from those before them, so never an example's first.
    Every example has at least one trained token.
    """

    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]
    offsets: NDArray[np.int64]
    source_lengths: NDArray[np.int32]
    trained_counts: NDArray[np.int32]
    rows: NDArray[np.int64]
    # A preference pair is its prompt, its chosen answer and its rejected one. These are where the two answers begin.
    forks: NDArray[np.int32] | None = None
    # Under KTO, the examples that are labelled false.
    is_bad: NDArray[np.bool_] | None = None

    @classmethod
    def of(cls, prompts: Sequence[NDArray[Any]], answers: Sequence[ArrayLike], is_seq2seq: bool) -> "Corpus":
        """For examples that are made during a run."""
        parts = [np.asarray(part, np.int32) for pair in zip(prompts, answers, strict=True) for part in pair]
        lengths = np.array(list(map(len, parts)), np.int32)
        return cls(
            tokens=np.concatenate(parts),
            trained=np.repeat(np.arange(len(parts)) % 2 == 1, lengths),
            offsets=np.cumsum([0, *lengths], dtype=np.int64)[::2],
            source_lengths=lengths[::2] * is_seq2seq,
            trained_counts=lengths[1::2],
            rows=np.arange(len(prompts)),
        )

    def __len__(self) -> int:
        return len(self.rows)

    def example(self, index: int) -> Tokens:
        row = self.rows[index]
        span = slice(self.offsets[row], self.offsets[row + 1])
        return self.tokens[span], self.trained[span]

    def sequences(self, index: int) -> list[Tokens]:
        """What the model reads: the example itself, or a pair's prompt with each of its answers."""
        whole = ids, trained = self.example(index)
        if self.forks is None:
            return [whole]
        prompt, fork = self.forks[self.rows[index]]
        rejected = np.r_[:prompt, fork : len(ids)]
        return [(ids[:fork], trained[:fork]), (ids[rejected], trained[rejected])]

    def prompt_and_answer(self, index: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The tokens before the first trained one, and the trained ones."""
        ids, trained = self.sequences(index)[0]
        return ids[: trained.argmax()], ids[trained]

    @cached_property
    def bad(self) -> NDArray[np.bool_]:
        return np.zeros(len(self), bool) if self.is_bad is None else self.is_bad[self.rows]

    def select(self, indices: ArrayLike) -> "Corpus":
        return self.of_rows(self.rows[np.asarray(indices, dtype=np.int64)])

    def of_rows(self, rows: NDArray[np.int64]) -> "Corpus":
        return replace(self, rows=rows)

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """For each example: its tokens in all, its source tokens, and its trained tokens.

        Preference pairs have a fourth column, with the tokens of the longer answer.
        """
        lengths = self.offsets[self.rows + 1] - self.offsets[self.rows]
        columns = [lengths, self.source_lengths[self.rows], self.trained_counts[self.rows]]
        if self.forks is not None:
            prompts, forks = self.forks[self.rows].T
            columns.append(np.maximum(forks - prompts, lengths - forks))
        return np.stack(columns, axis=1)

    @cached_property
    def shared_prefix(self) -> int:
        """How many tokens, none of them trained, every example of a causal model begins with."""
        if len(self) < 2 or self.sizes[:, 1].any():
            return 0
        first, trained = self.example(0)
        shared = min(int(trained.argmax()), int(self.sizes[:, 0].min()))
        for start in range(0, len(self), _ROWS_AT_ONCE):
            places = self.offsets[self.rows[start : start + _ROWS_AT_ONCE], None] + np.arange(shared)
            differs = ((self.tokens[places] != first[:shared]) | self.trained[places]).any(0)
            if not (shared := int(differs.argmax()) if differs.any() else shared):
                break
        return shared
