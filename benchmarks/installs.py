"""Installs the last commit as a user would, twice, and uses it away from the checkout.

    python benchmarks/installs.py [--part wheel|git]

`wheel` installs a built wheel with the `all` extra. `git` installs from a git URL with no extras, asks for each
thing that needs one, runs the commands that the refusals give, and trains with those things, hub data apart.
Each gets a new virtual environment, which is removed afterwards.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

from running import first_rows, scratch_folder

ROOT = Path(__file__).resolve().parents[1]
URL = f"git+{ROOT.as_uri()}"
MODEL = "google/flan-t5-small"
TRAIN = f"snugtune train {MODEL} --max-steps 2 --batch-size 2"
NEED_AN_EXTRA = (
    "rows.jsonl --quantize nf4",
    "rows.parquet",
    "rows.xlsx",
    "someone/rows",
    "rows.jsonl --engine deepspeed",
    "rows.jsonl --track tensorboard",
    "rows.jsonl --track wandb",
)
WRITE_TABLES = (
    "import pandas; rows = pandas.read_json('rows.jsonl', lines=True); "
    "rows[:8].to_parquet('rows.parquet'); rows[8:].to_excel('rows.xlsx', index=False)"
)


class User:
    """Someone in an empty folder, with a new virtual environment."""

    def __init__(self, folder: Path) -> None:
        venv.create(folder / "venv", with_pip=True)
        self.folder, self._programs = folder, folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
        self._environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | {
            "PATH": f"{self._programs}{os.pathsep}{os.environ['PATH']}",
            "SNUGTUNE_CACHE": str(folder / "cache"),
            "WANDB_MODE": "offline",
        }
        first_rows(ROOT / "examples/sql.jsonl", 10, folder / "rows.jsonl")

    def run(self, command: str, *more: object, must_fail: bool = False) -> str:
        """All that it printed."""
        print("$", command, flush=True)
        program, *arguments = shlex.split(command)
        done = subprocess.run(
            [self._programs / program, *arguments, *map(str, more)],
            cwd=self.folder,
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        if bool(done.returncode) != must_fail or "Traceback" in done.stdout:
            sys.exit(f"It ended with code {done.returncode}:\n{done.stdout[-3000:]}")
        return done.stdout

    def pip(self, command: str) -> None:
        self.run(command, "--no-compile", "--constraint", ROOT / "constraints.txt")

    def train_and_use(self, flags: str) -> None:
        self.run(f"{TRAIN} {flags} --out run")
        self.run('snugtune generate run "How many books are Dutch?" --max-new-tokens 8')
        self.run("snugtune export run --out merged")
        for name in ("run/report.html", "merged/config.json"):
            if not (self.folder / name).is_file():
                sys.exit(f"There is no {name}.")


def from_a_wheel(user: User) -> None:
    user.run(f"pip wheel --no-deps {URL}")
    [wheel] = user.folder.glob("*.whl")
    listing = ["git", "ls-tree", "-r", "--name-only", "HEAD:src"]
    wanted = subprocess.check_output(listing, cwd=ROOT, encoding="utf-8").splitlines()
    with zipfile.ZipFile(wheel) as archive:
        packed = {re.sub(r".*\.dist-info/", "", name) for name in archive.namelist()}
    if missing := {*wanted, "licenses/LICENSE"} - packed:
        sys.exit(f"The wheel lacks {', '.join(sorted(missing))}.")
    user.pip(f"pip install {wheel.name}[all]")
    user.run("pip check")
    user.run("python -c", WRITE_TABLES)
    user.train_and_use("rows.parquet --eval-data rows.xlsx --track tensorboard,wandb")


def from_git(user: User) -> None:
    user.pip(f"pip install {URL}")
    user.train_and_use("rows.jsonl")
    # Their first bytes are all that is read before the refusal.
    (user.folder / "rows.parquet").write_bytes(b"PAR1....")
    with zipfile.ZipFile(user.folder / "rows.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    fixes = []
    for flags in NEED_AN_EXTRA:
        refusal = user.run(f"{TRAIN} {flags}", must_fail=True)
        print(refusal)
        if not (fix := re.search(r"run: (pip install [\w -]+)", " ".join(refusal.split()))):
            sys.exit("That gives no install command.")
        fixes.append(fix[1])
    for command in fixes:
        user.pip(command)
    user.run("python -c", WRITE_TABLES)
    user.run(f"{TRAIN} rows.parquet --eval-data rows.xlsx --quantize nf4 --track tensorboard,wandb")
    user.run(f"{TRAIN} rows.jsonl --no-eval --engine deepspeed")


def main() -> None:
    parts = {"wheel": from_a_wheel, "git": from_git}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--part", choices=parts)
    chosen = parser.parse_args().part
    for name in [chosen] if chosen else parts:
        with scratch_folder() as folder:
            parts[name](User(folder))
        print(f"The {name} install works.\n")


if __name__ == "__main__":
    main()
