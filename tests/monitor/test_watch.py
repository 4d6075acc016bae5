"""`snugtune watch` on real programs."""

import json
import os
import signal
import subprocess
import sys

import pytest

import snugtune

MIB = 2**20
WATCH = [sys.executable, "-m", "snugtune", "watch"]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and Linux's accounting of pages")
on_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

# Holds 200 MiB, and forks three workers. When all have done their work, everything is held for a second.
FORKING = """
import mmap, os, time
SIZE = 100 << 20
held = bytearray(b"x") * (2 * SIZE)
common = mmap.mmap(-1, SIZE)
ready, tell = os.pipe()
over, end = os.pipe()
for _ in range(3):
    if os.fork() == 0:
        os.close(end)
        {work}
        os.write(tell, b".")
        os.read(over, 1)
        os._exit(0)
for _ in range(3):
    os.read(ready, 1)
time.sleep(1)
"""


def watched(program):
    done = subprocess.run([*WATCH, "--json", "--", sys.executable, "-S", "-c", program], capture_output=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@on_linux
@pytest.mark.parametrize(
    ("work", "mib"),
    [
        ("pass", 200),
        ("own = bytearray(b'y') * SIZE", 500),
        ("held[:SIZE:4096] = bytes(SIZE // 4096)", 500),
        ("common[::4096] = bytes(SIZE // 4096)", 300),
        ("os.fork() and os._exit(0); own = bytearray(b'y') * SIZE", 500),
    ],
    ids=["shared", "private", "copied on write", "shared mapping", "orphans"],
)
def test_a_forking_program_is_measured_within_five_percent(work, mib):
    # The interpreter's own pages are about 8 MiB.
    result = watched(FORKING.format(work=work))
    assert result["peak_ram_bytes"] / MIB == pytest.approx(mib + 8, rel=0.03)
    assert result["seconds"] > 1 and result["findings"] == []


@on_linux
def test_a_last_brief_spike_is_not_missed():
    result = watched("import os; spike = bytearray(b'x') * (300 << 20); os._exit(0)")
    assert result["peak_ram_bytes"] / MIB == pytest.approx(308, rel=0.03)


@on_linux
def test_children_that_come_and_go_are_not_counted_twice():
    program = """
import os, subprocess
held = bytearray(b"x") * (300 << 20)
for _ in range(12):
    pids = [os.fork() or os._exit(0) for _ in range(3)]
    subprocess.run(["true"])
    for pid in pids:
        os.waitpid(pid, 0)
"""
    assert watched(program)["peak_ram_bytes"] / MIB == pytest.approx(310, rel=0.04)


@pytest.mark.parametrize("flags", [[], ["--json", "--"]])
def test_input_output_and_the_exit_code_pass_through(flags):
    program = "import sys; print(input(), *sys.argv[1:]); sys.exit(7)"
    done = subprocess.run(
        [*WATCH, *flags, sys.executable, "-c", program, "--json", "--help"],
        input="in",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 7
    if flags:
        assert json.loads(done.stdout)["exit_code"] == 7 and done.stderr == "in --json --help\n"
    else:
        assert done.stdout == "in --json --help\n" and "peak RAM" in done.stderr


@on_posix
@pytest.mark.parametrize(("name", "code"), [("SIGINT", 5), ("SIGUSR1", 5), ("SIGTERM", 128 + 15)])
def test_signals_reach_the_command(name, code):
    program = """
import signal, sys, time
for each in signal.SIGINT, signal.SIGUSR1:
    signal.signal(each, lambda *_: sys.exit(5))
print("ready", flush=True)
time.sleep(60)
"""
    with subprocess.Popen(
        [*WATCH, "--json", "--", sys.executable, "-c", program],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell's background job starts with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stderr.readline() == b"ready\n"
        process.send_signal(getattr(signal, name))
        assert json.loads(process.stdout.read())["exit_code"] == process.wait() == code


@on_linux
def test_ctrl_c_on_a_terminal_reaches_the_command_once():
    import pty

    program = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("ready", flush=True)
senders = [signal.sigtimedwait([signal.SIGINT], 60).si_pid]
while sent := signal.sigtimedwait([signal.SIGINT], 0.5):
    senders.append(sent.si_pid)
print("senders", senders)
"""
    ours, theirs = pty.openpty()

    def take_the_terminal():
        os.login_tty(theirs)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with (
        subprocess.Popen([*WATCH, sys.executable, "-c", program], preexec_fn=take_the_terminal) as process,
        os.fdopen(ours, "r+b", buffering=0) as terminal,
    ):
        os.close(theirs)
        assert b"ready" in terminal.readline()
        terminal.write(b"\x03")
        assert b"senders [0]" in terminal.readline()
        assert process.wait() == 0


def test_the_function_measures_the_command_and_not_its_caller_and_restores_signals(tmp_path):
    handler, events = signal.getsignal(signal.SIGTERM), []
    with (tmp_path / "out").open("w") as file:
        program = "import time; print('hello'); time.sleep(0.3)"
        result = snugtune.watch([sys.executable, "-S", "-c", program], stdout=file, on_event=events.append)
    assert 2 * MIB < result.peak_ram_bytes < 25 * MIB and events[0].reading
    assert (tmp_path / "out").read_text() == "hello\n" and signal.getsignal(signal.SIGTERM) == handler


def test_a_command_that_cannot_start_is_bad_input(command, tmp_path):
    for words in ([tmp_path / "missing"], [tmp_path], [""]):
        code, output, errors = command("watch", "--json", "--", *words)
        assert (code, output) == (2, "") and "cannot be started" in errors
    assert command("watch")[0] == 2
    with pytest.raises(snugtune.InputError, match="must be a list"):
        snugtune.watch("python train.py")
