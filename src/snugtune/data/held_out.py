"""Held-out data for an evaluation: tokens for the loss, and questions with their answers in the file's own text."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from snugtune.data.corpus import Corpus
from snugtune.data.packing import Ints
from snugtune.data.prepare import Prepared, require_examples
from snugtune.data.prompting import Prompter
from snugtune.data.records import Record, is_trained
from snugtune.data.sources import Part, open_held_out, open_parts
from snugtune.data.tokenizer import check_token
from snugtune.data.tokens.encoder import Encoder
from snugtune.data.tokens.examples import hashes
from snugtune.data.tokens.fitting import cut_source, fit
from snugtune.data.tokens.limits import check_limits, choose_limits
from snugtune.data.tokens.notices import counted
from snugtune.data.tokens.tokenizing import tokenize
from snugtune.data.trained_rows import Rows, TrainedRows
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding
from snugtune.spec.job import Job
from snugtune.spec.model_facts import ModelFacts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# No model is asked to write this much, and scoring against it would take gigabytes.
_LONGEST_ANSWER_CHARACTERS = 200_000


@dataclass(frozen=True)
class Question:
    line: int
    prompt: str
    expected: str
    ids: Ints
    # The hash of its row.
    content: int
    record: Record


@dataclass(frozen=True)
class HeldOut:
    # Whose data and templates they come from.
    job: Job
    rows: Rows
    # One for each conversation. Documents ask nothing.
    questions: list[Question]
    # Whether the user chose these rows, as against a split or a validation part of the training data.
    is_named: bool
    findings: tuple[Finding, ...] = ()
    # Examples that the model was trained on. They are left out, unless there are no others.
    trained_examples: int = 0
    is_all_trained: bool = False
    # With several sources, the hashes of each one's rows.
    by_source: dict[str, Ints] = field(default_factory=dict)

    @property
    def corpus(self) -> Corpus:
        return self.rows.corpus

    def without(self, trained: TrainedRows) -> HeldOut:
        reworded = np.isin(self.rows.column("content"), _reworded(self.job, trained))
        is_seen, total = trained.covers(self.rows) | reworded, len(self.corpus)
        count = int(is_seen.sum())
        if count == total:
            message = f"The model was trained on all {counted(total, 'example')}, so there is no verdict."
            return replace(self._noting(message), trained_examples=count, is_all_trained=True)
        rows = replace(self.rows, corpus=self.corpus.select(np.flatnonzero(~is_seen)))
        kept = set(rows.column("content").tolist())
        questions = [each for each in self.questions if each.content in kept]
        result = replace(self, rows=rows, questions=questions, trained_examples=count)
        if count:
            message = f"The model was trained on {count:,} of the {total:,} examples, so those are left out."
            result = result._noting(message)
        if alike := int((np.isin(rows.column("opening"), trained.openings) & (rows.windows() == 0)).sum()):
            message = f"Training rows begin with the same prompt as {counted(alike, 'scored example')}."
            result = result._noting(f"{message} Scores on them may be too good.")
        return result

    def at_most(self, count: int | None) -> HeldOut:
        """For a run with `--time`: so many of the examples, spread evenly through the data."""
        if count is None or count >= (total := len(self.corpus)):
            return self
        rows = replace(self.rows, corpus=self.corpus.select(np.arange(count) * total // count))
        kept = set(rows.column("content").tolist())
        message = f"To end within --time, the evaluation covers {count:,} of the {total:,} held-out examples."
        fix = "`snugtune eval` scores them all."
        finding = Finding(code="some-rows-scored", severity="note", message=message, fix=fix)
        questions = [each for each in self.questions if each.content in kept]
        return replace(self, rows=rows, questions=questions, findings=(*self.findings, finding))

    def _noting(self, message: str) -> HeldOut:
        finding = Finding(
            code="eval-overlap", severity="warning", message=message, fix="Evaluate on new rows."
        )
        return replace(self, findings=(*self.findings, finding))


def held_out_of(job: Job, data: Prepared, model: ModelFacts) -> HeldOut:
    """The examples that a run kept from training. Their text is read again, since tokens may have lost some."""
    rows = data.held_out_rows
    assert rows is not None
    records = _scored_records(job)
    if data.report.held_out_is_split:
        marks = set(zip(rows.column("line").tolist(), rows.column("content").tolist(), strict=True))
        lines = {line for line, _ in marks}
        records = (each for each in records if each.line in lines and (each.line, hashes(each)[1]) in marks)
    questions = _questions(records, data.tokenizer, job, model, rows, data.max_length)
    return HeldOut(job, rows, questions, is_named=job.eval_data is not None, by_source=data.by_source)


def read_held_out(job: Job, tokenizer: PreTrainedTokenizerBase, model: ModelFacts) -> HeldOut:
    """All of `job.eval_data`, under a tokenizer that is settled."""
    findings = check_limits(job, model)
    part, encoder = open_held_out(job), Encoder(tokenizer, job.template_date)
    store = tokenize(encoder, part, job, model)
    check_token(tokenizer, model, store.largest_id)
    for finding in (Finding(**each) for each in store.notes["findings"]):
        if finding.code == "lossy-tokenizer":
            finding = finding.model_copy(
                update={"fix": "Add training rows that have these characters, so that they get tokens."}
            )
        findings.append(finding)
    require_examples(store, part, findings)
    limits = choose_limits(job, model, [store.table])
    before, after = encoder.frame()
    fitted = fit(store, limits, (len(before), len(after)), model, part.name)
    require_examples(fitted.store, part, fitted.findings)
    rows = Rows(fitted.store.corpus(), fitted.store.table)
    questions = _questions(part.source.records(), tokenizer, job, model, rows, limits.max_length)
    return HeldOut(job, rows, questions, is_named=True, findings=(*findings, *fitted.findings))


def records_of(rows: Rows, parts: list[Part]) -> list[Record]:
    """The record that each of these training examples was made from, read again."""
    marks = list(zip(rows.column("line").tolist(), rows.column("content").tolist(), strict=True))
    records = (record for part in parts if part.role != "held_out" for record in part.source.records())
    found = {(each.line, hashes(each)[1]): each for each in records if not each.is_rejected}
    if not found.keys() >= set(marks):
        raise InputError(f"{parts[0].name} changed while it was being read.", "Run the command again.")
    return [found[mark] for mark in marks]


def _reworded(job: Job, trained: TrainedRows) -> list[int]:
    """The hashes of held-out rows that were trained on as other templates word them."""
    known: set[tuple[str, int, int]] = set()
    for prompt, response in set(trained.templates) - {(job.prompt, job.response)}:
        then = job.model_copy(update={"prompt": prompt, "response": response, "skip_bad_rows": True})
        # Rows that lack those templates' fields are not the ones that they made.
        with suppress(InputError):
            contents = _contents(then)
            known.update(itertools.compress(contents, np.isin(list(contents.values()), trained.contents)))
    return [content for place, content in _contents(job).items() if place in known] if known else []


def _scored_records(job: Job) -> Iterable[Record]:
    """Those of every part that held-out rows come from."""
    parts = open_parts(job) if job.eval_data is None else [open_held_out(job)]
    return (record for part in parts if part.role != "train" for record in part.source.records())


def _contents(job: Job) -> dict[tuple[str, int, int], int]:
    """By each row's file, line, and number within that line."""
    return {
        (*line, number): hashes(record)[1]
        for line, records in itertools.groupby(_scored_records(job), lambda each: (each.file, each.line))
        for number, record in enumerate(records)
    }


