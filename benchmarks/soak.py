"""Kills a run again and again at random moments, resumes it each time, and compares it with an unbroken run."""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import time
from pathlib import Path

from running import scratch_folder, train


def last_step(run: Path) -> int:
    with contextlib.suppress(OSError):
        lines = (run / "events.jsonl").read_text().splitlines(keepends=True)
        events = [json.loads(line) for line in lines if line.endswith("\n")]
        return next((event["step"] for event in reversed(events) if event["kind"] == "step"), 0)
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options, more = parser.parse_known_args()
    chance, steps = random.Random(options.seed), 8 * options.kills
    flags = [
        "--max-steps",
        steps,
        "--batch-size",
        4,
        "--lora-dropout",
        0.1,
        "--no-eval",
        "--save-every",
        2,
        *more,
    ]

    with scratch_folder() as folder:
        whole, run = train(options.model, options.data, folder / "whole", *flags), folder / "run"
        command = [
            sys.executable,
            "-m",
            "snugtune",
            "train",
            options.model,
            options.data,
            "--out",
            run,
            "--resume",
        ]
        command = [str(each) for each in (*command, *flags)]
        during_a_save = 0
        for kill in range(options.kills):
            aims_at_a_save, after = kill % 3 == 0, last_step(run) + chance.randint(1, 5)
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                while last_step(run) < after or (
                    aims_at_a_save and not any(run.glob("checkpoints/*.partial"))
                ):
                    if process.poll() is not None:
                        sys.exit(
                            f"The run ended by itself, with code {process.returncode}, before kill {kill + 1}."
                        )
                    time.sleep(0.001)
                time.sleep(0 if aims_at_a_save else chance.random() * whole["train_seconds"] / steps)
                process.kill()
            during_a_save += any(run.glob("checkpoints/*.partial"))
        resumed = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)
        weights = [next(each.glob("model/*.safetensors")).read_bytes() for each in (folder / "whole", run)]
    is_same = weights[0] == weights[1] and resumed["losses"] == whole["losses"]
    print(
        f"{options.kills} kills, {during_a_save} during a save. Weights and losses bit for bit the same: {is_same}"
    )
    sys.exit(not is_same)


if __name__ == "__main__":
    main()
