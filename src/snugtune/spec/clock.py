"""When the command at hand began, which is where `--time` counts from."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# When it began, and the seconds that earlier commands spent on the same work.
_CLOCK = ContextVar[tuple[float, float] | None]("clock", default=None)


@contextmanager
def clock_running(earlier_seconds: float = 0.0) -> Iterator[None]:
    """Nested calls keep the outer clock, which lets the command line start it before the slow imports."""
    began, earlier = _CLOCK.get() or (time.monotonic(), 0.0)
    token = _CLOCK.set((began, max(earlier, earlier_seconds)))
    try:
        yield
    finally:
        _CLOCK.reset(token)


def elapsed_seconds(earlier_seconds: float = 0.0) -> float:
    """With the time of earlier commands. A sweep and its winner each record that, so the larger figure counts."""
    began, earlier = _CLOCK.get() or (time.monotonic(), 0.0)
    return time.monotonic() - began + max(earlier, earlier_seconds)
