"""The errors that snugtune raises on purpose. Each says what went wrong and how to fix it."""

import difflib
import importlib
import itertools
import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from snugtune.spec.text import with_escapes_visible

_PACKAGE = Path(__file__).parents[1]
RESUME_FIX = "--resume goes on from the last checkpoint."


class SnugtuneError(Exception):
    """A run failed."""

    exit_code = 1

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message, fix)
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message}\n{self.fix}" if self.fix else self.message

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback: the caller's own line, the cause and the fix."""
        frames = traceback.extract_tb(self.__traceback__)
        callers = list(
            itertools.takewhile(lambda frame: _PACKAGE not in Path(frame.filename).parents, frames)
        )
        fix = re.sub(
            r"snugtune train (.+) --resume$", lambda run: f"snugtune.train({run[1]!r}, resume=True)", self.fix
        )
        lines = [f"In: {each.line}" for each in callers[-1:]] + [
            f"{type(self).__name__}: {self.message}",
            fix,
        ]
        if flag := re.search(r"(?<![\w-])--(?!help)([a-z][a-z-]+)", f"{self.message} {fix}"):
            lines.append(f"In Python, the flag {flag[0]} is the argument {flag[1].replace('-', '_')}.")
        return [with_escapes_visible(line) for line in lines if line]


class InputError(SnugtuneError):
    """A model, file or option cannot be used as given."""

    exit_code = 2


class DoesNotFitError(SnugtuneError):
    """No way of running the job fits the machine."""

    exit_code = 3


class OverflowedError(SnugtuneError):
    """A forward pass in fp16 gave a loss that is not finite."""


class StoppedError(SnugtuneError):
    """A signal asked the run to stop."""

    def __init__(self, message: str, fix: str = "", signal: int = 2) -> None:
        super().__init__(message, fix)
        self.exit_code = 128 + signal


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choices, with a trailing space, or nothing if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=3, cutoff=0.6)
    return f"Did you mean {' or '.join(near)}? " if near else ""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        is_absent = isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == package
        state = "is not installed" if is_absent else f"cannot be imported ({error})"
        # The command ends the line, so that it can be pasted.
        raise InputError(
            f"{purpose} needs the {package} package, which {state}.",
            f'It comes with pip install ".[{extra}]" in a clone of snugtune. Or run: pip install {package}',
        ) from error


def cause_of(error: BaseException, most: int = 200) -> str:
    """Another library's error in one line: its kind, and at most so many characters of its message."""
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:most]}"


class RewardError(SnugtuneError):
    """The answers of a step could not be scored."""
