"""LoRA steps on a card, ours and the peers'.

On a real card it prints tokens/s and the share of the matmul rate, for Qwen3-0.6B and Qwen3-8B of random weights.
With none it prints the launches, waits, memory traffic and memory of one step on an emulated RTX 4090.
Run it with the interpreter of `make .venv-cuda/.installed`. It exits with 1 if snugtune misses a target.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import hollow
from card_speed import SIDE, Track
from gpu_cases import Commands
from running import EMULATE, describe, print_header, print_row, scratch_folder

_STEPS, _MOST_ERROR, _MOST_SECONDS = 3, 0.02, 7200


class Work(NamedTuple):
    model: str
    batch_size: int
    max_length: int
    quantize: str
    peers_checkpoint: bool
    # Those of `snugtune.train`.
    options: dict[str, Any]
    most_launches: int
    most_gigabytes: float = float("inf")


_WHOLE = {"set": {"checkpointed_layers": 0, "micro_batch_tokens": 4096}}
_RESIDENT = {"set": {"streamed_layers": 0}}
WORKS = {
    "small": Work("Qwen3-0.6B", 2, 2048, "none", False, _WHOLE, 2000),
    "small-tight": Work("Qwen3-0.6B", 2, 2048, "none", False, _WHOLE | {"memory": "6.6GB"}, 2000, 5.9),
    "nf4": Work("Llama-3.1-8B", 1, 2048, "nf4", True, _RESIDENT | {"memory": "7.65GB"}, 4500),
    "long": Work("Llama-3.1-8B", 1, 32768, "nf4", True, _RESIDENT, 12000),
    "long-tight": Work("Llama-3.1-8B", 1, 32768, "nf4", True, _RESIDENT | {"memory": "10.9GB"}, 12000, 9.9),
}


def run(tool: str, python: str, task: Path) -> dict[str, Any] | str:
    """The counts, or the last line of the error."""
    done = subprocess.run(
        [python, EMULATE, "--gpu", "RTX4090", "--shapes", "--", python, SIDE, tool, task],
        capture_output=True,
        encoding="utf-8",
        # Unsloth writes compiled code where it runs.
        cwd=task.parent,
        env=os.environ | {"USE_HUB_KERNELS": "0", "HF_HUB_OFFLINE": "1"},
    )
    if done.returncode:
        return (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1][:100]
    return json.loads(done.stdout.splitlines()[-1])


def misses_of(work: Work, result: dict[str, Any] | str) -> list[str]:
    if isinstance(result, str):
        return ["failed"]
    error = result["plan"]["peak_tensor_bytes"] / result["allocated"] - 1
    faults = {
        f"has over {work.most_launches:,} launches": result["launches"] > work.most_launches,
        f"takes over {work.most_gigabytes} GB": result["allocated"] > work.most_gigabytes * 1e9,
        f"is {error:+.1%} off its plan": abs(error) > _MOST_ERROR,
    } | {f"raised {code}": code in result["findings"] for code in ("out-of-memory", "kernel-failed")}
    return [fault for fault, is_found in faults.items() if is_found]


def cells_of(result: dict[str, Any] | str) -> list[str]:
    if isinstance(result, str):
        return [f"Failed: {result}", *[""] * 4]
    return [
        describe(result["plan"]["setup"]) if "plan" in result else "",
        f"{result['launches']:,}",
        f"{result['waits']:,}",
        "over " * (result["unseen_launches"] > 0) + f"{result['bytes'] / 1e9:,.1f}",
        f"{result['allocated'] / 1e9:.2f}",
    ]


def time_on(hardware: dict[str, Any], commands: Commands, options: argparse.Namespace) -> bool:
    track = Track(hardware, commands, options.unsloth)
    with scratch_folder(options.scratch) as scratch:
        track.run(scratch)
    print("", *(f"{name} failed:\n{str(error)[-2000:]}" for name, error in track.failures.items()), sep="\n")
    print(*track.misses, sep="\n")
    return not (track.failures or track.misses)


def count(options: argparse.Namespace) -> bool:
    misses = []
    peers = {
        "trl": options.trl and sys.executable,
        "unsloth": options.unsloth and str(options.unsloth.absolute()),
    }
    print_header("Work", "Tool", "Setup", "Launches", "Waits", "GB moved outside products", "GB allocated")
    for name in options.only or WORKS:
        work = WORKS[name]
        # The peers take no budget, so a tight row would only repeat the one before it.
        tools = {"snugtune": sys.executable} | ({} if name.endswith("-tight") else peers)
        with scratch_folder() as scratch:
            model = hollow.write_model(options.models / work.model, scratch / "model")
            rows = hollow.documents(_STEPS * work.batch_size, work.max_length, work.max_length)
            for tool, python in tools.items():
                if python:
                    task = work._asdict() | {"model": str(model), "rows": rows, "out": str(scratch / tool)}
                    (file := scratch / "task.json").write_text(json.dumps(task))
                    print_row([name, tool, *cells_of(result := run(tool, python, file))])
                    misses += (
                        [f"{name} {each}." for each in misses_of(work, result)] if tool == "snugtune" else []
                    )
    print("\nEmulated, for one optimizer step.", *misses, sep="\n")
    return not misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--unsloth", type=Path, metavar="PYTHON", help="run Unsloth, with its environment's interpreter"
    )
    real = parser.add_argument_group("on a real card, where the peer is Unsloth if it is given and else TRL")
    real.add_argument("--scratch", help="a folder on a disk with 17 GB free, for the random weights")
    real.add_argument("--emulate", action="store_true", help="count on the emulator all the same")
    emulated = parser.add_argument_group("on the emulator")
    emulated.add_argument("models", type=Path, nargs="?", help="a folder of model folders with config.json")
    emulated.add_argument("--only", choices=WORKS, action="append", help="may be repeated")
    emulated.add_argument("--trl", action="store_true", help="also run TRL with PEFT")
    options, commands = parser.parse_args(), Commands(_MOST_SECONDS)
    if not options.emulate and (hardware := commands.snugtune("hardware"))["kind"] == "cuda":
        sys.exit(not time_on(hardware, commands, options))
    if options.models is None:
        parser.error("the emulator needs the folder of models")
    sys.exit(not count(options))


if __name__ == "__main__":
    main()
