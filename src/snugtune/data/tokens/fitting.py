"""Fitting examples to the limits: cutting conversations, and splitting documents into windows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugtune.data.corpus import Tokens
from snugtune.data.tokens.forking import forked, read_lengths
from snugtune.data.tokens.limits import Limits
from snugtune.data.tokens.notices import counted
from snugtune.data.tokens.store import Kind, Store, Writer, cached, key_of
from snugtune.spec.findings import Finding
from snugtune.spec.model_facts import ModelFacts

_BATCH_ROWS = 64


class Piece(NamedTuple):
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    source_length: int = 0
    # Where a preference pair's answers begin.
    prompt_length: int = 0
    fork: int = 0


@dataclass(frozen=True)
class Fitted:
    store: Store
    truncated: int = 0
    dropped: int = 0
    findings: list[Finding] = field(default_factory=list)


def fit(
    whole: Store,
    limits: Limits,
    frame: tuple[int, int],
    model: ModelFacts,
    subject: str,
    drop_long: bool = False,
) -> Fitted:
    """`frame` counts the special tokens that the tokenizer puts before and after a text."""
    table, lengths = whole.table, read_lengths(whole.table)
    if limits.max_target_length is None:
        too_long = lengths > limits.max_length
    else:
        targets = lengths - table["source_length"]
        too_long = (table["source_length"] > limits.max_length) | (targets > limits.max_target_length)
    if not too_long.any():
        return Fitted(whole)
    cutter = _Cutter(whole, limits, frame, drop_long)
    store = cached(key_of(whole.key, limits, drop_long), lambda writer: cutter.write(too_long, writer))
    outcomes = store.notes
    findings = [
        _finding(outcome, table[rows], limits, model, subject) for outcome, rows in outcomes.items() if rows
    ]
    truncated = len({*outcomes["truncated"], *outcomes["source-truncated"], *outcomes["target-truncated"]})
    dropped = sum(len(outcomes[each]) for each in ("answer-cut-away", "dropped-long", "too-long"))
    return Fitted(store, truncated, dropped, findings)


class _Cutter:
    def __init__(self, whole: Store, limits: Limits, frame: tuple[int, int], drop_long: bool) -> None:
        self._whole, self._limits = whole, limits
        self._drop_as = "too-long" if limits.keeps_whole else "dropped-long" if drop_long else None
        self._before, self._after = frame
        self._outcomes: dict[str, list[int]] = {}

    def write(self, too_long: NDArray[np.bool_], writer: Writer) -> dict[str, Any]:
        """Write every example, and return the rows that each outcome befell."""
        self._outcomes = {outcome: [] for outcome in _OUTCOMES}
        whole = self._whole.corpus()
        for first in range(0, len(whole), _BATCH_ROWS):
            rows: list[int] = []
            pieces: list[Piece] = []
            for row in range(first, min(first + _BATCH_ROWS, len(whole))):
                if not too_long[row]:
                    places = self._whole.table[row][["source_length", "prompt_length", "fork"]].item()
                    pieces.append(Piece(*whole.example(row), *places))
                elif whole.forks is None:
                    pieces += self._pieces(row, *whole.example(row))
                else:
                    pieces += self._both_sides(row, whole.sequences(row))
                rows += [row] * (len(pieces) - len(rows))
            if pieces:
                ids, masks, source_lengths, prompt_lengths, forks = zip(*pieces, strict=True)
                table = self._whole.table[rows]
                table["length"], table["source_length"] = list(map(len, ids)), source_lengths
                table["prompt_length"], table["fork"] = prompt_lengths, forks
                table["trained_count"] = list(map(np.count_nonzero, masks))
                writer.add(np.concatenate(ids), np.concatenate(masks), table)
        return self._outcomes

    def _both_sides(self, row: int, sides: list[Tokens]) -> Iterator[Piece]:
        """Each is cut by itself. The row counts once, and only as dropped if nothing then tells the sides apart."""
        cut = [piece for side in sides for piece in self._pieces(row, *side)]
        outcomes = [name for name, rows in self._outcomes.items() if rows[-1:] == [row]]
        for rows in self._outcomes.values():
            while rows[-1:] == [row]:
                rows.pop()
        made = forked(cut[0][:2], cut[1][:2]) if len(cut) == 2 else None
        for name in outcomes if made else [self._drop_as or "answer-cut-away"]:
            self._outcomes[name].append(row)
        if made:
            yield Piece(*made[0], cut[0].source_length, *made[1:])

    def _pieces(self, row: int, tokens: NDArray[np.int32], trained: NDArray[np.bool_]) -> Iterator[Piece]:
        kind, limit = self._whole.table["kind"][row], self._limits.max_length
        if kind == Kind.DOCUMENT:
            self._outcomes["split-into-windows"].append(row)
            yield from self._windows(tokens)
        elif self._drop_as and (kind != Kind.CONVERSATION or trained[limit:].any()):
            self._outcomes[self._drop_as].append(row)
        elif kind != Kind.CONVERSATION:
            yield self._cut_pair(row, tokens)
        elif not trained[:limit].any():
            self._outcomes["answer-cut-away"].append(row)
        else:
            # Losing only the newline after the last end token costs nothing.
            if trained[limit:].any():
                self._outcomes["truncated"].append(row)
            yield Piece(tokens[:limit], trained[:limit])

    def _windows(self, tokens: NDArray[np.int32]) -> Iterator[Piece]:
        """Each token is trained once. A window opens with the start token, or else the token before it."""
        step = self._limits.max_length - 1
        for start in range(1, len(tokens), step):
            lead = tokens[0] if self._before else tokens[start - 1]
            window = np.concatenate([[lead], tokens[start : start + step]])
            yield Piece(window, np.arange(len(window)) > 0)

    def _cut_pair(self, row: int, tokens: NDArray[np.int32]) -> Piece:
        entry, limit = self._whole.table[row], self._limits.max_length
        source, target = tokens[: entry["source_length"]], tokens[entry["source_length"] :]
        if len(source) > limit:
            self._outcomes["source-truncated"].append(row)
            has_history = entry["kind"] == Kind.PAIR_WITH_HISTORY
            source = cut_source(source, limit, (self._before, self._after), has_history)
        kept_target = target[: self._limits.max_target_length]
        if len(kept_target) < len(target):
            self._outcomes["target-truncated"].append(row)
        return Piece(
            np.concatenate([source, kept_target]),
            np.arange(len(source) + len(kept_target)) >= len(source),
            len(source),
        )


def cut_source(source: NDArray[Any], limit: int, frame: tuple[int, int], has_history: bool) -> NDArray[Any]:
    if len(source) <= limit:
        return source
    # In a dialogue the question comes last, so the oldest turns go.
    from_end = limit - frame[0] if has_history else frame[1]
    return np.concatenate([source[: limit - from_end], source[len(source) - from_end :]])


_OUTCOMES = {
    "answer-cut-away": "{count} dropped, since the limit of {limit} tokens leaves nothing of the answer",
    "dropped-long": "{count} over the limit, and left out as --drop-long asks",
    "too-long": "{count} left out as longer than the model, or any setup on this machine, can hold",
    "truncated": "{count} cut at {limit} tokens, losing the end of an answer or later turns",
    "source-truncated": "{count} cut to {limit} tokens of source, with the answer kept",
    "target-truncated": "{count} cut to {limit} tokens of answer, with no end token",
    "split-into-windows": "{count} split into windows of {limit} tokens, losing no token",
}


def _finding(outcome: str, rows: NDArray[Any], limits: Limits, model: ModelFacts, subject: str) -> Finding:
    flag, limit, lengths = "--max-length", limits.max_length, read_lengths(rows)
    if outcome == "source-truncated":
        lengths = rows["source_length"]
    elif outcome == "target-truncated":
        flag, limit = "--max-target-length", limits.max_target_length or 0
        lengths = lengths - rows["source_length"]
    is_document = outcome == "split-into-windows"
    count = f"{counted(len(rows), 'document' if is_document else 'example')} of {subject}"
    verb, line = "was" if len(rows) == 1 else "were", int(rows["line"][0])
    message = _OUTCOMES[outcome].format(count=f"{count} {verb}", limit=limit)
    if is_document or outcome == "dropped-long":
        return Finding(code=outcome, severity="note", message=f"{message}.")
    needed = int(lengths.max())
    fix = f"{flag} {needed} keeps {'it' if len(rows) == 1 else 'them'} whole."
    if outcome == "too-long":
        fix = f"The longest has {needed:,} tokens. Shorten such rows, or pass --max-length to have them cut."
    elif model.max_positions is not None and needed > model.max_positions:
        fix = f"The longest has {needed} tokens and the model takes {model.max_positions}: shorten such rows."
        if limit < model.max_positions:
            fix += f" {flag} {model.max_positions} keeps as much as the model can read."
    message = f"{message} ({'' if len(rows) == 1 else 'first '}at line {line})."
    return Finding(code=outcome, severity="warning", message=message, fix=fix, line=line)
