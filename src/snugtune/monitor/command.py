"""Running someone's command as if nothing stood between it and its shell."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import IO, Any, Self

import psutil

from snugtune.monitor.processes import ProcessTree
from snugtune.spec.errors import InputError

_RELAYED = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
# A terminal sends these to the command as well, and a second Ctrl-C would cut short its saving.
_FROM_KEYS = {getattr(signal, name) for name in ("SIGINT", "SIGQUIT", "SIGBREAK") if hasattr(signal, name)}
_SENT_BY_KERNEL, _SET_CHILD_SUBREAPER = 0x80, 36

Output = int | IO[Any] | None


class Command:
    def __init__(self, words: Sequence[str], stdout: Output) -> None:
        self._words, self._stdout = words, stdout
        self._undo = contextlib.ExitStack()
        self._received: list[int] = []
        self._awaited: set[int] = set()
        # Only then can no other code start a child or take a signal meanwhile.
        self._is_alone = (
            sys.platform == "linux" and threading.active_count() == 1 and not psutil.Process().children()
        )

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._undo:
            caught = self._catch_signals()
            if self._is_alone:
                _adopt_orphans(True)
                self._undo.callback(_adopt_orphans, False)
            self.started = time.perf_counter()
            self._process = self._start()
            if self._is_alone:
                # Taken by `wait` and not by a handler, a signal tells who sent it.
                self._awaited = caught | {signal.SIGCHLD}
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._awaited)
                self._undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self.tree = ProcessTree(self._process.pid, os.getpid() if self._is_alone else None)
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._undo:
            if self._process.poll() is None:
                self._process.terminate()

    def wait(self, seconds: float) -> int | None:
        """The exit code as a shell gives it, or None if the command is still running after this time."""
        deadline = time.monotonic() + seconds
        while (code := self._process.poll()) is None and (left := deadline - time.monotonic()) > 0:
            self._pause(left)
            while self._received:
                self._process.send_signal(self._received.pop(0))
        return code if code is None or code >= 0 else 128 - code

    def _start(self) -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(self._words, stdout=self._stdout, close_fds=False)
        except OSError as error:
            raise InputError(
                f"The command {self._words[0]} cannot be started: {error.strerror}.",
                "Give a program and then its arguments, as in: snugtune watch -- python train.py",
            ) from error

    def _catch_signals(self) -> set[int]:
        if threading.current_thread() is not threading.main_thread():
            return set()
        numbers = (getattr(signal, name) for name in _RELAYED if hasattr(signal, name))
        # What is ignored here, as under nohup, stays ignored in the command.
        caught = {number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)}
        for number in caught:
            self._undo.callback(signal.signal, number, signal.signal(number, self._receive))
        return caught

    def _receive(self, number: int, _frame: object) -> None:
        if number not in _FROM_KEYS or not _is_in_foreground():
            self._received.append(number)

    def _pause(self, seconds: float) -> None:
        if sys.platform != "linux" or not self._awaited:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(min(seconds, 0.1))
        elif sent := signal.sigtimedwait(self._awaited, seconds):
            if sent.si_signo == signal.SIGCHLD:
                self._reap_orphans()
            elif sent.si_signo in self._awaited and not (
                sent.si_signo in _FROM_KEYS and sent.si_code == _SENT_BY_KERNEL
            ):
                self._received.append(sent.si_signo)

    def _reap_orphans(self) -> None:
        ended = os.WEXITED | os.WNOHANG | os.WNOWAIT
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitid(os.P_ALL, 0, ended)) and child.si_pid != self._process.pid:
                os.waitpid(child.si_pid, 0)


def _adopt_orphans(wanted: bool) -> None:
    """A process whose parent ends at once would otherwise leave the tree before it was ever seen."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (wanted, 0, 0, 0)))


def _is_in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
