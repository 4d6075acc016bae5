"""The processes that train together, and the little that they tell each other outside the step."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Key = TypeVar("Key", bound=Hashable)
Fetch = Callable[[], Tensor]

# For loading and saving, whose pace is a disk's or a network's.
LONG_PATIENCE_SECONDS = 3600


class Group:
    """With more than one process, torch's default process group must be up."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        # For a watchdog: a count that rises while work goes on, and the seconds for which it may stand still.
        self.pulse = 0
        self.patience: float = LONG_PATIENCE_SECONDS

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @contextmanager
    def patient_for(self, seconds: float) -> Iterator[None]:
        earlier, self.patience, self.pulse = self.patience, seconds, self.pulse + 1
        try:
            yield
        finally:
            self.patience, self.pulse = earlier, self.pulse + 1

    def sum(self, *values: float) -> list[float]:
        return self._reduce(values, "SUM")

    def max(self, *values: float) -> list[float]:
        return self._reduce(values, "MAX")

    def lend(self, fetches: dict[Key, Fetch], use: Callable[[dict[Key, Fetch]], object]) -> None:
        """Only the leader runs `use`. Each fetch needs every process, so the others serve those it asks for."""
        if self.size == 1:
            use(fetches)
            return
        in_order, is_in_step = list(fetches.values()), True

        def fetch(number: int) -> Tensor | None:
            nonlocal is_in_step
            self.pulse, is_in_step = self.pulse + 1, False
            dist.broadcast(asked := torch.tensor([number]), 0)
            fetched = in_order[int(asked)]() if asked >= 0 else None
            is_in_step = True
            return fetched

        if not self.leads:
            while fetch(0) is not None:
                pass
            return
        try:
            use({key: partial(fetch, number) for number, key in enumerate(fetches)})  # type: ignore[misc]
        finally:
            # After a fetch that failed, the others are not listening.
            if is_in_step:
                fetch(-1)

    def _reduce(self, values: tuple[float, ...], operation: str) -> list[float]:
        if self.size == 1:
            return list(values)
        dist.all_reduce(total := torch.tensor(values, dtype=torch.float64), getattr(dist.ReduceOp, operation))
        return total.tolist()
