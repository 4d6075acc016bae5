"""Whether tuning has moved a model towards the better answers of pairs, or of rows that are labelled true and false.

An answer's implicit reward is how much likelier the tuned model finds it than the base does, in nats, times beta.
The base model ties with itself, and so has an accuracy of one half and no margin.
"""

import numpy as np

from snugtune.data.corpus import Corpus
from snugtune.data.packing import Floats, Ints
from snugtune.inference.evaluation.verdict import Comparison

# Two implicit rewards that are closer than this tie.
_ROUNDING = 1e-6


def answer_counts(corpus: Corpus) -> Ints:
    """The trained tokens of each example's answer, or of each of its two."""
    if corpus.forks is None:
        return corpus.sizes[:, 2:]
    return np.array([[trained.sum() for _, trained in corpus.sequences(row)] for row in range(len(corpus))])


def preference(corpus: Corpus, base: Floats, tuned: Floats, beta: float) -> list[Comparison]:
    """The accuracy and the margin, from each model's loss on each answer. Empty where there is nothing to rank."""
    rewards, is_bad = beta * (base - tuned), corpus.bad
    if corpus.forks is not None:
        margins = rewards[:, 0] - rewards[:, 1]
        right = (margins > _ROUNDING) + 0.5 * (abs(margins) <= _ROUNDING)
    elif is_bad.any() and not is_bad.all():
        right, margins = _unpaired(rewards[:, 0], is_bad)
    else:
        return []
    return [Comparison.of("preference_accuracy", 0.5, right), Comparison.of("margin", 0.0, margins)]


def _unpaired(rewards: Floats, is_bad: np.ndarray) -> tuple[Floats, Floats]:
    """Every good row is ranked against every bad one.

    Each row gives its influence on the mean, as in DeLong's method, so that resampling rows gives a right interval.
    """
    right, margins = np.zeros((2, len(rewards)))
    for own, sign in ((~is_bad, 1), (is_bad, -1)):
        ours, others = sign * rewards[own], np.sort(sign * rewards[~own])
        beaten = np.searchsorted(others, ours - _ROUNDING) + np.searchsorted(
            others, ours + _ROUNDING, "right"
        )
        for result, values in ((right, beaten / 2 / len(others)), (margins, ours - others.mean())):
            result[own] = values.mean() + (values - values.mean()) / own.mean()
    return right, margins


def chosen_likelier(corpus: Corpus, losses: Floats) -> float | None:
    """The share of pairs whose chosen answer the model by itself finds likelier, token for token."""
    if corpus.forks is None:
        return None
    per_token = losses / answer_counts(corpus)
    return float(np.mean(per_token[:, 0] < per_token[:, 1]))
