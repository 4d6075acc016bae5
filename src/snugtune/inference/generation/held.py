"""Holding an answer to a set of labels."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from snugtune.data.prompting import Prompter


class HeldToLabels:
    """Allows only the tokens that go on to spell a label, as training wrote it.

    It takes the place of the model's own rules, since a least length or a ban on repeats could forbid every label.
    """

    def __init__(self, labels: Sequence[str], prompter: Prompter, stop_ids: Sequence[int]) -> None:
        spellings = [prompter.answer_ids(label) for label in labels]
        # One more than the longest, since an answer that fills its limit may count as cut.
        self.limit, self._stop_ids = max(map(len, spellings)) + 1, list(stop_ids)
        following: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for ids in spellings:
            for place, token in enumerate(ids):
                following[tuple(ids[:place])].add(token)
        self._following = {start: sorted(tokens) for start, tokens in following.items()}

    def apply(self, logits_V: torch.Tensor, answer: Sequence[int]) -> None:
        """In place, for the token after this answer. One that has ended may still be in its batch."""
        allowed_A = torch.tensor(self._following.get(tuple(answer), self._stop_ids), device=logits_V.device)
        kept_A = logits_V[allowed_A]
        logits_V.fill_(-math.inf)[allowed_A] = kept_A
