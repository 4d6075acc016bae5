"""Starting the program again with a setting that glibc reads only at a process's start."""

import contextlib
import os
import platform
import sys
from pathlib import Path

# A small chunk in glibc's per-thread cache stops the freed tensor beside it from being reused for one of its size.
# The heap then grows past the plan, and each step pays for pages that were given back.
_CACHE_TUNABLE = "glibc.malloc.tcache_count"
# With a card the tensors are not on this heap, and the cache makes launches quicker. On Linux, and under WSL.
CARD_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")
# glibc drops the tunable for a privileged interpreter, so that alone would not end the restarts.
_MARK = "SNUGTUNE_RESTARTED"


def restart_to_train_on_cpu() -> None:
    """Returns only where there is nothing to gain, or where another program has called ours."""
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    is_settled = _CACHE_TUNABLE in tunables or _MARK in os.environ
    if sys.argv[1:2] not in (["train"], ["sweep"]) or is_settled or platform.libc_ver()[0] != "glibc":
        return
    if _is_the_program() and not _has_card():
        wanted = {"GLIBC_TUNABLES": f"{tunables}:{_CACHE_TUNABLE}=0".lstrip(":"), _MARK: "1"}
        with contextlib.suppress(OSError):
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | wanted)


def _is_the_program() -> bool:
    """Not called by a script, a debugger or a profiler, which would be started again too."""
    start = len(sys.orig_argv) - len(sys.argv)
    if start < 1 or Path(sys.orig_argv[start]).name != "snugtune":
        return False
    return all(option.startswith("-") for option in sys.orig_argv[1:start])


def _has_card() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(map(os.path.exists, CARD_FILES))
