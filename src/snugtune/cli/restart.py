"""Starting the program again with a setting that glibc reads only at a process's start."""

import contextlib
import os
import platform
import sys
from pathlib import Path

# A sliver that glibc caches for a thread keeps the freed tensor beside it from serving the next one of its size.
# The heap then grows past the plan, and each step pays for pages that were given back.
_CACHE_TUNABLE = "glibc.malloc.tcache_count"
# With a card the tensors are not on this heap, and the cache makes launches quicker. NVIDIA, WSL and AMD.
CARD_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")


def restart_to_train_on_cpu() -> None:
    """Returns only where there is nothing to gain, or where another program has called ours."""
    tunables, arguments = os.environ.get("GLIBC_TUNABLES", ""), sys.argv[1:]
    if arguments[:1] != ["train"] or _CACHE_TUNABLE in tunables or platform.libc_ver()[0] != "glibc":
        return
    program, *given = sys.orig_argv[-len(sys.argv) :]
    if Path(program).name != "snugtune" or given != arguments or any(map(os.path.exists, CARD_FILES)):
        return
    wanted = {"GLIBC_TUNABLES": f"{tunables}:{_CACHE_TUNABLE}=0".lstrip(":")}
    with contextlib.suppress(OSError):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | wanted)
