"""Checks snugtune on this machine's GPU: the `gpu` tests, then predicted against measured memory and time.

It makes its own models and data, downloads nothing, and prints Markdown that can be pasted into a bug report.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from bug_report import anonymous, machine_facts
from random_models import write_random_model, write_rows, write_tokenizer
from running import GIB, describe, print_header, print_row, scratch_folder

from snugtune.monitor.gpus import Gpus, installed_cards
from snugtune.planner.detect import why_no_compiler
from snugtune.spec.hardware import Hardware

ROOT = Path(__file__).resolve().parents[1]
_TIMEOUT_SECONDS, _ERROR_LINES = 1800, 25


class Shape(NamedTuple):
    width: int
    layers: int
    head_size: int = 64
    vocabulary: int = 32000
    # Of the work: words in the longest prompt, examples in a step, and steps.
    longest: int = 384
    batch_size: int = 16
    steps: int = 20


class Case(NamedTuple):
    flags: str = ""
    packages: tuple[str, ...] = ()
    processes: int = 1
    needs_card: bool = False


TINY = Shape(64, 2, head_size=16, vocabulary=1024, longest=24, batch_size=4, steps=3)
# By the least free GiB. Each leaves room for the peer, which may hold the weights in fp32.
SHAPES = {38: Shape(2560, 24, 128), 14: Shape(2048, 16, 128), 7: Shape(1024, 24), 0: Shape(768, 12)}
_ZERO = "--engine deepspeed --set zero_stage="
CASES = {
    "default": Case(),
    "fp16": Case("--set dtype=fp16", needs_card=True),
    "nf4": Case("--quantize nf4", ("bitsandbytes",)),
    "compiled": Case("--set compile=true", needs_card=True),
    "checkpointed": Case("--set checkpointed_layers={layers}"),
    "offloaded": Case("--set offload_checkpoints=true", needs_card=True),
    "streamed": Case("--set streamed_layers={layers} --set stream_from=ram", needs_card=True),
    "disk": Case("--set streamed_layers={layers} --set stream_from=disk"),
    "tight": Case("--memory {tight}MiB --quantize none"),
    "full": Case("--method full --optimizer adamw8bit", ("bitsandbytes",)),
    "zero-offload": Case(f"{_ZERO}2 --set offload_optimizer=true", ("deepspeed",)),
    "ddp": Case("--engine ddp", processes=2),
    "fsdp": Case("--engine fsdp", processes=2),
    "zero3": Case(f"{_ZERO}3", ("deepspeed",), processes=2),
    "generate": Case(),
    "peer": Case(packages=("accelerate", "datasets", "trl")),
}


class CaseError(Exception):
    """With all that the command printed."""


def python(*arguments: object, **variables: str) -> str:
    """What a Python command prints, in a process of its own, so that a broken context ends with it."""
    try:
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1", "NO_COLOR": "1", **variables},
            cwd=ROOT,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise CaseError(f"It had not ended after {_TIMEOUT_SECONDS // 60} minutes.") from None
    if done.returncode:
        raise CaseError(f"{done.stdout}{done.stderr}\nExit code {done.returncode}.")
    return done.stdout.strip()


def snugtune(*arguments: object) -> dict[str, Any]:
    printed = python("-m", "snugtune", *arguments, "--json")
    try:
        return json.loads(printed)
    except ValueError:
        raise CaseError(f"{printed}\nThat is not one JSON object.") from None


def config_of(family: str, shape: Shape) -> Any:
    heads, inner = shape.width // shape.head_size, shape.width * 11 // 4 // 64 * 64
    common = {"vocab_size": shape.vocabulary, "pad_token_id": 0, "eos_token_id": 1, "dtype": torch.bfloat16}
    if family == "llama":
        return transformers.LlamaConfig(
            hidden_size=shape.width,
            intermediate_size=inner,
            num_hidden_layers=shape.layers,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            bos_token_id=1,
            **common,
        )
    # With no dropout, setups that round alike must end on the same loss.
    return transformers.T5Config(
        d_model=shape.width,
        d_kv=shape.head_size,
        d_ff=inner,
        num_layers=shape.layers // 2,
        num_heads=heads,
        feed_forward_proj="gated-gelu",
        dropout_rate=0.0,
        decoder_start_token_id=0,
        **common,
    )


def why_not(case: Case, hardware: dict[str, Any]) -> str | None:
    if missing := [name for name in case.packages if find_spec(name) is None]:
        return f"needs {', '.join(missing)}"
    if case.needs_card and hardware["kind"] != "cuda":
        return "needs a GPU"
    if "compile=" in case.flags and (reason := why_no_compiler(Hardware(**hardware))):
        return reason
    if hardware["kind"] == "cuda" and case.processes > hardware["devices"]:
        return f"needs {case.processes} GPUs"
    return "needs Linux or WSL" if "--engine" in case.flags and hardware["os"] == "windows" else None


def used_on_cards() -> dict[int, int]:
    with closing(Gpus([card.uuid for card in installed_cards() if card.uuid])) as gpus:
        return {each.index: each.used_bytes for each in gpus.read(()) if each.used_bytes is not None}


def growth_on_cards(run: Path, idle: dict[int, int]) -> str:
    """The most that the driver saw a card gain. Unlike torch's own count, it includes the real context."""
    events = map(json.loads, (run / "events.jsonl").read_text(encoding="utf-8").splitlines())
    readings = [gpu for event in events for gpu in (event.get("reading") or {}).get("gpus", ())]
    gains = [
        gpu["used_bytes"] - idle[gpu["index"]]
        for gpu in readings
        if gpu["index"] in idle and gpu.get("used_bytes")
    ]
    return f"{max(gains) / GIB:.2f}" if gains else ""


