"""Refusals of data whose meaning is open, each with flags that can be pasted into any shell."""

import re
from collections.abc import Iterator
from typing import Any

from snugtune.data.reading import names
from snugtune.data.reading.container import Fields
from snugtune.data.reading.messages import as_turns
from snugtune.data.reading.template import Field
from snugtune.spec.errors import InputError

_BOOKKEEPING = re.compile(r"(^|[\W_])(id|idx|index|uuid|url|date|split)$|^unnamed|^__", re.IGNORECASE)
_PROMPT_NAMES = names.PROMPT | names.CONTEXT | names.CHOICES


def spelled(column: str, columns: list[str]) -> str:
    """A name for the column that no shell expands, and that finds no other column."""
    if re.fullmatch(r"\w[\w -]*(?<! )", column):
        return column
    plain = re.sub(r"\W+", "_", column).strip("_")
    is_unique = names.fold(plain) and [names.fold(other) for other in columns].count(names.fold(plain)) == 1
    return plain if is_unique else f"#{columns.index(column) + 1}"


def flags(prompt: list[str], response: str) -> str:
    fields = r"\n\n".join(f"{{{name}}}" for name in prompt)
    return (f'--prompt "{fields}" ' if prompt else "") + f'--response "{{{response}}}"'


def ambiguous(name: str, columns: list[str], sample: list[Fields]) -> InputError:
    message = f"{name}: the prompt and the answer are not clear. Its columns: {names.listed(columns, 40)}."
    paths = _candidates(columns, sample)
    if not paths:
        return InputError(message, "None of them holds text. Check that this is the right file.")
    filled = [path for path in paths if all(_has_text(path, row) for row in sample)]
    answers = _under(paths, names.ANSWER) or _under(paths, names.WEAK_ANSWER)
    # With no telling name, the answer is most often the last column that is always filled.
    unnamed = [path for path in filled if path not in _under(filled, _PROMPT_NAMES)]
    response = answers[0] if answers else (unnamed if len(filled) > 1 and unnamed else paths)[-1]
    others = [path for path in paths if path != response and path not in _under(paths, names.ANSWER)]
    always = [p for p in others if all(Field.parse(p).find(row) is not names.MISSING for row in sample)]
    prompt = [
        path for group in (names.PROMPT, names.CONTEXT, names.CHOICES) for path in _under(always, group)
    ]
    if not _under(prompt, names.PROMPT | names.CONTEXT):
        rest = [path for path in others if path not in prompt]
        prompt = sorted(rest, key=lambda path: (path not in filled, -_size(path, sample)))[:1] + prompt
    sides = [side for side in (prompt, [response]) if side]
    has_gaps = not all(any(_has_text(path, row) for path in side) for side in sides for row in sample)
    suggestion = flags(prompt, response) + (" --skip-bad-rows" if has_gaps else "")
    if "[0]" in suggestion:
        message += " A field with [0] takes only the first item of its list."
    if not prompt:
        return InputError(message, f"To train on it as plain text, add: {suggestion}")
    return InputError(message, f"Say which they are, for example: {suggestion}")


def _candidates(columns: list[str], sample: list[Fields]) -> list[str]:
    """Template fields that reach text in some sampled row, ids and the like left out if possible."""
    paths: dict[str, None] = {}
    for column in columns[:200]:
        for row in sample[:20]:
            paths |= dict.fromkeys(_leaves(spelled(column, columns), row.get(column), depth=0))
    found = [path for path in list(paths)[:200] if any(_has_text(path, row) for row in sample)]
    return [path for path in found if not _BOOKKEEPING.search(path)] or found


def _leaves(path: str, value: Any, depth: int) -> Iterator[str]:
    is_whole = depth > 4 or path[0] == "#" or names.meaning(path) in names.CHOICES or as_turns(value)
    if isinstance(value, dict) and not is_whole:
        for key in list(value)[:50]:
            if not (step := spelled(key, list(value))).startswith("#"):
                yield from _leaves(f"{path}.{step}", value[key], depth + 1)
    elif isinstance(value, list) and value and not is_whole:
        yield from _leaves(f"{path}[0]", value[0], depth + 1)
    elif value is not None:
        yield path


def _under(paths: list[str], known: frozenset[str]) -> list[str]:
    return [path for path in paths if any(names.fold(step) in known for step in Field.parse(path).steps)]


def _has_text(path: str, row: Fields) -> bool:
    value = Field.parse(path).find(row)
    return value is not names.MISSING and value not in (None, [], {}) and bool(str(value).strip())


def _size(path: str, sample: list[Fields]) -> int:
    return sum(len(str(Field.parse(path).find(row))) for row in sample)
