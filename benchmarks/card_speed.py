"""What card_work.py does on a real card: snugtune and a peer train two models of random weights, and are timed."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import hollow
import numpy as np
import torch
import transformers
from compare import useful_flops
from gpu_cases import CASES, IS_EMULATED, CaseError, Commands, one_card, why_not
from random_models import write_random_model
from running import GIB, describe, print_header, print_row, scratch_folder

from snugtune.models.source import ModelSource
from snugtune.spec.job import Job

SIDE = Path(__file__).resolve().with_name("card_work_side.py")
_WARM_STEPS, _TIMED_STEPS = (1, 2) if IS_EMULATED else (5, 15)
_LENGTH = 64 if IS_EMULATED else 2048


class Race(NamedTuple):
    # The published sizes.
    width: int
    inner: int
    layers: int
    heads: int
    is_tied: bool
    batch_size: int
    # Free GiB that the peers need, with the weights as they are and in NF4.
    least_gib: tuple[float, float]
    times_unsloth: float


RACES = {
    "Qwen3-0.6B": Race(1024, 3072, 28, 16, True, 2, (5, 5), 1.5),
    "Qwen3-8B": Race(4096, 12288, 36, 32, False, 1, (22, 10), 1.1),
}


def config_of(race: Race) -> Any:
    """The emulator times nothing, so it gets a small model."""
    share = 8 if IS_EMULATED else 1
    return transformers.Qwen3Config(
        vocab_size=151936 // share**2,
        hidden_size=race.width // share,
        intermediate_size=race.inner // share,
        num_hidden_layers=race.layers // share,
        num_attention_heads=race.heads,
        num_key_value_heads=8,
        head_dim=128 // share,
        max_position_embeddings=40960,
        tie_word_embeddings=race.is_tied,
        eos_token_id=1,
        dtype=torch.bfloat16,
    )


class Track:
    """One card, and the tools that are timed on it. Each runs in a process of its own."""

    def __init__(self, hardware: dict[str, Any], commands: Commands, unsloth: Path | None) -> None:
        self._commands, self._card = commands, one_card(hardware)
        self._free_gib = hardware["memory_bytes"] / GIB
        self._dtype = "bf16" if hardware["capability"] >= 8 else "fp16"
        self._peer = ("unsloth", str(unsloth.absolute())) if unsloth else ("trl", sys.executable)
        self._why_no_peer = None if unsloth else why_not(CASES["peer"], hardware)
        self.failures: dict[str, CaseError] = {}
        self.misses: list[str] = []

    def run(self, scratch: Path) -> None:
        rate = self._side("rate", sys.executable, {"dtype": self._dtype}, scratch)["rate"]
        print(f"\nLoRA of rank 16 on random weights, in examples of {_LENGTH:,} tokens.", end=" ")
        print("Emulated, so no speed is given." if IS_EMULATED else f"Measured over {_TIMED_STEPS} steps.")
        print(f"The matmul rate in {self._dtype} is {rate / 1e12:,.0f} TFLOP/s.")
        print_header(
            "Model", "Tool", "Setup", "Tokens/s", "Share of matmul rate", "GB allocated", "Times the peer"
        )
        for name, race in RACES.items():
            if self._free_gib < race.least_gib[1]:
                print_row([name, "", f"skipped: needs {race.least_gib[1]} GiB free", *[""] * 4])
                continue
            with scratch_folder(str(scratch)) as folder:
                self._race(name, race, rate, folder)

    def _race(self, name: str, race: Race, rate: float, folder: Path) -> None:
        write_random_model(model := folder / "model", config_of(race))
        hollow.write_tokenizer(model)
        task = {
            "model": str(model),
            "rows": hollow.documents((_WARM_STEPS + _TIMED_STEPS) * race.batch_size, _LENGTH, _LENGTH),
            "batch_size": race.batch_size,
            "max_length": _LENGTH,
            "quantize": "none" if self._free_gib >= race.least_gib[0] else "nf4",
            "dtype": self._dtype,
            "options": {"set": {"dtype": self._dtype}},
            "steps": [_WARM_STEPS, _TIMED_STEPS],
        }
        sides = [("snugtune", sys.executable), *([] if self._why_no_peer else [self._peer])]
        results = {tool: self._quickest(name, tool, python, task, folder) for tool, python in sides}
        example = SimpleNamespace(sizes=np.array([[_LENGTH, 0, _LENGTH - 1]]))
        flops = race.batch_size * useful_flops(ModelSource.open(Job(model=str(model))), example)
        peer = results.get(self._peer[0])
        for tool, result in results.items():
            if result is None:
                print_row([name, tool, "**failed**", *[""] * 4])
                continue
            seconds = result["step_seconds"]
            times = peer["step_seconds"] / seconds if peer and tool == "snugtune" else None
            speeds = [f"{race.batch_size * _LENGTH / seconds:,.0f}", f"{flops / seconds / rate:.0%}"]
            cells = [*speeds, f"{result['allocated'] / 1e9:.2f}", f"{times:.2f}" if times else ""]
            print_row([name, tool, result["setup"], *(["", "", cells[2], ""] if IS_EMULATED else cells)])
            if times and "unsloth" in results and times < race.times_unsloth and not IS_EMULATED:
                self.misses.append(f"{name} is under {race.times_unsloth} times Unsloth's speed.")
        if self._why_no_peer:
            print_row([name, "trl", f"skipped: {self._why_no_peer}", *[""] * 4])

    def _quickest(
        self, name: str, tool: str, python: str, task: dict[str, Any], folder: Path
    ) -> dict[str, Any] | None:
        """A peer checkpoints its layers only if it runs out of memory otherwise."""
        for checkpoints in (False, True):
            how = {"peers_checkpoint": checkpoints, "out": str(folder / f"{tool}-{checkpoints}")}
            try:
                result = self._side(tool, python, task | how, folder)
            except CaseError as error:
                if tool != "snugtune" and not checkpoints and "out of memory" in str(error):
                    continue
                self.failures[f"{tool} on {name}"] = error
                break
            if tool == "snugtune":
                mishaps = [each for each in result["findings"] if each.endswith(("-failed", "out-of-memory"))]
                return result | {"setup": ", ".join([describe(result["plan"]["setup"]), *mishaps])}
            words = [self._dtype, *["nf4"] * (task["quantize"] == "nf4"), *["checkpointed"] * checkpoints]
            return result | {"setup": ", ".join(words)}
        return None

    def _side(self, tool: str, python: str, task: dict[str, Any], folder: Path) -> dict[str, Any]:
        (file := folder / "task.json").write_text(json.dumps(task))
        # Unsloth writes compiled code where it runs.
        printed = self._commands.python(
            SIDE, tool, file, interpreter=python, folder=folder, USE_HUB_KERNELS="0", **self._card
        )
        return json.loads(printed.splitlines()[-1])
