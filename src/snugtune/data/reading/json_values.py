"""Parse JSON so that numbers remember how they were written."""

import ast
import json
import re
import warnings
from typing import Any

from snugtune.data.reading.limits import MAX_NESTING, TOO_DEEP, BadRow, is_too_deep


class Written(float):
    """A number whose text is kept, so that the answer 1.50 is not trained as 1.5."""

    text: str

    def __new__(cls, text: str) -> "Written":
        number = super().__new__(cls, text)
        number.text = text
        return number


# pandas writes a missing value as NaN. Raw tabs inside strings are common, and harmless.
_DECODER = json.JSONDecoder(
    parse_float=Written, parse_constant=lambda name: None if name == "NaN" else Written(name), strict=False
)


def decode(text: str, start: int = 0) -> tuple[Any, int]:
    """The value that starts there, and where it ends. Raises JSONDecodeError or BadRow."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise BadRow("it holds a number with too many digits") from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING and is_too_deep(value):
        raise BadRow(TOO_DEEP)
    return value, end


def explain(error: json.JSONDecodeError) -> str:
    before, after = error.doc[max(0, error.pos - 200) : error.pos], error.doc[error.pos : error.pos + 30]
    if not after.strip() or error.msg.startswith("Unterminated"):
        cause = "it ends too soon"
    elif "trailing comma" in error.msg or (before.rstrip().endswith(",") and after[0] in "]}"):
        cause = "there is a trailing comma after the last item"
    elif after[0] == "'":
        cause = "it has single quotes, where JSON needs double ones"
    else:
        cause = f"{error.msg[0].lower()}{error.msg[1:].removesuffix(' at')} at {after.rstrip()!r}"
    return f"it is not valid JSON: {cause}"


def unpacked(value: Any) -> Any:
    """A list or object that was stored in a text cell, as JSON or as Python prints it; else the value."""
    if not isinstance(value, str) or (text := value.strip())[:1] + text[-1:] not in ("[]", "{}"):
        return value
    try:
        parsed, end = decode(text)
        return parsed if end == len(text) else value
    except (json.JSONDecodeError, BadRow):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            # pandas writes a column of arrays as NumPy prints them, with a new line in place of each comma.
            text = re.sub(r"\}\r?\n +\{", "}, {", text)
            # The round trip refuses sets and bytes, and makes every key a string.
            return decode(json.dumps(ast.literal_eval(text)))[0] if len(text) < 10**6 else value
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, BadRow):
        return value


def as_json(value: Any) -> str:
    """JSON text in the usual spacing, with numbers as they were written."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return value.text if isinstance(value, Written) else json.dumps(value, ensure_ascii=False, default=str)


def without_nulls(value: Any) -> Any:
    """Arrow gives every object all the keys that any has. Those nulls would be written into tool calls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
