"""When the command at hand began, which is where `--time` counts from."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_BEGAN = ContextVar[float | None]("began", default=None)


@contextmanager
def clock_running(anew: bool = False) -> Iterator[None]:
    """A clock that is running already goes on, so the command line can count the imports too."""
    began = _BEGAN.get()
    token = _BEGAN.set(time.monotonic() if anew or began is None else began)
    try:
        yield
    finally:
        _BEGAN.reset(token)


def elapsed_seconds() -> float:
    began = _BEGAN.get()
    return 0.0 if began is None else time.monotonic() - began
