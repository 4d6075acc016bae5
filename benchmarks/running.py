"""What the benchmarks share: running a command in a process of its own, and printing a table."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

GIB = 2**30
ROOT = Path(__file__).resolve().parents[1]
EMULATE = ROOT / "tools/emulator/emulate.py"


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="snugtune-benchmark-", dir=parent) as folder:
        yield Path(folder)


def python_json(*arguments: object) -> dict[str, Any]:
    """The JSON object on the last line that a Python command prints."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, encoding="utf-8")
    if done.returncode:
        sys.exit(f"{' '.join(map(str, arguments))} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def train(model: object, data: object, out: Path, *flags: object) -> dict[str, Any]:
    shutil.rmtree(out, ignore_errors=True)
    return python_json("-m", "snugtune", "train", model, data, "--out", out, "--json", *flags)


def first_rows(source: str | Path, count: int, target: Path) -> Path:
    with Path(source).open("rb") as file:
        target.write_bytes(b"".join(islice(file, count)))
    return target


def peak_bytes() -> int:
    """Of this process, for a peer to report."""
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved()
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    memory = psutil.Process().memory_info()
    return getattr(memory, "peak_wset", memory.rss)


def describe(setup: dict[str, Any]) -> str:
    words = [setup["dtype"], f"{setup['micro_batch_tokens']} tokens"]
    words += [f"stored in {setup['storage']}"] * (setup["storage"] != setup["dtype"])
    words += [setup["quantize"]] * (setup["quantize"] != "none")
    words += [setup["optimizer"]] * (setup["optimizer"] != "adamw")
    words += ["bf16 adapters"] * (setup["adapter_storage"] == "bf16") + ["stock"] * (setup["path"] == "stock")
    for key, word in (("checkpointed_layers", "checkpointed"), ("streamed_layers", "streamed")):
        words += [f"{setup[key]} {word}"] * bool(setup[key])
    words += ["graphs"] * setup["cuda_graphs"]
    words += ["tiled"] * bool(setup["feed_forward_tile"]) + ["lean"] * (setup["allocator"] == "lean")
    return ", ".join(words)


def print_header(*names: str) -> None:
    print()
    print_row(names)
    print("|" + "---|" * len(names))


def print_row(cells: Sequence[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
