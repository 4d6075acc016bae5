"""Which rows the held-out loss is taken on."""

import numpy as np
import pytest

from snugtune.data.corpus import Corpus
from snugtune.data.held_out import HeldOut, Question
from snugtune.data.records import Record
from snugtune.data.tokens.store import ROW
from snugtune.data.trained_rows import Rows
from snugtune.inference.evaluation.comparing import Performance, compare
from snugtune.spec.job import Job


@pytest.mark.parametrize(("with_answer", "loss", "verdict"), [(0, None, "inconclusive"), (8, 1.0, "better")])
def test_a_prompt_with_no_answer_has_no_loss_even_if_nothing_is_generated(with_answer, loss, verdict):
    table, prompt = np.zeros(16, ROW), np.array([5, 6])
    table["content"] = range(16)
    questions = [
        Question(row, "Why?", "So." * (row < with_answer), prompt, row, Record("rows", row, row={}))
        for row in range(16)
    ]
    rows = Rows(Corpus.of([prompt] * 16, [[1]] * 16, is_seq2seq=False), table)
    held_out = HeldOut(Job(model="any", objective="grpo"), rows, questions, is_named=False)
    tuned = np.where(np.arange(16) < with_answer, 1.0, 9.0)[:, None]
    base = Performance(np.full((16, 1), 2.0), [], [])
    result = compare(held_out, [], base, Performance(tuned, [], []), (), are_scored=False)
    assert (result.tuned.loss, result.verdict) == (loss, verdict)