class Bench:
    """One model, and the cases that run on it."""

    def __init__(self, folder: Path, family: str, shape: Shape, hardware: dict[str, Any]) -> None:
        self._folder, self._model, self._shape, self._hardware = folder, folder / "base", shape, hardware
        self.weight_bytes = write_random_model(self._model, config_of(family, shape))
        write_tokenizer(self._model, shape.vocabulary)
        self._data = write_rows(folder / "data.jsonl", shape.batch_size * shape.steps, shape.longest)

    def train(self, name: str) -> list[str]:
        case, shape, run, idle = CASES[name], self._shape, self._folder / name, used_on_cards()
        # Beside the weights, room for the context and little else.
        flags = case.flags.format(layers=shape.layers, tight=self.weight_bytes // 2**20 + 1200).split()
        flags += ["--processes", case.processes, "--batch-size", shape.batch_size, "--max-steps", shape.steps]
        try:
            result = snugtune("train", self._model, self._data, "--out", run, "--no-eval", *flags)
            growth = growth_on_cards(run, idle)
        finally:
            if name != "default":
                shutil.rmtree(run, ignore_errors=True)
        plan, peak = result["plan"], result["peak_bytes"]
        notes = [each["code"] for each in result["findings"] if each["severity"] != "note"]
        notes += ["over the budget"] * (peak > plan["hardware"]["memory_bytes"])
        notes += [f"{result['skipped_steps']} steps skipped"] * bool(result["skipped_steps"])
        return [
            f"{describe(plan['setup'])}, {plan['setup']['attention']} attention",
            *(f"{size / GIB:.2f}" for size in (plan["peak_bytes"], peak)),
            growth,
            *(f"{seconds:.1f}" for seconds in (plan["seconds"], result["train_seconds"])),
            f"{result['losses'][0]:.3f} to {result['losses'][-1]:.3f}",
            ", ".join(notes),
        ]

    def generate(self) -> list[str]:
        tuned = self._folder / "default"
        model = tuned if (tuned / "summary.json").exists() else self._model
        result = snugtune("generate", model, "baba babe babi", "--max-new-tokens", 32, "--beams", 2)
        return [
            "2 beams, " + ("tuned" if model is tuned else "base"),
            "",
            f"{result['peak_bytes'] / GIB:.2f}",
        ]

    def compare(self) -> str:
        shape, variables = self._shape, {}
        if self._hardware["kind"] == "cuda":
            # transformers' trainer would spread over every card that it sees.
            index, visible = int(self._hardware["device"][5:]), os.environ.get("CUDA_VISIBLE_DEVICES")
            variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
        sizes = ["--rows", shape.batch_size * shape.steps, "--held-out-rows", shape.batch_size]
        sizes += ["--batch-size", shape.batch_size, "--peer-micro-batch", 4, "--lr", 2e-4]
        sizes += ["--peers", "plain", "grouped"]
        return python(
            ROOT / "benchmarks/compare.py", self._model, self._data, self._data, *sizes, **variables
        )


def run_tests() -> str:
    if find_spec("pytest") is None:
        return 'Skipped: they need `pip install ".[all,dev]"`.'
    # Collecting the others would need everything that they import.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.gpu" in path.read_bytes()]
    options = "-m gpu --quiet --tb=line -rfE --disable-warnings --continue-on-collection-errors"
    return python("-m", "pytest", *options.split(), *files).splitlines()[-1]


def run_cases(bench: Bench, names: list[str], hardware: dict[str, Any]) -> dict[str, CaseError]:
    columns = "Case", "Setup", "Predicted GiB", "Measured GiB", "Driver's GiB", "Predicted s", "Measured s"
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


def check(options: argparse.Namespace, scratch: Path) -> bool:
    """Whether nothing failed. Only its children open a card, so that this process holds none of its memory."""
    hardware = snugtune("hardware")
    if hardware["kind"] != "cuda" and not options.cpu:
        causes = "".join(f"{each['message']} {each['fix']}\n" for each in hardware["findings"])
        sys.exit(
            f"There is no CUDA GPU to check.\n{causes}--cpu runs the same check on the CPU, with tiny models."
        )
    print("## snugtune GPU check" + ", run on a CPU" * options.cpu + "\n")
    print(*(f"- {name}: {fact}" for name, fact in machine_facts(hardware).items()), sep="\n", flush=True)
    chosen, is_sound = options.only or ["tests", *CASES], True
    if "tests" in chosen:
        print("\n### Tests", flush=True)
        try:
            print(f"\n{run_tests()}")
        except CaseError as error:
            is_sound = False
            print_failure("The tests", error, scratch)
    free = min(hardware["device_memory"].values(), default=hardware["memory_bytes"]) / GIB
    shape = TINY if options.cpu else next(shape for least, shape in SHAPES.items() if free >= least)
    names = [name for name in CASES if name in chosen]
    for family in (options.model or ["t5", "llama"]) if names else ():
        with scratch_folder(str(scratch)) as folder:
            bench = Bench(folder, family, shape, hardware)
            print(f"\n### {family}: {bench.weight_bytes / 2e6:,.1f} million weights, {shape.steps} steps")
            for name, error in run_cases(bench, names, hardware).items():
                is_sound = False
                print_failure(name, error, scratch)
    return is_sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, with tiny models")
    parser.add_argument("--only", choices=["tests", *CASES], action="append", help="may be repeated")
    parser.add_argument("--model", choices=["t5", "llama"], action="append", help="default: both")
    parser.add_argument("--scratch", help="a folder on a disk with 15 GB free, for the random weights")
    options = parser.parse_args()
    if options.scratch and not Path(options.scratch).is_dir():
        parser.error(f"--scratch {options.scratch} is not a folder")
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
