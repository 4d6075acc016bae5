"""Runs the `gpu` tests on this machine's card, or else on emulated ones, and says which.

Other arguments go to pytest.
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parents[1]
_SECONDS_FOR_A_PASS = 1200


class Pass(NamedTuple):
    title: str
    markers: str
    emulator_flags: str = ""


EMULATED = (
    Pass("an emulated RTX 4090", "gpu and not two_cards and not shapes", "--gpu RTX4090"),
    Pass("an emulated T4", "gpu and every_card", "--gpu T4"),
    Pass("an emulated P40", "gpu and every_card", "--gpu P40"),
    Pass("two emulated RTX 4090s", "gpu and two_cards", "--gpu RTX4090 --count 2"),
    Pass("an emulated RTX 4090, without values", "gpu and shapes", "--gpu RTX4090 --shapes"),
)


class Outcome(NamedTuple):
    has_passed: bool
    ran: set[str]
    skipped: set[str]


def run(chosen: Pass, arguments: list[str]) -> Outcome:
    emulator = [sys.executable, ROOT / "tools/emulator/emulate.py", *chosen.emulator_flags.split(), "--"]
    # Collecting the other files would take longer, and need everything that they import.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.gpu" in path.read_bytes()]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        pytest = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", "--disable-warnings"]
        pytest += ["-m", chosen.markers, f"--junit-xml={report}", f"--basetemp={folder}/tests"]
        done = subprocess.run(
            [*(emulator if chosen.emulator_flags else ()), *pytest, *files, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            cwd=ROOT,
            timeout=_SECONDS_FOR_A_PASS,
        )
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    print(f"\nOn {chosen.title}, with exit code {done.returncode}:\n{done.stdout.rstrip()}", flush=True)
    names = {f"{case.get('classname')}.{case.get('name')}": case.find("skipped") is None for case in cases}
    ran = {name for name, has_run in names.items() if has_run}
    # pytest exits with 5 when `arguments` leave this pass no test.
    return Outcome(done.returncode in ((0, 5) if arguments else (0,)), ran, set(names) - ran)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulated", action="store_true", help="also where there is a card")
    parser.add_argument("--slow", action="store_true", help="emulate the tests marked `slow` too")
    options, arguments = parser.parse_known_args()
    if torch.cuda.is_available() and not options.emulated:
        sys.exit(not run(Pass(f"the real {torch.cuda.get_device_name()}", "gpu"), arguments).has_passed)
    if sys.platform != "linux" or not torch.version.cuda:
        sys.exit("There is no card, and the emulator needs Linux and a CUDA build of torch.")
    print(f"The gpu tests run emulated, with torch {torch.__version__}.", flush=True)
    subprocess.run([sys.executable, ROOT / "tools/emulator/emulate.py", "true"], check=True)
    passes = [each._replace(markers=each.markers + " and not slow" * (not options.slow)) for each in EMULATED]
    with ThreadPoolExecutor(2) as pool:
        passed, ran, skipped = zip(*pool.map(lambda each: run(each, arguments), passes), strict=True)
    if never := set.union(*skipped) - set.union(*ran):
        sys.exit("\n  ".join(["\nThese were skipped on every card:", *sorted(never)]))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
