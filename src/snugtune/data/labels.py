"""Telling whether the answers in some data are labels: a small, closed set of short names."""

import functools
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from snugtune.data.corpus import Corpus
from snugtune.data.prompting import Prompter

_MOST_LABELS, _MOST_WORDS, _MOST_CHARACTERS = 1000, 6, 80
_LEAST_ROWS_A_LABEL, _LEAST_ROWS = 3, 12
# The share of rows whose answer occurs only once estimates how often a new row would need a new answer.
_MOST_UNSEEN = 0.05
# More numbers than a rating has are amounts, and the next one may lie outside their range.
_MOST_NUMBERS = 20
_NUMBER = re.compile(r"[-+$€£]?[\d.,]+%?")


def labels_among(answers: Iterable[tuple[Hashable, str]], known: Sequence[str] = ()) -> tuple[str, ...]:
    """The labels, or none if these answers are free text. `known` are those of an earlier run.

    Each answer comes with something that identifies its row, since a repeated row shows nothing.
    """
    counts: Counter[str] = Counter()
    seen = set()
    for row, text in answers:
        if (key := hash((row, text))) not in seen:
            seen.add(key)
            counts[text.strip()] += 1
        if not _could_be_label(text.strip()) or len(counts) > _MOST_LABELS:
            return ()
    labels, new = sorted({*counts, *known}), counts.keys() - set(known)
    is_closed = sum(counts[each] == 1 for each in new) <= _MOST_UNSEEN * len(seen)
    has_enough = len(seen) >= max(_LEAST_ROWS_A_LABEL * len(new), 0 if known else _LEAST_ROWS)
    are_amounts = sum(bool(_NUMBER.fullmatch(each)) for each in labels) > _MOST_NUMBERS
    return tuple(labels) if len(labels) > 1 and is_closed and has_enough and not are_amounts else ()


def trained_answers(corpus: Corpus, prompter: Prompter) -> Iterator[tuple[bytes, str]]:
    """As `labels_among` takes them. Reasoning counts as part of an answer, which is then no label."""
    text_of = functools.cache(lambda ids: "\n".join(prompter.read(ids)))
    for tokens, trained in map(corpus.example, range(len(corpus))):
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2).tolist():
            yield tokens[:start].tobytes(), text_of(tuple(tokens[start:end].tolist()))


def _could_be_label(text: str) -> bool:
    """A chat model that learns a few fixed replies must stay free to say other things."""
    is_sentence = text.endswith(tuple(".!?。！？")) and (" " in text or not text.isascii())
    is_short = 0 < len(text) <= _MOST_CHARACTERS and len(text.split()) <= _MOST_WORDS
    return is_short and not is_sentence and "\n" not in text and not text.startswith(("{", "["))
