"""From a job's data to the tokens that it trains on."""

from __future__ import annotations

import datetime
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from snugtune.data.corpus import Corpus
from snugtune.data.objective import (
    balance_findings,
    require_feedback,
    sampling_limit,
    with_objective,
)
from snugtune.data.packing import Ints
from snugtune.data.sources import Part, mix, open_parts
from snugtune.data.tokenizer import (
    check_token,
    check_vocabulary,
    ensure_chat_template,
    ensure_end_token,
    load_tokenizer,
)
from snugtune.data.tokens import showing, stopping
from snugtune.data.tokens.chat_format import ChatFormat
from snugtune.data.tokens.encoder import Encoder
from snugtune.data.tokens.fitting import Fitted, fit
from snugtune.data.tokens.limits import check_limits, choose_limits
from snugtune.data.tokens.repair import added_ids
from snugtune.data.tokens.split import rows_to_set_aside
from snugtune.data.tokens.store import Kind, Store
from snugtune.data.tokens.template_traits import TemplateRefusal
from snugtune.data.tokens.templates import set_template_arguments, shorten_generation_prompt
from snugtune.data.tokens.tokenizing import repair_if_lossy, tokenize
from snugtune.data.tokens.translating import settle_languages
from snugtune.data.trained_rows import Rows, TrainedRows
from snugtune.spec.data_report import DataReport
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding, gravest_first
from snugtune.spec.job import Job
from snugtune.spec.model_facts import ModelFacts
from snugtune.spec.using import PromptForm

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Prepared:
    train: Corpus
    held_out: Corpus | None
    # Repaired where the data needed it, and with the chat template that was used.
    tokenizer: PreTrainedTokenizerBase
    # Trained tokens that the model has never learned to write. Their rows of the head must be trained.
    new_token_ids: tuple[int, ...]
    stop_ids: tuple[int, ...]
    # For an encoder-decoder this limits the source alone.
    max_length: int
    max_target_length: int | None
    report: DataReport
    facts: ModelFacts
    # What generation must know of the data: whether it has prompts, and how a row became one.
    is_chat: bool = True
    prompt_form: PromptForm | None = None
    # What each store knows of its examples: that of `train` first, and that of `held_out` last.
    tables: tuple[NDArray[Any], ...] = ()
    by_source: dict[str, Ints] = field(default_factory=dict)
    # Settings that the job left open, as a job file must give them to get these tokens again.
    settled: dict[str, Any] = field(default_factory=dict)
    # What a sweep chooses on. They come from the same store as `train`.
    set_aside: Corpus | None = None

    def setting_aside(self, job: Job) -> Prepared:
        if job.set_aside is None or self.set_aside is not None:
            return self
        rows = rows_to_set_aside(self.train.rows, self.tables[0], job)
        rest = self.train.rows[~np.isin(self.train.rows, rows)]
        return replace(self, train=self.train.of_rows(rest), set_aside=self.train.of_rows(rows))

    @property
    def planned_sizes(self) -> Ints:
        """The `Corpus.sizes` of what is trained on: under GRPO, each prompt with an answer that runs to the limit."""
        if self.report.objective != "grpo":
            return self.train.sizes
        prompts = self.train.sizes[:, 0] - self.train.sizes[:, 2]
        answers = np.minimum(
            np.full_like(prompts, self.max_target_length), self.facts.room_to_answer(prompts)
        )
        return np.stack([prompts + answers, self.train.sizes[:, 1], answers], axis=1)

    @property
    def held_out_rows(self) -> Rows | None:
        return None if self.held_out is None else Rows(self.held_out, self.tables[-1])

    def added_to(self, earlier: TrainedRows, job: Job) -> TrainedRows:
        """What a model has seen once it is trained on this too. That includes the rows that a sweep chose it on."""
        seen = self.train.of_rows(
            np.concatenate([each.rows for each in (self.train, self.set_aside) if each])
        )
        split_off = self.held_out_rows if self.report.held_out_is_split else None
        return earlier.after(Rows(seen, self.tables[0]), split_off, (job.prompt, job.response))


