"""A preference pair as one example: the prompt once, then the chosen answer, then the rejected one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugtune.data.corpus import Tokens


def forked(chosen: Tokens, rejected: Tokens) -> tuple[Tokens, int, int] | None:
    """With the prompt's length and the place where the rejected answer begins. None if the answers are the same."""
    sides = [_to_last_trained(*each) for each in (chosen, rejected)]
    if np.array_equal(sides[0][0], sides[1][0]):
        return None
    prompt, answers_begin = (pick(int(trained.argmax()) for _, trained in sides) for pick in (min, max))
    # A token may reach across the prompt's end in one side alone.
    differs = sides[0][0][:prompt] != sides[1][0][:prompt]
    prompt = max(1, int(differs.argmax())) if differs.any() else prompt
    for _, trained in sides:
        trained[prompt:answers_begin] = True
    (ids, trained), (rival_ids, rival_trained) = sides
    both = np.concatenate([ids, rival_ids[prompt:]]), np.concatenate([trained, rival_trained[prompt:]])
    return both, prompt, len(ids)


def _to_last_trained(ids: NDArray[np.int32], trained: NDArray[np.bool_]) -> Tokens:
    end = len(trained) - int(trained[::-1].argmax())
    return ids[:end], trained[:end].copy()


def read_lengths(table: NDArray[Any]) -> NDArray[np.int32]:
    """Of the longest sequence that the model reads in each example: a pair's prompt with its longer answer."""
    lengths, forks = table["length"], table["fork"]
    return np.where(forks > 0, np.maximum(forks, lengths - forks + table["prompt_length"]), lengths)
