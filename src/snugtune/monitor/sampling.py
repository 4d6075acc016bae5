"""Reading all the sensors, as often as is cheap."""

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from snugtune.monitor.allowance import Allowance
from snugtune.monitor.processes import ProcessTree
from snugtune.monitor.ram import RamMeter
from snugtune.monitor.shared_memory import SharedGpuMemory
from snugtune.spec.readings import Reading
from snugtune.spec.results import Event

if TYPE_CHECKING:
    from snugtune.monitor.gpus import Gpus

_SECONDS_BETWEEN_READINGS = 0.5
# Of one core, for quick looks and for walks over every page.
_LOOKS_SHARE, _WALKS_SHARE = 0.005, 0.002


class Sampler:
    def __init__(self, tree: ProcessTree, gpus: "Gpus | None", period: float, savings: float) -> None:
        """Looks at RAM every `period` seconds while it can afford to. `savings` is the CPU time that may be
        spent in a burst, so that a short job is still measured closely."""
        self._tree, self._gpus, self._period = tree, gpus, period
        self._looks = Allowance(_LOOKS_SHARE, savings / 4)
        self._shared = SharedGpuMemory()
        self._read_at = -math.inf
        self.ram = RamMeter(tree, Allowance(_WALKS_SHARE, savings * 3 / 4))

    @property
    def seconds_to_wait(self) -> float:
        return max(self._period, self._looks.seconds_until_even)

    def sample(self) -> Event | None:
        """Always looks at RAM, and gives a whole reading when one is due."""
        with self._looks.spending():
            self.ram.look()
        self.ram.walk_if_due()
        if time.monotonic() - self._read_at < _SECONDS_BETWEEN_READINGS:
            return None
        self._read_at = time.monotonic()
        with self._looks.spending():
            gpus = self._gpus.read(self._tree.pids) if self._gpus else ()
            reading = Reading(
                ram_bytes=self.ram.bytes,
                swap_bytes=self.ram.swap_bytes,
                major_faults=self.ram.major_faults,
                shared_gpu_bytes=self._shared.read(self._tree.pids) if gpus else None,
                gpus=gpus,
            )
            return Event(kind="reading", time=time.time(), reading=reading)

    def close(self) -> None:
        self._shared.close()


class BackgroundSampler:
    """Samples this process's tree on a thread, and keeps the readings until the job's own thread takes them."""

    def __init__(self, gpus: "Gpus | None") -> None:
        self._sampler = Sampler(ProcessTree(os.getpid()), gpus, _SECONDS_BETWEEN_READINGS, savings=0.02)
        self._waiting: deque[Event] = deque(maxlen=2**14)
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._keep_sampling, name="snugtune-monitor", daemon=True)
        self._thread.start()

    def take(self) -> Iterator[Event]:
        while self._waiting:
            yield self._waiting.popleft()

    def close(self) -> None:
        self._is_over.set()
        # A driver that hangs must not keep a finished run from ending.
        self._thread.join(timeout=5)
        self._sampler.close()

    def _keep_sampling(self) -> None:
        while True:
            # Out of memory or of file handles, a reading is lost and the run is not.
            with contextlib.suppress(MemoryError, OSError):
                if event := self._sampler.sample():
                    self._waiting.append(event)
            if self._is_over.wait(self._sampler.seconds_to_wait):
                return
