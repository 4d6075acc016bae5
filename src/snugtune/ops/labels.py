"""Names for stretches of the step, by which a trace sorts memory and time. They change nothing in a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

# "host" tensors live in host RAM, not on the device. Copies under "transfer" cross between the two.
Label = Literal["activations", "loss", "optimizer", "projection", "host", "transfer"]

_stack: list[Label] = ["activations"]
_times = [1]


@contextmanager
def labelled(label: Label) -> Iterator[None]:
    _stack.append(label)
    try:
        yield
    finally:
        _stack.pop()


def current_label() -> Label:
    return _stack[-1]


@contextmanager
def repeated(times: int) -> Iterator[None]:
    """A trace does once what a run does this many times over, and counts its work so."""
    _times.append(times)
    try:
        yield
    finally:
        _times.pop()


def repetitions() -> int:
    return _times[-1]
