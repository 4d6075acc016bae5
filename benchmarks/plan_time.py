"""The seconds that `snugtune plan` takes for each model in a folder, with nothing cached and then again.

Other flags are passed on to the command. It exits with 1 if a plan misses a target.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from running import describe, print_header, print_row, scratch_folder

from snugtune.spec.errors import DoesNotFitError

_MOST_COLD_SECONDS, _MOST_SECONDS_AGAIN = 10, 3


def timed_plan(model: Path, flags: list[str], cache: Path) -> tuple[float, str]:
    """Of the whole command, with the setup that it chose."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "snugtune", "plan", model, *flags, "--json"],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"SNUGTUNE_CACHE": str(cache)},
    )
    seconds = time.perf_counter() - started
    if done.returncode not in (0, DoesNotFitError.exit_code):
        sys.exit(f"The plan for {model.name} failed:\n{done.stderr[-3000:]}")
    plan = json.loads(done.stdout)
    return seconds, describe(plan["setup"]) if plan["fits"] else "nothing fits"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("models", type=Path, help="a folder with each model's config.json, under its name")
    parser.add_argument("--only", metavar="NAME", action="append", help="may be repeated")
    parser.add_argument("--max-length", type=int, default=2048, help="or a model's own limit, if less")
    (options, flags), misses = parser.parse_known_args(), []
    found = sorted(path.parent.name for path in options.models.glob("*/config.json"))
    if not found or not set(options.only or ()) <= set(found):
        parser.error(f"the models in {options.models} are: {', '.join(found) or 'none'}")
    print_header("Model", "Setup", "Nothing cached, s", "Again, s")
    for name in options.only or found:
        config = json.loads((options.models / name / "config.json").read_text(encoding="utf-8"))
        length = min(options.max_length, config.get("max_position_embeddings") or options.max_length)
        with scratch_folder() as cache:
            (cold, setup), (again, _) = (
                timed_plan(options.models / name, [*flags, f"--max-length={length}"], cache) for _ in range(2)
            )
        print_row([name, setup, f"{cold:.1f}", f"{again:.1f}"])
        misses += [name] * (cold >= _MOST_COLD_SECONDS or again >= _MOST_SECONDS_AGAIN)
    targets = f"{_MOST_COLD_SECONDS} s with nothing cached or {_MOST_SECONDS_AGAIN} s again"
    print(f"\nMeasured. Over {targets}: {', '.join(misses) or 'none'}.")
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
