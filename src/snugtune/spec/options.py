"""The options of the commands that use a model, sorted into the settings that check them."""

import os
from typing import Any

from snugtune.spec.errors import InputError, did_you_mean
from snugtune.spec.request import SpecType, validated


class Options:
    def __init__(self, command: str, given: dict[str, Any], known: tuple[str, ...]) -> None:
        """None is an option not given."""
        self._command = command
        self.given = {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in given.items()
            if value is not None
        }
        for key in self.given.keys() - known:
            raise InputError(
                f"There is no such setting: --{key.replace('_', '-')}.",
                f"{did_you_mean(key, known)}`snugtune {command} --help` lists them.",
            )

    def take(self, kind: type[SpecType], **defaults: Any) -> SpecType:
        settings = defaults | {key: value for key, value in self.given.items() if key in kind.model_fields}
        return validated(kind, settings, lambda key: f"--{(key or 'beams').replace('_', '-')}", self._command)
