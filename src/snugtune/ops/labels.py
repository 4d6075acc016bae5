"""Names for stretches of the step, by which a trace sorts memory and time. They change nothing in a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

# "host" tensors live in host RAM, not on the device. Copies under "transfer" cross between the two.
Label = Literal["activations", "loss", "optimizer", "projection", "host", "transfer"]

_stack: list[Label] = ["activations"]


@contextmanager
def labelled(label: Label) -> Iterator[None]:
    _stack.append(label)
    try:
        yield
    finally:
        _stack.pop()


def current_label() -> Label:
    return _stack[-1]
