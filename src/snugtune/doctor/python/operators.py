"""Python's operators on known values. Whatever is unknown, invalid or too large gives a `Thing`."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from snugtune.doctor.values import SCALARS, Options, Thing

# Of a string or a list. No setting is longer, and doubling one over and over must not fill the memory.
LONGEST = 4096
_LARGEST, _MOST_EXPONENT = 2**64, 64
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitOr: operator.or_,
    ast.BitAnd: operator.and_,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """For the doctor's own choice of pure functions, on values that may not suit them."""
    try:
        return bounded(function(*arguments))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return Thing()


def bounded(value: Any) -> Any:
    if isinstance(value, int | float):
        return value if abs(value) <= _LARGEST else Thing()
    if isinstance(value, str | list | tuple):
        return value if len(value) <= LONGEST else Thing()
    return value if isinstance(value, Thing | Options | range | None) else Thing()


def is_flat(value: Any) -> bool:
    """Comparing or printing nested lists can take for ever, since they may share their parts."""
    if isinstance(value, list | tuple):
        return len(value) <= LONGEST and all(isinstance(item, SCALARS) for item in value)
    return isinstance(value, (*SCALARS, range))


def truth(value: Any) -> bool | None:
    if isinstance(value, Thing):
        return True if _is_object(value) else None
    return bool(value)


def combine(operation: ast.operator, left: Any, right: Any) -> Any:
    kind = type(operation)
    if isinstance(left, int | float) and isinstance(right, int | float):
        is_huge = kind in (ast.Pow, ast.LShift) and abs(right) > _MOST_EXPONENT
        return attempt(_ARITHMETIC[kind], left, right) if kind in _ARITHMETIC and not is_huge else Thing()
    if kind is ast.Add and isinstance(left, str | list | tuple) and type(left) is type(right):
        return attempt(operator.add, left, right)
    if kind is ast.Div and isinstance(left, str) and isinstance(right, str):
        # Paths are kept as strings.
        return bounded(f"{left}/{right}")
    if kind is ast.BitOr and isinstance(left, Options) and isinstance(right, Options):
        return Options().merge(left).merge(right)
    if kind is ast.Mult and isinstance(left, str | list | tuple) and isinstance(right, int):
        return attempt(operator.mul, left, right) if len(left) * right <= LONGEST else Thing()
    return Thing()


def compare(operation: ast.cmpop, left: Any, right: Any) -> Any:
    kind = type(operation)
    if right is None and kind in (ast.Is, ast.IsNot, ast.Eq, ast.NotEq) and truth(left) is not None:
        return (left is None) == (kind in (ast.Is, ast.Eq))
    if isinstance(right, Options) and kind in (ast.In, ast.NotIn):
        right = list(right)
    is_known = is_flat(left) and is_flat(right) and not isinstance(right, range)
    return attempt(_COMPARISONS[kind], left, right) if is_known else Thing()


def either(first: Any, second: Any) -> Any:
    """The value after a choice that cannot be decided: an object if there is one, but no guessed constant."""
    if is_flat(first) and is_flat(second):
        return first if first == second else Thing()
    is_object = isinstance(first, Options) or (isinstance(first, Thing) and first.arguments is not None)
    return first if is_object or is_flat(second) else second


def _is_object(thing: Thing) -> bool:
    return thing.arguments is not None and (thing.name[:1].isupper() or thing.name == "from_pretrained")
