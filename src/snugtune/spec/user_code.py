"""A user's own function, such as a metric or a reward, named as FILE.py:FUNCTION.

Loading one runs its file. So the name must come from the command line or the Python call, and never from a job
file or a run folder, which may be somebody else's.
"""

import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from snugtune.spec.errors import InputError, cause_of, did_you_mean

Function = Callable[..., Any]


def load_function(given: str | Function, flag: str = "--metric") -> Function:
    """A function is given back as it is. `flag` names the option in errors."""
    if callable(given):
        return given
    file, _, name = str(given).rpartition(":")
    if not file.lower().endswith(".py") or not name.isidentifier():
        raise InputError(
            f"{flag} {str(given)[:200]} does not name a function.",
            f"Write it as FILE.py:FUNCTION, such as {flag} scoring.py:score. In Python, give the function itself.",
        )
    module = _run(Path(file).expanduser(), flag)
    if not callable(function := getattr(module, name, None)):
        own = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        listed = f"It defines: {', '.join(own)}." if own else "It defines no function."
        raise InputError(f"{flag}: {file} has no function named {name}.", did_you_mean(name, own) + listed)
    return function


def name_of(function: Function) -> str:
    """Also of a `functools.partial`, or of an object that can be called."""
    named = getattr(function, "func", function)
    return str(getattr(named, "__name__", type(named).__name__)).strip("<>")


def failure_in(error: BaseException, file: str | None) -> str:
    """What the user's code raised, with the last line of their file that it passed."""
    lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == file]
    return cause_of(error) + (f" ({file}, line {lines[-1]})" if lines else "")


def file_of(function: Function) -> str | None:
    return getattr(getattr(getattr(function, "func", function), "__code__", None), "co_filename", None)


def _run(path: Path, flag: str) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"{flag}: {path} cannot be read: {error.strerror}.", "Check its name.") from error
    # A name of its own, so that a file called json.py hides no library. Dataclasses look their module up.
    module = sys.modules[f"_snugtune_user_{path.stem}"] = ModuleType(f"_snugtune_user_{path.stem}")
    module.__file__ = str(path)
    # The file may import its neighbours. They come last, for the same reason.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{flag}: {path} failed when it was loaded: {failure_in(error, str(path))}.",
            'Mend the file. Code that should run only as a script goes under `if __name__ == "__main__":`.',
        ) from error
    return module
