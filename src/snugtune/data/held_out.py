"""Held-out data for an evaluation: tokens for the loss, and questions with their answers in the file's own text."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from snugtune.data.corpus import Corpus
from snugtune.data.packing import Ints
from snugtune.data.prepare import Prepared, open_held_out, open_parts, require_examples
from snugtune.data.prompting import Prompter
from snugtune.data.records import Record
from snugtune.data.tokenizer import check_token
from snugtune.data.tokens.encoder import Encoder
from snugtune.data.tokens.examples import hashes
from snugtune.data.tokens.fitting import cut_source, fit
from snugtune.data.tokens.limits import check_limits, choose_limits
from snugtune.data.tokens.tokenizing import tokenize
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding
from snugtune.spec.job import Job
from snugtune.spec.model_facts import ModelFacts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Question:
    line: int
    prompt: str
    expected: str
    ids: Ints


@dataclass(frozen=True)
class HeldOut:
    corpus: Corpus
    # One for each conversation. Documents ask nothing.
    questions: list[Question]
    # Whether the user chose these rows, as against a split or a validation part of the training data.
    is_named: bool
    findings: tuple[Finding, ...] = ()


def held_out_of(job: Job, data: Prepared, model: ModelFacts) -> HeldOut:
    """The examples that a run kept from training. Their text is read again, since tokens may have lost some."""
    assert data.held_out is not None
    records: Iterable[Record] = open_parts(job)[-1].source.records()
    if data.report.held_out_is_split:
        marks = dict.fromkeys(data.held_out_marks)
        lines = {line for line, _ in marks}
        records = (each for each in records if each.line in lines and (each.line, hashes(each)[1]) in marks)
    questions = _questions(records, data.tokenizer, model, data.max_length)
    return HeldOut(data.held_out, questions, is_named=job.eval_data is not None)


def read_held_out(job: Job, tokenizer: PreTrainedTokenizerBase, model: ModelFacts) -> HeldOut:
    """All of `job.eval_data`, under a tokenizer that is settled."""
    findings = check_limits(job, model)
    part, encoder = open_held_out(job), Encoder(tokenizer)
    store = tokenize(encoder, part, job, model)
    check_token(tokenizer, model, store.largest_id)
    for finding in (Finding(**each) for each in store.notes["findings"]):
        if finding.code == "lossy-tokenizer":
            finding = finding.model_copy(update={"fix": "Train with such rows, so that they get tokens."})
        findings.append(finding)
    require_examples(store, part, findings)
    limits = choose_limits(job, model, [store.table])
    before, after = encoder.frame()
    fitted = fit(store, limits, (len(before), len(after)), model, part.name)
    require_examples(fitted.store, part, fitted.findings)
    questions = _questions(part.source.records(), tokenizer, model, limits.max_length)
    return HeldOut(fitted.store.corpus(), questions, is_named=True, findings=(*findings, *fitted.findings))


def _questions(
    records: Iterable[Record], tokenizer: PreTrainedTokenizerBase, model: ModelFacts, max_length: int
) -> list[Question]:
    prompter = Prompter(tokenizer, is_seq2seq=model.is_seq2seq)
    before, after = prompter.encoder.frame()

    def last_question(record: Record) -> Question | None:
        """The latest answer whose prompt is within the limit, after the earlier turns as the file has them."""
        for turn in reversed(range(1, len(record.messages))):
            if record.messages[turn]["role"] != "assistant":
                continue
            asked = record.messages[:turn]
            ids = np.array(prompter.prompt_ids(asked, record.tools), np.int64)
            if model.is_seq2seq:
                has_history = any(message["role"] == "assistant" for message in asked)
                ids = cut_source(ids, max_length, (len(before), len(after)), has_history)
            elif len(ids) >= max_length:
                continue
            lines = [f"{each['role']}: {each.get('content') or ''}" for each in asked]
            prompt = asked[0]["content"] if turn == 1 else "\n".join(lines)
            expected = prompter.expected_text(record.messages[: turn + 1], record.tools)
            return Question(record.line, prompt, expected, ids)
        return None

    questions = []
    for record in records:
        try:
            question = last_question(record)
        except InputError:
            # The template refuses it. Tokenizing has counted it as a bad row, or it would have stopped.
            continue
        if question is not None:
            questions.append(question)
    return questions
