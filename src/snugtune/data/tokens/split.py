"""Choosing held-out examples that training has not seen in any form."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugtune.data.tokens.store import Kind
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding
from snugtune.spec.job import Job

_FEWEST_TO_SPLIT = 10
_SHARE = 0.05
_MOST = 256


def held_out_rows(table: NDArray[Any], job: Job, subject: str, findings: list[Finding]) -> NDArray[np.int64]:
    """In order. Where no fair split exists there are none, and a finding says so."""
    asked, rows = job.held_out, np.zeros(0, dtype=np.int64)
    is_enough = len(table) >= (2 if asked else _FEWEST_TO_SPLIT)
    share, most = (_SHARE, _MOST) if not asked else (asked, len(table)) if asked < 1 else (1, int(asked))
    wanted = min(max(round(share * len(table)), 1), most)
    if is_enough:
        rows = (
            _by_hash(table, job.seed, share, most)
            if job.split == "hash"
            else _by_shuffle(table, wanted, job.seed)
        )
    if asked and len(table) <= max(wanted, len(rows)):
        message = f"--held-out {asked:g} leaves none of the {len(table):,} examples of {subject} to train on."
        raise InputError(message, "Give a lower --held-out.")
    if is_enough and not len(rows):
        # One long text: its last windows are held out, unless the file repeats it.
        last = table[table["content"] == table["content"][-1]]
        if last["kind"][0] == Kind.DOCUMENT and len(last) > wanted and len(set(last["line"].tolist())) == 1:
            rows = np.arange(len(table) - wanted, len(table))
    if not len(rows):
        reason = "are too much alike" if is_enough else "are too few"
        message = (
            f"The examples of {subject} {reason} to hold any out, so the models are not compared on them."
        )
        fix = "Pass --eval-data FILE to compare them."
        findings.append(Finding(code="nothing-held-out", severity="note", message=message, fix=fix))
    return rows


def rows_to_set_aside(trained: NDArray[np.int64], table: NDArray[Any], job: Job) -> NDArray[np.int64]:
    """Of the rows that would be trained on, by the same rules as those that are held out, with another seed."""
    distinct, rows = np.unique(trained), np.zeros(0, np.int64)
    if (job.set_aside or 0) < len(distinct):
        alike = job.model_copy(update={"held_out": job.set_aside, "seed": job.seed + 1, "split": "hash"})
        rows = distinct[held_out_rows(table[distinct], alike, "the data", [])]
    if not len(rows):
        raise InputError(
            f"The training examples ({len(distinct):,}) are too few or too much alike to set {job.set_aside:,} "
            "of them aside, which a sweep needs to choose on.",
            "Give more data." if job.set_aside == 1 else "Give a lower --set-aside, or more data.",
        )
    return rows


def _by_hash(table: NDArray[Any], seed: int, share: float, most: int) -> NDArray[np.int64]:
    """Each family of like rows draws a lot, a number that is hashed from its own text, so other rows do not move it."""
    # Rows that open with the same question are usually branches of one conversation. Where most rows do
    # ("Hi", or one instruction for all), only true duplicates are kept together.
    _, openings, counts = np.unique(table["opening"], return_inverse=True, return_counts=True)
    likeness = np.where(counts[openings] > len(table) / 2, table["content"], table["opening"])
    families = _families(likeness, table["group"])
    _, firsts, sizes = np.unique(families, return_index=True, return_counts=True)
    lots = _lots(likeness[firsts], seed)
    order = np.argsort(lots, kind="stable")
    order = order[sizes[order] <= max(1, min(len(table) // 4, 2 * most))]
    # The lowest lot is always taken, and none past the most rows. An added row can then push one that was
    # held out into training, but none the other way.
    is_taken = (lots[order] < share) & (np.cumsum(sizes[order]) - sizes[order] < most)
    is_taken[:1] = True
    return np.flatnonzero(np.isin(families, order[is_taken]))


def _lots(hashes: NDArray[np.int64], seed: int) -> NDArray[np.float64]:
    """From 0 to 1. The hashes are even already, and an odd multiplier shuffles them anew for each seed."""
    multiplier = int.from_bytes(hashlib.blake2b(str(seed).encode(), digest_size=8).digest(), "little") | 1
    return hashes.view(np.uint64) * np.uint64(multiplier) / 2.0**64


def _by_shuffle(table: NDArray[Any], wanted: int, seed: int) -> NDArray[np.int64]:
    """Exactly the share, drawn from all rows at once, as runs of format 1 did."""
    for likeness in ("opening", "content"):
        families = _families(table[likeness], table["group"])
        sizes = np.bincount(families)
        is_usable = sizes.max() <= len(table) / 2 or likeness == "content"
        if is_usable and (chosen := _draw(sizes, wanted, len(table), seed)):
            return np.flatnonzero(np.isin(families, chosen))
    return np.zeros(0, dtype=np.int64)


def _families(likeness: NDArray[np.int64], groups: NDArray[np.int64]) -> NDArray[np.int64]:
    """Numbers from 0, equal for rows that a chain of equal likenesses and equal groups connects."""
    families = np.unique(likeness, return_inverse=True)[1]
    grouped = np.flatnonzero(groups)
    if not len(grouped):
        return families
    parents = list(range(int(families.max()) + 1))

    def root(family: int) -> int:
        while parents[family] != family:
            parents[family] = parents[parents[family]]
            family = parents[family]
        return family

    first_of_group: dict[int, int] = {}
    for group, family in zip(groups[grouped].tolist(), families[grouped].tolist(), strict=True):
        parents[root(family)] = root(first_of_group.setdefault(group, family))
    roots = np.array([root(family) for family in range(len(parents))])
    return np.unique(roots[families], return_inverse=True)[1]


def _draw(sizes: NDArray[np.int64], wanted: int, total: int, seed: int) -> list[int]:
    order = np.random.default_rng(seed).permutation(len(sizes))
    most = wanted + wanted // 2
    chosen, taken = [], 0
    for family in order[sizes[order] <= most]:
        if taken + sizes[family] <= most:
            chosen.append(int(family))
            taken += int(sizes[family])
            if taken >= wanted:
                break
    smallest = int(order[sizes[order].argmin()])
    return chosen or ([smallest] if sizes[smallest] <= min(total // 4, 2 * _MOST) else [])


def telling_openings(openings: NDArray[np.int64]) -> NDArray[np.int64]:
    """An opening that most of the data shares is a greeting or an instruction, not a leak."""
    distinct, counts = np.unique(openings, return_counts=True)
    return distinct[counts <= max(len(openings) // 2, 1)]


def overlap_findings(train: NDArray[Any], held_out: NDArray[Any], subject: str) -> list[Finding]:
    copies = np.isin(held_out["content"], train["content"])
    seen = copies | np.isin(held_out["opening"], telling_openings(train["opening"]))
    if not seen.any():
        return []
    line = int(held_out["line"][seen][0])
    message = (
        f"The training data overlaps {seen.sum():,} of the {len(held_out):,} examples of {subject}: "
        f"{copies.sum():,} duplicated, {(seen & ~copies).sum():,} with the same opening prompt "
        f"(first at line {line}). The duplicates are left out of the scores, and scores on the others may be too good."
    )
    fix = "Remove them from one of the two files."
    return [Finding(code="eval-overlap", severity="warning", message=message, fix=fix, line=line)]
