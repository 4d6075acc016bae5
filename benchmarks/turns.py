"""Running commands so that they share the machine's good and bad minutes, by letting them take short turns."""

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

# A resumed process is slow for a while, until its threads are spread and its caches warm.
_TURN_SECONDS, _SECONDS_BETWEEN_PROBES = 3, 10


class Runner:
    """A Python command that prints JSON on its last line. `weight` is about how long it takes, among the others."""

    def __init__(self, arguments: Sequence[object], weight: float = 1, python: str = sys.executable) -> None:
        self._arguments, self._weight = [python, *map(str, arguments)], weight
        self._output, self._errors = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._process: psutil.Popen | None = None
        self._turns: list[tuple[float, float]] = []

    @property
    def is_done(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    def take_turn(self, to_the_end: bool) -> None:
        started = time.time()
        if self._process is None:
            self._process = psutil.Popen(self._arguments, stdout=self._output, stderr=self._errors)
        else:
            self._to_all(psutil.Process.resume)
        while not self.is_done and (to_the_end or time.time() - started < self._weight * _TURN_SECONDS):
            time.sleep(0.05)
        if not self.is_done:
            self._to_all(psutil.Process.suspend)
        elif self._process.returncode:
            self._errors.seek(0)
            sys.exit(
                f"{' '.join(self._arguments)} failed:\n{self._errors.read().decode(errors='replace')[-3000:]}"
            )
        self._turns.append((started, time.time()))

    def seconds(self, start: float = 0, end: float = float("inf")) -> float:
        """That it ran between these two readings of `time.time()`."""
        return sum(max(0, min(end, stop) - max(start, begin)) for begin, stop in self._turns)

    def result(self) -> dict[str, Any]:
        self._output.seek(0)
        return json.loads(self._output.read().splitlines()[-1])

    def stop(self) -> None:
        if self._process is not None and not self.is_done:
            self._to_all(psutil.Process.kill)

    def _to_all(self, action: Callable[[psutil.Process], None]) -> None:
        """Its compilers too. They are listed after it has been stopped, so that it starts no more."""
        assert self._process is not None
        before = self._process.children(recursive=True)
        action(self._process)
        for child in {*before, *self._process.children(recursive=True)}:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(child)


def take_turns(runners: Sequence[Runner], probe: Callable[[], float]) -> list[float]:
    """Until all have ended. Gives what `probe` measured now and then, while none of them ran."""
    readings, probed = [], time.time()
    try:
        while going := [each for each in runners if not each.is_done]:
            for runner in going:
                runner.take_turn(to_the_end=len(runners) == 1)
            if time.time() - probed > _SECONDS_BETWEEN_PROBES:
                readings.append(probe())
                probed = time.time()
    finally:
        for runner in runners:
            runner.stop()
    return readings or [probe()]
