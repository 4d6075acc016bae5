"""Keeping the cost of measuring to a share of one core."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Allowance:
    """CPU time that accrues at `share` seconds a second, of which up to `savings` seconds can be put by."""

    def __init__(self, share: float, savings: float) -> None:
        self._share, self.savings = share, savings
        self._even_at = -math.inf

    @property
    def balance(self) -> float:
        return min(self.savings, (time.monotonic() - self._even_at) * self._share)

    @property
    def seconds_until_even(self) -> float:
        return max(0.0, self._even_at - time.monotonic())

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = time.thread_time()
        try:
            yield
        finally:
            left = self.balance - (time.thread_time() - started)
            self._even_at = time.monotonic() - left / self._share
