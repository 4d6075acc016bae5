"""glibc's heap, which decides how much of a CPU run's freed memory stays resident. Elsewhere these do nothing."""

import ctypes
import functools
import platform
from typing import Any

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


@functools.cache
def _glibc() -> Any:
    return ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None


def release() -> None:
    """Give every free page back to the system."""
    if library := _glibc():
        library.malloc_trim(0)


def set_policy(allocator: str | None) -> None:
    """The policy of `Setup.allocator`, or with None one like glibc's own."""
    settings = {
        # Fresh pages cost a fault each, which can be a quarter of a step, so none is given back unasked.
        "reuse": {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1},
        # Each tensor is a mapping of its own, and is gone when it is freed.
        "lean": {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**17, _TRIM_THRESHOLD: 2**22},
        None: {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26},
    }
    if library := _glibc():
        for option, value in settings[allocator].items():
            library.mallopt(option, value)
