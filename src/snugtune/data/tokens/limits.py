"""How long an example may be."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugtune.data.tokens.forking import read_lengths
from snugtune.data.tokens.store import Kind
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding
from snugtune.spec.job import Job
from snugtune.spec.model_facts import ModelFacts

# For a model that names no length, as with T5's relative positions.
_MOST_POSITIONS = 2**15
_DOCUMENT_WINDOW = 1024
_ROUND_TO = 16
_MOST_ROPE_SCALING = 1024


@dataclass(frozen=True)
class Limits:
    max_length: int
    max_target_length: int | None
    # Whether every example that is over a limit is left out, held-out ones too.
    keeps_whole: bool


def check_limits(job: Job, model: ModelFacts) -> list[Finding]:
    """Judge the job's limits, which needs no data."""
    findings = []
    given = {"--max-length": job.max_length}
    if model.is_seq2seq:
        given["--max-target-length"] = job.max_target_length
    elif job.max_target_length is not None and job.objective != "grpo":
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
    """The user's limits, or ones that keep whole every example that the model can hold."""
    most, target_limit = model.max_positions or _MOST_POSITIONS, model.is_seq2seq and job.max_target_length
    keeps_whole = job.drop_long == "all" or not (job.max_length or target_limit)
    longest = np.ones(2, np.int64)
    for table in tables:
        sizes = np.stack([table["source_length"], read_lengths(table) - table["source_length"]])
        np.minimum(sizes, min(_DOCUMENT_WINDOW, most), out=sizes, where=table["kind"] == Kind.DOCUMENT)
        longest = np.maximum(
            longest, sizes.max(1, initial=1, where=(sizes <= most).all(0) | (not keeps_whole))
        )
    source, rest = np.minimum(-(-longest // _ROUND_TO) * _ROUND_TO, most).tolist()
    if model.is_seq2seq:
        return Limits(job.max_length or source, target_limit or rest, keeps_whole)
    return Limits(job.max_length or rest, None, keeps_whole)
