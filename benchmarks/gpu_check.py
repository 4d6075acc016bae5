"""Checks snugtune on this machine's GPU: its speed beside a peer's, the `gpu` tests, then the planner's predictions.

It makes its own models and data, downloads nothing, and prints Markdown that can be pasted into a bug report.
"""

import argparse
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bug_report import anonymous, machine_facts
from card_speed import Track
from gpu_cases import CASES, IS_EMULATED, SHAPES, TINY, Bench, CaseError, Commands, why_not
from running import GIB, ROOT, print_header, print_row, scratch_folder

_ERROR_LINES = 25
# A lent machine may allow a command only ten minutes. With its start, a part that runs alone takes under nine.
_SECONDS_ALONE, _SECONDS_AMONG_OTHERS = 500, 7200
# The most valuable first.
PARTS = {
    "race": ["race"],
    "tests": ["tests"],
    "speed": ["default", "unfused", "graphs", "peer"],
    "formats": ["nf4", "compiled", "fp16", "full", "int8"],
    "memory": ["tight", "checkpointed", "streamed", "offloaded", "disk"],
    "engines": ["generate", "ddp", "fsdp", "zero3", "zero-offload"],
}


def run_tests(commands: Commands) -> str:
    if missing := [name for name in ("pytest", "hypothesis") if find_spec(name) is None]:
        return f"Skipped: they need {', '.join(missing)}."
    # Collecting the others would need everything that they import.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.gpu" in path.read_bytes()]
    options = "-m gpu --quiet --tb=line -rfEs --disable-warnings --continue-on-collection-errors"
    *lines, summary = commands.python("-m", "pytest", *options.split(), *files).splitlines()
    return "\n".join([summary, *(f"- {line}" for line in lines if line.startswith("SKIPPED"))])


def run_cases(bench: Bench, names: list[str], hardware: dict[str, Any]) -> dict[str, CaseError]:
    found = "Emulated" if IS_EMULATED else "Measured"
    columns = "Case", "Setup", "Predicted GiB", f"{found} GiB", "Driver's GiB", "Predicted s", f"{found} s"
    print_header(*(columns := (*columns, "Loss", "Notes")))
    failures, comparison = {}, ""
    for name in names:
        try:
            if reason := why_not(CASES[name], hardware):
                cells = [f"skipped: {reason}"]
            elif name == "peer":
                cells, comparison = ["below"], bench.compare()
            else:
                cells = bench.generate() if name == "generate" else bench.train(name)
        except CaseError as error:
            cells, failures[name] = ["**failed**"], error
        print_row([name, *cells, *[""] * (len(columns) - 1 - len(cells))])
    if comparison:
        print(f"\n{comparison}")
    return failures


def print_failure(title: str, error: CaseError, scratch: Path) -> None:
    lines = [line.rstrip()[:300] for line in anonymous(str(error), scratch).splitlines() if line.strip()]
    print(f"\n**{title} failed**\n\n```", *lines[-_ERROR_LINES:], "```", sep="\n", flush=True)


def run_race(
    options: argparse.Namespace, hardware: dict[str, Any], scratch: Path, commands: Commands
) -> bool:
    """A missed target is reported, and is no failure of the check."""
    if hardware["kind"] != "cuda":
        print("\nSkipped: it needs a GPU.")
        return True
    track = Track(hardware, commands, options.unsloth)
    try:
        track.run(scratch)
    except CaseError as error:
        track.failures["Measuring the matmul rate"] = error
    for miss in track.misses:
        print(f"\n{miss}")
    for name, error in track.failures.items():
        print_failure(name, error, scratch)
    return not track.failures


def run_part(
    names: list[str], options: argparse.Namespace, hardware: dict[str, Any], scratch: Path, commands: Commands
) -> bool:
    if names == ["race"]:
        return run_race(options, hardware, scratch, commands)
    if names == ["tests"]:
        try:
            print(f"\n{anonymous(run_tests(commands), scratch)}", flush=True)
        except CaseError as error:
            print_failure("The tests", error, scratch)
            return False
        return True
    free, is_sound = min(hardware["device_memory"].values(), default=hardware["memory_bytes"]) / GIB, True
    shape = (
        TINY if options.cpu or IS_EMULATED else next(each for least, each in SHAPES.items() if free >= least)
    )
    for family in options.model or ["llama", "t5"]:
        if not commands.seconds_left:
            print(f"\nThe part's time ran out before {family}, which `--model {family}` runs alone.")
            return False
        with scratch_folder(str(scratch)) as folder:
            bench = Bench(folder, family, shape, hardware, commands)
            print(f"\n{family}: {bench.weight_bytes / 2e6:,.1f} million weights, {shape.steps} steps")
            for name, error in run_cases(bench, names, hardware).items():
                is_sound = False
                print_failure(name, error, scratch)
    return is_sound


def check(options: argparse.Namespace, scratch: Path) -> bool:
    """Whether nothing failed. Only its children open a card, so that this process holds none of its memory."""
    commands = Commands(_SECONDS_ALONE if options.part else _SECONDS_AMONG_OTHERS)
    hardware = commands.snugtune("hardware")
    if hardware["kind"] != "cuda" and not options.cpu:
        causes = "".join(f"{each['message']} {each['fix']}\n" for each in hardware["findings"])
        sys.exit(
            f"There is no CUDA GPU to check.\n{causes}--cpu runs the same check on the CPU, with tiny models."
        )
    print("## snugtune GPU check" + ", run on a CPU" * options.cpu + ", emulated" * IS_EMULATED + "\n")
    print(*(f"- {name}: {fact}" for name, fact in machine_facts(hardware).items()), sep="\n", flush=True)
    results = []
    for number, (part, names) in enumerate(PARTS.items(), 1):
        names = [name for name in names if name in (options.only or names)]
        if names and options.part in (None, number):
            print(f"\n### Part {number} of {len(PARTS)}: {part}", flush=True)
            results.append(run_part(names, options, hardware, scratch, commands))
            commands = Commands(_SECONDS_AMONG_OTHERS)
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, with tiny models")
    selection = parser.add_mutually_exclusive_group()
    selection.add_argument("--part", type=int, choices=range(1, len(PARTS) + 1), help="in under 9 minutes")
    selection.add_argument(
        "--only", choices=["race", "tests", *CASES], action="append", help="may be repeated"
    )
    parser.add_argument("--model", choices=["t5", "llama"], action="append", help="default: both")
    parser.add_argument("--scratch", help="a folder on a disk with 17 GB free, for the random weights")
    parser.add_argument("--unsloth", type=Path, metavar="PYTHON", help="race Unsloth, with its interpreter")
    options = parser.parse_args()
    if options.scratch and not Path(options.scratch).is_dir():
        parser.error(f"--scratch {options.scratch} is not a folder")
    if options.unsloth and not options.unsloth.is_file():
        parser.error(f"--unsloth {options.unsloth} is not a file")
    # An error's text may not fit the code page that Windows gives a redirected output.
    sys.stdout.reconfigure(errors="replace")
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    with scratch_folder(options.scratch) as scratch:
        try:
            is_sound = check(options, scratch.resolve())
        except CaseError as error:
            is_sound = False
            print_failure("Detecting the hardware", error, scratch)
    sys.exit(0 if is_sound else 1)


if __name__ == "__main__":
    main()
