"""The cases of gpu_check.py, each a command on a model of random weights."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import transformers
from random_models import write_random_model, write_rows, write_tokenizer
from running import GIB, ROOT, describe

from snugtune.machine.detect import why_no_compiler
from snugtune.monitor.gpus import Gpus, installed_cards
from snugtune.spec.hardware import Hardware

IS_EMULATED = "EMULATED_VALUES" in os.environ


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
    "unfused": Case("--set kernels=plain", needs_card=True),
    "fp16": Case("--set dtype=fp16", needs_card=True),
    "nf4": Case("--quantize nf4", ("bitsandbytes",)),
    "int8": Case("--quantize int8", ("bitsandbytes",)),
    "compiled": Case("--set compile=true", needs_card=True),
    "graphs": Case("--set cuda_graphs=true", needs_card=True),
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
    "peer": Case(packages=("datasets", "pandas", "pyarrow", "trl")),
}


class CaseError(Exception):
    """With all that the command printed."""


class Commands:
    """Each runs in a process of its own, so that a broken context ends with it. All share one time limit."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def python(
        self, *arguments: object, interpreter: str = sys.executable, folder: Path = ROOT, **variables: str
    ) -> str:
        with psutil.Popen(
            [interpreter, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1", "NO_COLOR": "1", **variables},
            cwd=folder,
        ) as process:
            try:
                output, errors = process.communicate(timeout=self.seconds_left)
            except subprocess.TimeoutExpired:
                for each in (*process.children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                raise CaseError("".join(process.communicate()) + "\nThe part's time ran out.") from None
        if process.returncode:
            raise CaseError(f"{output}{errors}\nExit code {process.returncode}.")
        return output.strip()

    def snugtune(self, *arguments: object) -> dict[str, Any]:
        printed = self.python("-m", "snugtune", *arguments, "--json")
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


def one_card(hardware: dict[str, Any]) -> dict[str, str]:
    """The environment that hides the other cards, since transformers' trainer spreads over all that it sees."""
    if hardware["kind"] != "cuda":
        return {}
    index, visible = int(hardware["device"][5:]), os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index)}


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

    def __init__(
        self, folder: Path, family: str, shape: Shape, hardware: dict[str, Any], commands: Commands
    ) -> None:
        self._commands = commands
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
            result = self._commands.snugtune(
                "train", self._model, self._data, "--out", run, "--no-eval", *flags
            )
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
            *(
                "" if IS_EMULATED else f"{seconds:.1f}"
                for seconds in (plan["seconds"], result["train_seconds"])
            ),
            f"{result['losses'][0]:.3f} to {result['losses'][-1]:.3f}",
            ", ".join(notes),
        ]

    def generate(self) -> list[str]:
        if not (tuned := self._folder / "default").exists():
            self.train("default")
        result = self._commands.snugtune(
            "generate", tuned, "baba babe babi", "--max-new-tokens", 32, "--beams", 2
        )
        return [
            "2 beams",
            "",
            f"{result['peak_bytes'] / GIB:.2f}",
        ]

    def compare(self) -> str:
        shape, variables = self._shape, one_card(self._hardware)
        sizes = ["--rows", shape.batch_size * shape.steps, "--held-out-rows", shape.batch_size]
        sizes += ["--batch-size", shape.batch_size, "--peer-micro-batch", 4, "--lr", 2e-4]
        sizes += ["--peers", "plain", "grouped"]
        return self._commands.python(
            ROOT / "benchmarks/compare.py", self._model, self._data, self._data, *sizes, **variables
        )
