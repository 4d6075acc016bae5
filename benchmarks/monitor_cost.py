"""What the monitor and the report cost, and how close `watch` comes on a forking program of known size.

python benchmarks/monitor_cost.py [--gib 4] [--seconds 60] [--run RUN]
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from running import GIB, print_header, print_row, scratch_folder

import snugtune
from snugtune.monitor.sampling import BackgroundSampler

# Half of the memory is shared by four processes and half is private. They keep faulting in fresh pages, which
# gives the monitor a reason to walk them whenever it can.
FORKING = """
import mmap, os, sys, time
size, end = int(sys.argv[1]), time.time() + float(sys.argv[2])
shared = bytearray(b"x") * (size // 2)
for _ in range(3):
    if os.fork() == 0:
        break
own = bytearray(b"y") * (size // 8)
while time.time() < end:
    with mmap.mmap(-1, 1 << 20) as fresh:
        fresh[::4096] = bytes(256)
    time.sleep(0.02)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=4)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--run", help="A run folder whose report to time.")
    parser.add_argument("--as-a-run", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    size, seconds = int(options.gib * GIB), options.seconds
    if options.as_a_run:
        with subprocess.Popen([sys.executable, "-S", "-c", FORKING, str(size), str(seconds)]):
            print_cost("In a run, four more processes", cost_in_a_run(seconds))
        return

    print_header("Monitor", "CPU seconds", "Of one core", "Of one core, in the second half")
    print_cost("In a run, one process", cost_in_a_run(seconds / 10))
    # Both monitors follow the same forking program, each from a process of its own.
    spent: list[tuple[float, float]] = []
    result = snugtune.watch(
        [sys.executable, *sys.argv, "--as-a-run"],
        on_event=lambda _: spent.append((time.monotonic(), time.process_time())),
    )
    print_cost("`watch` on those five", spent)
    print(f"\n`watch` measured {result.peak_ram_bytes / size:.1%} of the {options.gib:g} GiB allocated.")

    if options.run:
        with scratch_folder() as folder:
            started = time.perf_counter()
            page = snugtune.report(options.run, out=folder).out
            took = time.perf_counter() - started
            print(
                f"The report took {took:.2f} s with its imports, and is {Path(page).stat().st_size / 1000:.0f} kB."
            )


def cost_in_a_run(seconds: float) -> list[tuple[float, float]]:
    monitor, spent = BackgroundSampler(None), []
    for _ in range(10):
        spent.append((time.monotonic(), time.process_time()))
        time.sleep(seconds / 10)
    spent.append((time.monotonic(), time.process_time()))
    monitor.close()
    return spent


def print_cost(name: str, spent: list[tuple[float, float]]) -> None:
    (start, first), (middle, half), (end, last) = spent[0], spent[len(spent) // 2], spent[-1]
    shares = (last - first) / (end - start), (last - half) / (end - middle)
    print_row([name, f"{last - first:.3f} in {end - start:.0f} s", *(f"{share:.2%}" for share in shares)])


if __name__ == "__main__":
    main()
