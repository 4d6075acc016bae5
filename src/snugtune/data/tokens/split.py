"""Choosing held-out examples that training has not seen in any form."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugtune.data.tokens.store import Kind
from snugtune.spec.findings import Finding

FEWEST_TO_SPLIT = 10
_SHARE = 0.05
_MOST = 256


def held_out_rows(table: NDArray[Any], seed: int) -> NDArray[np.int64]:
    """About 5% of the rows, in order, or none where no fair split exists."""
    nothing = np.zeros(0, dtype=np.int64)
    if len(table) < FEWEST_TO_SPLIT:
        return nothing
    wanted = min(max(round(_SHARE * len(table)), 1), _MOST)
    # Rows that open with the same question are usually branches of one conversation. Where most rows do
    # ("Hi", or one instruction for all), only true duplicates are kept together.
    for likeness in ("opening", "content"):
        families = _families(table[likeness], table["group"])
        sizes = np.bincount(families)
        if sizes.max() <= len(table) / 2 or likeness == "content":
            chosen = _draw(sizes, wanted, len(table), seed)
            if chosen:
                return np.flatnonzero(np.isin(families, chosen))
    # One long text: its last windows are held out, unless the file repeats it.
    last = table[table["content"] == table["content"][-1]]
    if last["kind"][0] == Kind.DOCUMENT and len(last) > wanted and len(set(last["line"].tolist())) == 1:
        return np.arange(len(table) - wanted, len(table))
    return nothing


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


def overlap_findings(train: NDArray[Any], held_out: NDArray[Any], subject: str) -> list[Finding]:
    copies = np.isin(held_out["content"], train["content"])
    # An opening that much of the data shares is a greeting or an instruction, not a leak.
    openings, counts = np.unique(train["opening"], return_counts=True)
    seen = copies | np.isin(held_out["opening"], openings[counts <= max(len(train) // 2, 1)])
    if not seen.any():
        return []
    line = int(held_out["line"][seen][0])
    message = (
        f"The training data overlaps {seen.sum():,} of the {len(held_out):,} examples of {subject}: "
        f"{copies.sum():,} duplicated, {(seen & ~copies).sum():,} with the same opening prompt "
        f"(first at line {line}). Scores on them are too good."
    )
    fix = "Remove them from one of the two files."
    return [Finding(code="eval-overlap", severity="warning", message=message, fix=fix, line=line)]
