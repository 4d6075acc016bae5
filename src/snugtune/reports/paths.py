"""Keeping a machine's folders out of a page that may be shared."""

import os
import re
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

from snugtune.reports.record import Run

_PATH_SETTINGS = ("model", "data", "eval_data", "tokenizer", "adapter", "reward")


class ShortPaths:
    """Each absolute path of these runs as its last part, or as many parts as tell it from the others."""

    def __init__(self, runs: list[Run]) -> None:
        self._home = os.path.expanduser("~").rstrip("/\\")  # noqa: PTH111, as Path.home() can raise
        named = [each for run in runs for each in (run.name, *map(run.settings.get, _PATH_SETTINGS)) if each]
        given = {path for each in named for path in (each if isinstance(each, list) else [each])}
        # Windows' rules read the paths of both systems, wherever the run was made.
        parts = {
            path: PureWindowsPath(self._without_home(path)).parts
            for path in given
            if PureWindowsPath(path).root
        }
        self._short = {path: _unique_end(own, set(parts.values()) - {own}) for path, own in parts.items()}

    def of_run(self, run: Run) -> Run:
        paths = {key: self._shortened(run.settings[key]) for key in _PATH_SETTINGS}
        return replace(run, name=self._short.get(run.name, run.name), settings=run.settings | paths)

    def _shortened(self, value: Any) -> Any:
        return list(map(self._shortened, value)) if isinstance(value, list) else self._short.get(value, value)

    def in_text(self, text: str) -> str:
        for path in sorted(self._short, key=len, reverse=True):
            text = _replace_path(text, path, self._short[path])
        return self._without_home(text)

    def _without_home(self, text: str) -> str:
        return _replace_path(text, self._home, "~") if self._home else text


def _unique_end(parts: tuple[str, ...], others: set[tuple[str, ...]]) -> str:
    count = 1
    while any(other[-count:] == parts[-count:] for other in others):
        count += 1
    return PureWindowsPath(*parts[-count:]).as_posix()


def _replace_path(text: str, path: str, short: str) -> str:
    return re.sub(rf"(?<![\w.~-]){re.escape(path)}(?![\w-])", lambda _: short, text)
