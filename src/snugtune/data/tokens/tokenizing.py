"""The passes over the records: one to decide on a repair and one to tokenize, both cached."""

from __future__ import annotations

import hashlib
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from snugtune.data.tokens import repair
from snugtune.data.tokens.encoder import Encoder
from snugtune.data.tokens.examples import ExampleMaker
from snugtune.data.tokens.notices import counted, in_rows
from snugtune.data.tokens.store import Store, Writer, cached, key_of
from snugtune.data.tokens.survey import LossSurvey
from snugtune.spec.findings import Finding
from snugtune.spec.job import Job
from snugtune.spec.model_facts import ModelFacts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from snugtune.data.sources import Part


def repair_if_lossy(
    tokenizer: PreTrainedTokenizerBase, parts: list[Part], job: Job, model: ModelFacts
) -> tuple[PreTrainedTokenizerBase, set[int], list[Finding]]:
    """The tokenizer to use, the ids that only its repair gives, and what to tell the user."""
    encoder = Encoder(tokenizer)
    if not job.repair_tokenizer or not repair.can_be_repaired(encoder):
        return tokenizer, set(), []

    def survey_parts(_: Writer) -> dict[str, Any]:
        survey = LossSurvey(encoder)
        for part in parts:
            for record in part.source.records():
                survey.observe(record)
        if survey.first is None:
            return {}
        rows = repair.choose_rows(encoder, survey, model)
        message = (
            f"The tokenizer loses {survey.description()} ({in_rows(survey.rows, survey.first)}). It is "
            f"repaired with {counted(len(rows), 'new token')}, which take unused places in its vocabulary. "
            "Training saves it with the result, so load the tokenizer from there."
        )
        finding = Finding(code="tokenizer-repaired", severity="note", message=message, line=survey.first.line)
        return {"rows": list(rows.items()), "finding": finding.model_dump()}

    notes = cached(_key("repair", encoder, parts, job, model), survey_parts).notes
    if not notes:
        return tokenizer, set(), []
    rows = dict(notes["rows"])
    tokenizer = repair.repaired(encoder, rows, model)
    return tokenizer, repair.repaired_ids(tokenizer, rows), [Finding(**notes["finding"])]


def tokenize(encoder: Encoder, part: Part, job: Job, model: ModelFacts) -> Store:
    """All of the part's examples, whole. The notes hold its `dropped` rows, `findings` and `ChatFormat.unwritten`."""

    def write(writer: Writer) -> dict[str, Any]:
        maker = ExampleMaker(encoder, job, is_seq2seq=model.is_seq2seq)
        maker.write(part.source.records(), writer)
        noticed = maker.notices.findings()
        unknown = [finding for finding in noticed if finding.code == "unknown-tokens"]
        lossy = _lossy_findings(encoder, maker.survey, job) or [
            finding.model_copy(update={"code": "lossy-tokenizer"}) for finding in unknown
        ]
        findings = [*part.source.findings, *lossy, *(each for each in noticed if each not in unknown)]
        dropped = sum(
            map(
                maker.notices.count,
                ("nothing-to-train", "untokenizable-rows", "rejected-rows", "same-answers"),
            )
        )
        return {
            "unwritten": sorted(maker.chat.unwritten) if maker.chat else [],
            "dropped": part.source.skipped + dropped,
            "findings": [finding.model_dump() for finding in findings],
        }

    return cached(_key("examples", encoder, [part], job, model), write)


def _lossy_findings(encoder: Encoder, survey: LossSurvey, job: Job) -> list[Finding]:
    if survey.first is None:
        return []
    message = (
        f"The tokenizer loses {survey.description()} ({in_rows(survey.rows, survey.first)}), "
        "so the model can neither read nor write them."
    )
    fix = "The model has no rows free for them: replace them in the data, or use another model."
    if not repair.can_be_repaired(encoder):
        fix = "This kind of tokenizer cannot be repaired: replace them in the data, or use another model."
    elif not job.repair_tokenizer:
        fix = "Leave out --no-repair-tokenizer to give them tokens."
    return [
        Finding(code="lossy-tokenizer", severity="warning", message=message, fix=fix, line=survey.first.line)
    ]


def _key(purpose: str, encoder: Encoder, parts: list[Part], job: Job, model: ModelFacts) -> str:
    tokenizer = encoder.tokenizer
    rules = (
        encoder.backend.to_str()
        if encoder.backend is not None
        else str(sorted(tokenizer.get_vocab().items()))
    )
    return key_of(
        purpose,
        # Findings quote the file's name.
        [(part.name, part.source.fingerprint) for part in parts],
        (job.prompt, job.response, job.skip_bad_rows, job.repair_tokenizer, job.objective),
        (model.is_seq2seq, model.vocab_size),
        hashlib.sha256(rules.encode()).hexdigest(),
        (type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.chat_template, encoder.date),
        (encoder.frame(), encoder.frame(as_target=True), tokenizer.split_special_tokens),
        [version(package) for package in ("transformers", "tokenizers")],
    )
