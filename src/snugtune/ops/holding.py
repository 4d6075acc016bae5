"""Dequantized weights that are held between uses that follow each other closely, so that each is made once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Made = TypeVar("Made")


class Held:
    """It belongs to one autograd graph, so whatever a failed step leaves in it goes with that graph."""

    def __init__(self, is_for_tiles: bool) -> None:
        # Tiles use a weight many times. A whole layer fills this when it is replayed, for one use in backward.
        self.is_for_tiles = self.is_filling = is_for_tiles
        self.made: dict[Any, Any] = {}

    def get(self, key: Any, make: Callable[[], Made]) -> Made:
        if key in self.made:
            return self.made[key] if self.is_for_tiles or self.is_filling else self.made.pop(key)
        made = make()
        if self.is_filling:
            self.made[key] = made
        return made


# A card's backward pass runs on a thread of its own, where a replay enters its `Held` again.
_local = threading.local()


def current_held() -> Held | None:
    return getattr(_local, "held", None)


@contextmanager
def holding(held: Held | None, is_filling: bool = True) -> Iterator[None]:
    earlier, _local.held = current_held(), held
    if held is not None:
        held.is_filling = is_filling
    try:
        yield
    finally:
        _local.held = earlier
        if held is not None:
            held.is_filling = held.is_for_tiles
