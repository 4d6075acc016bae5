"""A command's options, sorted into the settings that check them."""

import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pydantic import ValidationError

from snugtune.spec.base import Spec
from snugtune.spec.errors import InputError
from snugtune.spec.other_names import hint_for

Name = str | os.PathLike[str]
SpecType = TypeVar("SpecType", bound=Spec)


class Options:
    def __init__(self, command: str, given: dict[str, Any], known: tuple[str, ...]) -> None:
        self._command, self.given = command, given_among(given)
        for key in self.given.keys() - known:
            raise InputError(
                f"There is no such setting: {key}.",
                f"{hint_for(key, known)}The settings are: {', '.join(known)}.",
            )

    def take(self, kind: type[SpecType], **defaults: Any) -> SpecType:
        settings = defaults | {key: value for key, value in self.given.items() if key in kind.model_fields}
        return validated(kind, settings, lambda key: f"--{(key or 'beams').replace('_', '-')}", self._command)


def as_name(given: Any, what: str = "model") -> str:
    """The hub name or the folder. A result of `train` and a loaded model each stand for their folder."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    fix = "Give a hub name, a folder, or the result of snugtune.train."
    if hasattr(given, "state_dict"):
        fix = (
            "snugtune plans its memory before it loads a weight, so it loads models itself. Give the name that you "
            "loaded it from. If you have changed it, call save_pretrained(FOLDER) on it and on its tokenizer, and "
            "give that folder. Then delete your copy, to free its memory."
        )
    raise InputError(f"The {what} is of the type {type(given).__name__}, where a name was expected.", fix)


def flattened(given: tuple[Any, ...]) -> list[Any]:
    """So that `report([a, b])` is `report(a, b)`."""
    return [
        each for item in given for each in (item if isinstance(item, list | tuple | Iterator) else [item])
    ]


def given_among(options: dict[str, Any]) -> dict[str, Any]:
    """None is an option not given. Paths become text, and `no_eval=True` is `eval=False`, as with the flag."""
    given = {key: _as_text(value) for key, value in options.items() if value is not None}
    for key in [key for key, value in given.items() if key.startswith("no_") and isinstance(value, bool)]:
        given.setdefault(key.removeprefix("no_"), not given.pop(key))
    return given


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple) and any(isinstance(each, os.PathLike) for each in value):
        return list(map(_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def validated(
    kind: type[SpecType], settings: Any, place: Callable[[str], str], command: str = "train"
) -> SpecType:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        key, problem = (
            str(first["loc"][0]) if first["loc"] else "",
            first["msg"].removeprefix("Value error, "),
        )
        if first["type"] == "missing":
            raise InputError(f"There is no {place(key)}.", f"Add a line that starts with `{key}:`.") from None
        is_quotable = first["type"] != "value_error" and isinstance(first["input"], str | int | float)
        given = f", not {str(first['input'])[:60]}" if is_quotable else ""
        quote = "A template must be in quotes. " if key in ("prompt", "response") else ""
        raise InputError(
            f"{place(key)}: {problem}{given}.", f"{quote}`snugtune {command} --help` describes it."
        ) from None
