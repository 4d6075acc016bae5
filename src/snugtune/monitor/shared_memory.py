"""Windows' count of the system RAM that each process's GPU work holds: Task Manager's "Shared GPU memory"."""

import contextlib
from collections.abc import Collection
from typing import Any

_COUNTER = r"\GPU Process Memory(*)\Shared Usage"


class SharedGpuMemory:
    def __init__(self) -> None:
        self._pdh: Any = None
        # Other systems lack the module, and old drivers the counter, for which pywin32 has an error of its own.
        with contextlib.suppress(Exception):
            import win32pdh

            self._query = win32pdh.OpenQuery()
            self._counter = win32pdh.AddEnglishCounter(self._query, _COUNTER)
            self._pdh = win32pdh

    def read(self, pids: Collection[int]) -> int | None:
        if self._pdh:
            with contextlib.suppress(Exception):
                self._pdh.CollectQueryData(self._query)
                # Instances are named like pid_1234_luid_0x00000000_0x0000C8F1_phys_0.
                values = self._pdh.GetFormattedCounterArray(self._counter, self._pdh.PDH_FMT_LARGE)
                ours = tuple(f"pid_{pid}_" for pid in pids)
                return sum(value for name, value in values.items() if name.startswith(ours))
        return None

    def close(self) -> None:
        if self._pdh:
            self._pdh.CloseQuery(self._query)
            self._pdh = None
