"""Noticing that a rank hangs. Every rank watches all, so it works across machines too."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from snugtune.spec.errors import RESUME_FIX, SnugtuneError
from snugtune.step.engines.group import Group
from snugtune.trainer.ranks.meeting import Meeting

# Waits are counted in beats, not by the clock, so that a machine that sleeps raises no alarm.
_BEAT_SECONDS, _SILENT_BEATS = 1.0, 30


@contextmanager
def watched(meeting: Meeting, group: Group) -> Iterator[None]:
    is_over = threading.Event()
    # A connection of its own, since the main thread may be waiting on its one.
    own = Meeting(meeting.store.clone())
    own.store.set(f"beat/{group.rank}", "0 0 its start")
    thread = threading.Thread(
        target=_watch, args=(own, group, is_over), name="snugtune-watchdog", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


class Vigil:
    """Hears each rank's count of beats, its pulse and its place in the code, once a beat."""

    def __init__(self, size: int) -> None:
        self._beats, self._pulses = [-1] * size, [-1] * size
        self._silent, self._stalled = [0] * size, 0

    def hear(self, reports: list[str], patience: float) -> str | None:
        """Gives what is wrong, if anything is."""
        beats, pulses, places = zip(*(report.split(" ", 2) for report in reports), strict=True)
        new_beats, new_pulses = list(map(int, beats)), list(map(int, pulses))
        self._silent = [
            (count + 1) * (old == new)
            for count, old, new in zip(self._silent, self._beats, new_beats, strict=True)
        ]
        self._stalled = (self._stalled + 1) * (new_pulses == self._pulses)
        self._beats, self._pulses = new_beats, new_pulses
        if max(self._silent) >= _SILENT_BEATS:
            rank = self._silent.index(max(self._silent))
            return f"Rank {rank} hangs or is gone: it has not answered for {_SILENT_BEATS * _BEAT_SECONDS:.0f} s."
        if self._stalled * _BEAT_SECONDS >= patience:
            # The others have run ahead, as far as the next exchange.
            rank = new_pulses.index(min(new_pulses))
            return f"Rank {rank} hangs in {places[rank]}: the run has stood still for {patience:.0f} s."
        return None


def _watch(meeting: Meeting, group: Group, is_over: threading.Event) -> None:
    keys, vigil, beats = [f"beat/{rank}" for rank in range(group.size)], Vigil(group.size), 0
    while not is_over.wait(_BEAT_SECONDS):
        beats += 1
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        place = f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
        del frame
        try:
            meeting.store.set(keys[group.rank], f"{beats} {group.pulse} {place}")
            reports = [report.decode() for report in meeting.store.multi_get(keys)]
            if fault := vigil.hear(reports, group.patience):
                meeting.leave_error(SnugtuneError(fault, RESUME_FIX))
        except RuntimeError:
            fault = "The run's first machine is gone."
        if fault:
            # The main thread waits in an exchange that nothing can interrupt.
            print(f"error: {fault}\n{RESUME_FIX}", file=sys.stderr, flush=True)
            os._exit(1)
