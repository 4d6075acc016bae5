"""A job's sources of data: opening each, holding rows out of each, and mixing them by weight."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from snugtune.data.corpus import Corpus
from snugtune.data.packing import Ints
from snugtune.data.reading import names
from snugtune.data.reading.locate import sources_in
from snugtune.data.reading.rows import shown_name
from snugtune.data.reading.source import Source, open_source
from snugtune.data.tokens import split
from snugtune.data.tokens.store import Kind, Store, joined
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding
from snugtune.spec.job import Job

_MOST_REPEATED_EXAMPLES = 2**24


@dataclass(frozen=True)
class Part:
    source: Source
    # What messages call it, and the source whose scores it counts for.
    name: str
    origin: str
    role: Literal["train", "split", "held_out"]


@dataclass(frozen=True)
class Mix:
    # The store of `whole` and `train`, and that of `held_out`.
    stores: tuple[Store, Store]
    # Every row of the training data once, before the split.
    whole: Corpus
    train: Corpus
    held_out: Corpus | None
    # With several sources, the hashes of each one's held-out rows.
    by_source: dict[str, Ints]
    findings: list[Finding]


def open_parts(job: Job) -> list[Part]:
    """Each source of training data, and then the held-out data that has files of its own."""
    if job.held_out and (job.eval_data or not job.eval):
        raise InputError(
            f"--held-out cannot be used with --{'eval-data' if job.eval else 'no-eval'}.", "Leave one out."
        )
    parts, validation = [], []
    for name, source in _open_all(job).items():
        own = source.held_out if job.eval and not (job.eval_data or job.held_out) else None
        parts.append(
            Part(
                source,
                shown_name(name),
                name,
                "split" if job.eval and not (job.eval_data or own) else "train",
            )
        )
        validation += [Part(own, f"the validation part of {name}", name, "held_out")] if own else []
    return [*parts, *([open_held_out(job)] if job.eval and job.eval_data else validation)]


def open_held_out(job: Job) -> Part:
    assert job.eval_data is not None
    return Part(
        _open(job, job.eval_data, part="held_out"), shown_name(job.eval_data), job.eval_data, "held_out"
    )


def _open(job: Job, name: str, **changes: Any) -> Source:
    options = job.model_dump(include={"prompt", "response", "skip_bad_rows", "encoding", "objective"})
    return open_source(name, **options | changes)


def _open_all(job: Job) -> dict[str, Source]:
    listed = [each for name in job.sources for each in sources_in(name)[0]]
    if not listed:
        raise InputError("No data was given.", "Name a file, a folder or a hub data set after the model.")
    if len(set(listed)) < len(listed):
        raise InputError(
            f"A source is given twice: {names.listed(listed)}.", "To train on it more often, use --weights."
        )
    if job.weights and len(job.weights) != len(listed):
        message = f"--weights has {len(job.weights)} numbers, for these sources: {names.listed(listed)}."
        raise InputError(message, "Give one for each, in that order.")
    # Templates are for the sources that have their fields, and must suit one.
    suited = {}
    for name in listed if job.prompt or job.response else ():
        with suppress(InputError):
            suited[name] = _open(job, name)
    plain = {"prompt": None, "response": None} if suited else {}
    return {name: suited.get(name) or _open(job, name, **plain) for name in listed}


def mix(parts: list[Part], stores: list[Store], job: Job) -> Mix:
    count, findings = sum(part.role != "held_out" for part in parts), list[Finding]()
    data, scored = (stores[0], stores[-1]) if count == 1 else (joined(stores),) * 2
    if ignored := [each for name in job.sources for each in sources_in(name)[1]] if count > 1 else None:
        message = f"Text files beside the sources are not read: {names.listed(ignored)}."
        findings.append(
            Finding(code="other-files", severity="note", message=message, fix="Name them with --data.")
        )
    trained, held, start = list[Ints](), {}, 0
    for part, store in zip(parts, stores, strict=True):
        rows = start + np.arange(len(store.table))
        start += len(rows) * (count > 1)
        if part.role == "held_out":
            held[part.origin] = rows
            # Held-out parts come last, so the table begins with every row that is trained on.
            findings += split.overlap_findings(data.table[: sum(map(len, trained))], store.table, part.name)
            continue
        trained.append(rows)
        if part.role == "split":
            held[part.origin] = rows[split.held_out_rows(store.table, job, part.name, findings)]
    held = {name: rows for name, rows in held.items() if len(rows)}
    whole = data.corpus().of_rows(np.concatenate(trained))
    held_rows = np.concatenate([np.zeros(0, np.int64), *held.values()])
    if any(part.role == "split" for part in parts):
        is_out = np.zeros(len(data.table), bool)
        if count > 1:
            # Another source may have a copy of a row that is held out.
            contents = data.table["content"]
            is_out = np.isin(contents, contents[held_rows]) & (data.table["kind"] != Kind.DOCUMENT)
        is_out[held_rows] = True
        trained = [rows[~is_out[rows]] for rows in trained]
    return Mix(
        stores=(data, scored),
        whole=whole,
        train=whole.of_rows(_weighted(trained, job)),
        held_out=(whole if scored is data else scored.corpus()).of_rows(held_rows) if held else None,
        by_source={name: scored.table["content"][rows] for name, rows in held.items() if count > 1},
        findings=findings,
    )


def _weighted(sources: list[Ints], job: Job) -> Ints:
    """An epoch has every row, and repeats those of the sources that would fall short of their share."""
    if not job.weights:
        return np.concatenate(sources)
    scale = max(len(rows) / weight for rows, weight in zip(sources, job.weights, strict=True))
    if scale * sum(job.weights) > sum(map(len, sources)) + _MOST_REPEATED_EXAMPLES:
        message = f"--weights would repeat examples over {_MOST_REPEATED_EXAMPLES:,} times in an epoch."
        raise InputError(message, "Give weights that are nearer to the sources' sizes.")
    shuffle = np.random.default_rng([job.seed, 3]).permutation
    wanted = (
        round(scale * weight) * bool(len(rows)) for rows, weight in zip(sources, job.weights, strict=True)
    )
    return np.concatenate(
        [np.resize(shuffle(rows), size) for rows, size in zip(sources, wanted, strict=True)]
    )
