"""A rank that snugtune started itself. Its argument is the starter's process id."""

import os
import sys
import threading
import time


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    # Before the slow imports, so that a rank never outlives a starter that was killed.
    threading.Thread(target=_end_with, args=(int(sys.argv[1]),), daemon=True).start()

    from snugtune.trainer.ranks.serving import serve_starter

    # Libraries' threads can keep an interpreter from ending.
    os._exit(serve_starter())