def _questions(
    records: Iterable[Record],
    tokenizer: PreTrainedTokenizerBase,
    job: Job,
    model: ModelFacts,
    rows: Rows,
    max_length: int,
) -> list[Question]:
    prompter = Prompter(tokenizer, is_seq2seq=model.is_seq2seq, date=job.template_date)
    before, after = prompter.encoder.frame()
    kept = set(rows.column("content").tolist())

    def last_question(record: Record) -> Question | None:
        """The latest answer whose prompt is within the limit, after the earlier turns as the file has them."""
        for turn in reversed(range(1, len(record.messages))):
            answer = record.messages[turn]
            if not is_trained(answer) or len(answer["content"]) > _LONGEST_ANSWER_CHARACTERS:
                continue
            asked = record.messages[:turn]
            ids = np.array(prompter.prompt_ids(asked, record.tools), np.int64)
            if model.is_seq2seq and job.max_length and job.drop_long != "all":
                has_history = any(message["role"] == "assistant" for message in asked)
                ids = cut_source(ids, max_length, (len(before), len(after)), has_history)
            elif len(ids) + (not model.is_seq2seq) > max_length:
                continue
            lines = [f"{each['role']}: {each.get('content') or ''}" for each in asked]
            prompt = asked[0]["content"] if turn == 1 else "\n".join(lines)
            expected = prompter.expected_text(record.messages[: turn + 1], record.tools)
            return Question(record.line, prompt, expected, ids, hashes(record)[1], record)
        return None

    # Rows that were left out, as too long, as bad answers or as ones that the template refuses, ask nothing.
    asking = (each for each in records if not each.is_rejected and hashes(each)[1] in kept)
    return list(filter(None, map(last_question, asking)))
