"""This process's place among those that `torchrun` started."""

import os
from typing import NamedTuple

from snugtune.spec.errors import InputError


class Place(NamedTuple):
    rank: int
    size: int
    # On this machine.
    local_rank: int
    local_size: int


def torchrun_place() -> Place | None:
    """None for a process that is by itself."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return None
    try:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        place = Place(
            rank, size, int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        )
    except ValueError as error:
        raise InputError(
            f"A launcher's variable is not a number: {error}.", "Unset RANK and WORLD_SIZE."
        ) from None
    return place if size > 1 else None


def is_follower() -> bool:
    """Only the first rank prints and writes."""
    return (place := torchrun_place()) is not None and place.rank > 0
