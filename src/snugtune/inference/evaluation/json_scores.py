"""Scores of answers that are JSON."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

_JSON_SHARE, _MOST_FIELDS = 0.8, 100
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
# The keys and list places that lead to a value, and the value in a form that can be compared.
Fields = dict[tuple[str | int, ...], str]


def are_json(expected: Sequence[str]) -> bool:
    return fmean(_fields(each, each) is not None for each in expected) >= _JSON_SHARE


def json_scores(answers: Sequence[str], expected: Sequence[str]) -> dict[str, Any]:
    """By the names of `Scores`, over the rows whose expected answer is JSON."""
    pairs = [pair for pair in _pairs(answers, expected) if pair[1] is not None]
    by_name = defaultdict(list)
    for given, wanted in pairs:
        for path, value in (wanted or {}).items():
            by_name[_name(path)].append((given or {}).get(path) == value)
    commonest = sorted(by_name, key=lambda name: -len(by_name[name]))[:_MOST_FIELDS]
    return {
        "json_valid": fmean(given is not None for given, _ in pairs),
        "json_match": fmean(given == wanted for given, wanted in pairs),
        "field_match": fmean(_share(*pair) for pair in pairs),
        "fields": {name: fmean(by_name[name]) for name in commonest},
    }


def field_match_of_each(answers: Sequence[str], expected: Sequence[str]) -> list[float | None]:
    """None where the expected answer is not JSON."""
    return [None if wanted is None else _share(given, wanted) for given, wanted in _pairs(answers, expected)]


def _share(given: Fields | None, wanted: Fields | None) -> float:
    return fmean((given or {}).get(path) == value for path, value in (wanted or {}).items())


def _pairs(answers: Sequence[str], expected: Sequence[str]) -> list[tuple[Fields | None, Fields | None]]:
    return [
        (_fields(answer, right), _fields(right, right))
        for answer, right in zip(answers, expected, strict=True)
    ]


def _fields(text: str, expected: str) -> Fields | None:
    """None unless the text is one object or list. A code fence is allowed where the data has one too."""
    if _FENCED.fullmatch(expected.strip()) and (fenced := _FENCED.fullmatch(text.strip())):
        text = fenced[1]
    try:
        # NaN is no JSON, and `int` refuses it.
        value = json.loads(text, parse_float=_number, parse_constant=int)
        return dict(_leaves(value, ())) if isinstance(value, dict | list) else None
    except (ValueError, RecursionError):
        return None


def _number(text: str) -> float:
    """So that 2.0 is written as 2 is."""
    return int(value) if (value := float(text)).is_integer() else value


def _leaves(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """A list of plain values is one field."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        for place, item in enumerate(value):
            yield from _leaves(item, (*path, place))
    else:
        yield path, json.dumps(value)


def _name(path: tuple[str | int, ...]) -> str:
    """Such as `items[].price`, which is scored over every item."""
    name = "".join("[]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    # A key may spell a lone surrogate, which no JSON file can hold.
    return name.encode(errors="backslashreplace").decode() or "(whole)"
