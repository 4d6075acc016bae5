"""When the command at hand began, which is where `--time` counts from."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# When it began, and the seconds that earlier commands spent on the same work.
_CLOCK = ContextVar[tuple[float, float] | None]("clock", default=None)


@contextmanager
def clock_running(earlier_seconds: float = 0.0) -> Iterator[None]:
    """A clock that is running already goes on, so the command line can count the imports too."""
    began, earlier = _CLOCK.get() or (time.monotonic(), 0.0)
    token = _CLOCK.set((began, max(earlier, earlier_seconds)))
    try:
        yield
    finally:
        _CLOCK.reset(token)


def elapsed_seconds(earlier_seconds: float = 0.0) -> float:
    """A sweep and its winner each know of earlier commands, and the one that saved last knows of more."""
    began, earlier = _CLOCK.get() or (time.monotonic(), 0.0)
    return time.monotonic() - began + max(earlier, earlier_seconds)
