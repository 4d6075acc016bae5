"""Has queries judged by `sql.py`, in a process whose end costs the run nothing."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from snugtune.spec.errors import RewardError

# Without the user's folder and packages on its path, it starts in a few hundredths of a second.
_COMMAND = [sys.executable, "-I", "-S", str(Path(__file__).with_name("sql.py"))]


class Case(NamedTuple):
    # Where the tables may be described.
    texts: tuple[str, ...]
    known: str
    query: str


def agreements(cases: Sequence[Case]) -> list[bool]:
    """Whether each query gives the rows of its known one. One that runs out of time or memory does not."""
    found: list[bool] = []
    while len(found) < len(cases):
        # In a session of its own, since Ctrl-C lets the step finish.
        done = subprocess.run(
            _COMMAND,
            input=json.dumps(cases[len(found) :]).encode(),
            capture_output=True,
            start_new_session=True,
        )
        found += [each == b"1" for each in done.stdout.split()]
        if len(found) < len(cases):
            if b"Timeout (" not in done.stderr:
                cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise RewardError(
                    f"The process that runs SQLite for --reward sql ended: {cause or f'code {done.returncode}'}.",
                    "Check that this Python has the module sqlite3, and that nothing else ended the process.",
                )
            found.append(False)
    return found