def prepare(job: Job, model: ModelFacts, *, show: int = 0) -> Prepared:
    job = with_objective(job)
    objective = job.objective
    assert objective != "auto"
    findings = check_limits(job, model)
    require_feedback(parts := open_parts(job), job)
    tokenizer = load_tokenizer(job)
    check_vocabulary(tokenizer, model)
    ensure_end_token(tokenizer, model)
    if settled := settle_languages(tokenizer, job, parts):
        parts = open_parts(job := job.model_copy(update=settled))
    if "strftime_now" in str(tokenizer.chat_template):
        settled["template_date"] = job.template_date or datetime.date.today()
    had_template = bool(tokenizer.chat_template)
    tokenizer, new_ids, repair_findings = repair_if_lossy(tokenizer, parts, job, model)
    ensure_chat_template(tokenizer, model)
    set_template_arguments(tokenizer, job.template_arg)
    encoder = Encoder(tokenizer, settled.get("template_date"))
    if job.adapter is not None:
        # An earlier run's repair may have made tokens that only this data uses.
        new_ids |= added_ids(encoder)
    end_id = end_of_answer(encoder, model)

    stores = [tokenize(encoder, part, job, model) for part in parts]
    for part, store in zip(parts, stores, strict=True):
        check_token(tokenizer, model, store.largest_id)
        read = [Finding(**finding) for finding in store.notes["findings"]]
        require_examples(store, part, read)
        findings += [finding for finding in read if finding not in findings]
    findings += repair_findings

    limits = choose_limits(job, model, [store.table for store in stores])
    before, after = encoder.frame()
    fitted: list[Fitted] = []
    for part, store in zip(parts, stores, strict=True):
        drop_long = bool(job.drop_long) and part.role != "held_out"
        fitted.append(fit(store, limits, (len(before), len(after)), model, part.name, drop_long))
        require_examples(fitted[-1].store, part, fitted[-1].findings)
        findings += fitted[-1].findings

    if limits.keeps_whole and any(each.dropped for each in fitted):
        settled["drop_long"] = "all"

    mixed = mix(parts, [each.store for each in fitted], job)
    data, whole, train, held_out = mixed.stores[0], mixed.whole, mixed.train, mixed.held_out
    findings += mixed.findings
    is_split = held_out is not None and any(part.role == "split" for part in parts)
    count = sum(part.role != "held_out" for part in parts)
    shapes = [f"{part.name}: " * (count > 1) + part.source.shape for part in parts[:count]]
    forms = {part.source.prompt_form for part in parts[:count]}

    has_chat = bool((data.table["kind"] == Kind.CONVERSATION).any())
    if has_chat and not had_template:
        message = "The model has no chat template, so it gets a plain one, which is saved with the result."
        findings.append(Finding(code="chat-template-added", severity="note", message=message))
    ending, *others = {each for store in stores[:count] for each in store.notes["unwritten"]} or {""}
    if ending and not others:
        shorten_generation_prompt(tokenizer, ending)
        message = (
            f"The chat template's generation prompt ends in {ending!r}, but no answer in the data begins that way. "
            "The template that is saved with the result leaves that out, and so prompts the model as it was trained."
        )
        findings = [each for each in findings if each.code != "prompt-differs"]
        findings.append(Finding(code="prompt-shortened", severity="note", message=message))
    if has_chat and stopping.is_never_trained(encoder, job, model, end_id):
        new_ids.add(end_id)
        message = (
            f"The chat template ends a turn with {encoder.decode([end_id])}, which is not among the "
            "model's own end tokens. The model is trained to write it, and generation stops there."
        )
        findings.append(Finding(code="untrained-end-token", severity="note", message=message))

    findings += balance_findings(train, job)
    target_limit = sampling_limit(train, job, model) if job.objective == "grpo" else limits.max_target_length
    report = DataReport(
        shape="; ".join(shapes),
        objective=objective,
        examples=len(whole),
        held_out=len(held_out) if held_out else 0,
        held_out_is_split=is_split,
        dropped=sum(stores[n].notes["dropped"] + fitted[n].dropped for n in range(count)),
        truncated=sum(each.truncated for each in fitted[:count]),
        tokens=int(data.table["length"][whole.rows].sum(dtype=np.int64)),
        trained_tokens=int(whole.trained_counts[whole.rows].sum(dtype=np.int64)),
        max_length=limits.max_length,
        max_target_length=target_limit,
        findings=tuple(sorted(findings, key=gravest_first)),
        shown=tuple(showing.shown_example(encoder, whole, index) for index in range(min(show, len(whole)))),
        histogram=showing.histogram(data.table["length"][whole.rows]),
    )
    return Prepared(
        train=train,
        held_out=held_out,
        tokenizer=tokenizer,
        new_token_ids=_trained_among(new_ids, data, held_out if is_split else None),
        stop_ids=stopping.stop_ids(encoder, model, end_id),
        max_length=limits.max_length,
        max_target_length=target_limit,
        report=report,
        facts=model,
        is_chat=bool((data.table["kind"] != Kind.DOCUMENT).any()),
        prompt_form=forms.pop() if len(forms) == 1 else None,
        tables=tuple(store.table for store in mixed.stores),
        by_source=mixed.by_source,
        settled=settled,
    ).setting_aside(job)


def end_of_answer(encoder: Encoder, model: ModelFacts) -> int:
    """The token that training puts after an answer."""
    if model.is_seq2seq:
        return encoder.tokenizer.eos_token_id
    try:
        return encoder.tokenizer.convert_tokens_to_ids(ChatFormat(encoder).end_token)
    except TemplateRefusal as refusal:
        raise InputError(
            f"The tokenizer's chat template fails on a plain question and answer: {refusal}",
            "Mend or remove the template in the tokenizer's folder, or pass another --tokenizer.",
        ) from refusal


def require_examples(store: Store, part: Part, findings: list[Finding]) -> None:
    if not len(store.table):
        reasons = [finding for finding in findings if finding.severity != "note"]
        raise InputError(
            " ".join([f"No example is left in {part.name}.", *(each.message for each in reasons)]),
            " ".join(each.fix for each in reasons if each.fix),
        )


def _trained_among(ids: set[int], data: Store, split_off: Corpus | None) -> tuple[int, ...]:
    only_scored: Counter[int] = Counter()
    if ids and split_off is not None:
        for tokens, trained in map(split_off.example, range(len(split_off))):
            only_scored.update(tokens[trained].tolist())
    return tuple(token for token in sorted(ids) if data.trained_ids.get(token, 0) > only_scored[token])
