"""How long an example may be."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugtune.data.tokens.store import Kind
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding
from snugtune.spec.job import Job
from snugtune.spec.model_facts import ModelFacts

# Rows up to these lengths are never outliers. An encoder-decoder's attention is dense, so its bar is lower.
_ORDINARY_CAUSAL = 2048
_ORDINARY_SEQ2SEQ = 1024
_DOCUMENT_WINDOW = 1024
_ROUND_TO = 16
_MOST_ROPE_SCALING = 1024


@dataclass(frozen=True)
class Limits:
    max_length: int
    max_target_length: int | None


def check_limits(job: Job, model: ModelFacts) -> list[Finding]:
    """Judge the job's limits, which needs no data."""
    findings = []
    given = {"--max-length": job.max_length}
    if model.is_seq2seq:
        given["--max-target-length"] = job.max_target_length
    elif job.max_target_length is not None:
        message = (
            "--max-target-length is ignored: a causal model has one limit for prompt and answer together."
        )
        findings.append(
            Finding(code="no-target-limit", severity="warning", message=message, fix="Use --max-length.")
        )
    for flag, limit in given.items():
        if limit is None or model.max_positions is None or limit <= model.max_positions:
            continue
        fix = f"Pass {flag} {model.max_positions} or less."
        if model.positions_are_learned:
            raise InputError(
                f"{flag} is {limit}, but this model has only {model.max_positions} positions.", fix
            )
        # It names no flag, since the length may be the one that `--longest` found.
        message = (
            f"{'Examples' if flag == '--max-length' else 'Answers'} may have {limit:,} tokens, "
            f"but this model was built for {model.max_positions:,}, and reads anything beyond them badly."
        )
        fix += _how_to_stretch(limit / model.max_positions, job)
        findings.append(Finding(code="beyond-model-length", severity="warning", message=message, fix=fix))
    return findings


def _how_to_stretch(ratio: float, job: Job) -> str:
    # The model's length already includes the job's own scaling.
    scaling = job.rope_scaling or 1
    if (factor := math.ceil(ratio * scaling)) > _MOST_ROPE_SCALING:
        return ""
    unless = "" if scaling > 1 else ", unless its config already scales them"
    return f" Or stretch its rotary positions with --rope-scaling {factor}{unless}."


def choose_limits(job: Job, model: ModelFacts, tables: list[NDArray[Any]]) -> Limits:
    """The user's limits, or ones that keep all but outliers whole. The first table is the training data."""
    if model.is_seq2seq:
        sources = [table["source_length"] for table in tables]
        targets = [table["length"] - table["source_length"] for table in tables]
        return Limits(
            job.max_length or _default(sources, _ORDINARY_SEQ2SEQ, model),
            job.max_target_length or _default(targets, _ORDINARY_SEQ2SEQ, model),
        )
    lengths = [
        np.where(
            table["kind"] == Kind.DOCUMENT, np.minimum(table["length"], _DOCUMENT_WINDOW), table["length"]
        )
        for table in tables
    ]
    return Limits(job.max_length or _default(lengths, _ORDINARY_CAUSAL, model), None)


def _default(lengths: list[NDArray[np.int32]], ordinary: int, model: ModelFacts) -> int:
    # Memory is planned for the longest example, so one freak row must not set the limit.
    ceiling = max(ordinary, 2 * int(np.quantile(lengths[0], 0.99, method="lower")))
    limit = min(max(int(each.max(initial=1)) for each in lengths), ceiling)
    limit = -(-limit // _ROUND_TO) * _ROUND_TO
    return min(limit, model.max_positions or limit)
