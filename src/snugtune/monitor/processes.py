"""Which processes belong to a job, and the figures of each that are quick to read."""

import contextlib
import re
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from snugtune.monitor.system import file_text

_SIZES = re.compile(r"\n(\w+):\s+(\d+) kB")
_FORKED_WITHOUT_EXEC = 0x40


class Usage(NamedTuple):
    resident: int
    peak: int
    # The part of `resident` that no file backs. It is shared only by a fork, so its growth is the process's own.
    anonymous: int
    is_fork: bool = False
    parent: int = 0
    address_space: int = 0
    swap: int | None = None
    minor_faults: int | None = None
    major_faults: int | None = None


class ProcessTree:
    """A process and its descendants. One that was seen once stays a member when its parent ends."""

    def __init__(self, root: int, adopter: int | None = None) -> None:
        """The further children of `adopter` are members too: it takes in the tree's orphans."""
        self._adopter = adopter
        self._seen = set(psutil.pids())
        self.pids = {root}
        with contextlib.suppress(psutil.Error):
            self.pids |= {each.pid for each in psutil.Process(adopter or root).children(recursive=True)}

    def refresh(self) -> None:
        """Asks only new processes for their parents, since a machine may run thousands of others."""
        present, parents = set(psutil.pids()), {}
        for pid in present - self._seen:
            with contextlib.suppress(psutil.Error):
                parents[pid] = psutil.Process(pid).ppid()
        while born := {pid for pid, parent in parents.items() if self._holds(parent)} - self.pids:
            self.pids |= born
        self.pids &= present
        self._seen = present

    def usage(self) -> dict[int, Usage]:
        found = {pid: usage for pid in self.pids if (usage := read_usage(pid))}
        return {pid: usage for pid, usage in found.items() if not _borrows(usage, found.get(usage.parent))}

    def _holds(self, parent: int) -> bool:
        return parent in self.pids or parent == self._adopter


def read_usage(pid: int) -> Usage | None:
    """None for a process that has ended."""
    return _linux_usage(pid) if sys.platform == "linux" else _portable_usage(pid)


def sizes_in(path: Path) -> dict[str, int]:
    return {name: int(size) * 1024 for name, size in _SIZES.findall(file_text(path))}


def _borrows(child: Usage, parent: Usage | None) -> bool:
    """Between vfork and exec a child has its parent's very address space, and would count as a second copy."""
    if not (child.is_fork and parent):
        return False
    return (child.resident, child.address_space) == (parent.resident, parent.address_space)


def _linux_usage(pid: int) -> Usage | None:
    """psutil has no fault counts, peak or swap without its slow walk over every page."""
    sizes = sizes_in(Path(f"/proc/{pid}/status"))
    # What follows the program's name, which may itself hold spaces and brackets.
    stat = file_text(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split()
    if not (stat and (resident := sizes.get("VmRSS"))):
        return None
    return Usage(
        resident=resident,
        peak=sizes.get("VmHWM", resident),
        anonymous=sizes.get("RssAnon", resident),
        is_fork=bool(int(stat[6]) & _FORKED_WITHOUT_EXEC),
        parent=int(stat[1]),
        address_space=sizes.get("VmSize", 0),
        swap=sizes.get("VmSwap"),
        minor_faults=int(stat[7]),
        major_faults=int(stat[9]),
    )


def _portable_usage(pid: int) -> Usage | None:
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return None
    peak = getattr(memory, "peak_wset", memory.rss)
    return Usage(memory.rss, peak, memory.rss) if memory.rss else None
