"""snugtune and its peers, each in its own process, for one epoch of LoRA rank 16 on all linear layers.

Both get the same tokens, recipe and dtype, and stock PEFT scores both adapters in fp32.
"""

import argparse
import gc
import json
import os
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peft
import torch
from running import GIB, first_rows, print_header, print_row, scratch_folder
from turns import Runner, take_turns

from snugtune.data.corpus import Corpus
from snugtune.data.prepare import Prepared, prepare
from snugtune.machine.allocator import CUDA_CONTEXT
from snugtune.models.hub import quiet_libraries
from snugtune.models.source import ModelSource
from snugtune.models.targets import linear_layers
from snugtune.planner.cost.calibrate import slowdown_now
from snugtune.planner.machines import machines_of
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine


def as_features(corpus: Corpus) -> list[dict[str, list[int]]]:
    features = []
    for index, (_, cut, _) in enumerate(corpus.sizes):
        ids, trained = corpus.example(index)
        labels = ids[cut:] if cut else np.where(trained, ids, -100)
        features.append({"input_ids": (ids[:cut] if cut else ids).tolist(), "labels": labels.tolist()})
    return features


def stock_loss(source: ModelSource, adapter: Path, corpus: Corpus) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    base = source.model_class.from_pretrained(source.name, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, adapter).to(device).eval()
    total = 0.0
    with torch.no_grad():
        for features, count in zip(as_features(corpus), corpus.sizes[:, 2], strict=True):
            inputs = {key: torch.tensor([ids], device=device) for key, ids in features.items()}
            total += model(**inputs).loss.item() * count
    return total / corpus.sizes[:, 2].sum()


def useful_flops(source: ModelSource, corpus: Corpus) -> float:
    """The frozen weights' forward and input-gradient products, on real tokens."""
    total, sources, trained = corpus.sizes.sum(0).tolist()
    model = source.skeleton()
    products = model.get_output_embeddings().weight.numel() * trained
    for name, layer in linear_layers(model).items():
        reads_source = name.startswith("encoder.") or name.endswith(
            ("EncDecAttention.k", "EncDecAttention.v")
        )
        products += layer.weight.numel() * (sources if reads_source else total - sources)
    return 4.0 * products


def matmul_rate(dtype: str) -> float:
    """The machine's best for this dtype. A CPU's is measured anew, since it drifts."""
    ((hardware, rates),) = machines_of(Machine())
    kernels = [name for name in rates.matmul_flops if name == dtype or (name, dtype) == ("onednn", "fp32")]
    best = max(kernels, key=rates.matmul_flops.__getitem__)
    return rates.matmul_flops[best] / (slowdown_now(rates, best) if hardware.kind == "cpu" else 1)


class Measured(NamedTuple):
    tokens_per_second: float
    peak_gib: float
    loss: float
    share_of_rate: float
    rate: float
    command_seconds: float


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", help="JSON Lines")
    parser.add_argument("held_out", help="JSON Lines")
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--held-out-rows", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--peer-micro-batch", type=int, default=16)
    parser.add_argument("--max-length", type=int, default=1024)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--dtype", help="default: fp32 on a CPU, and a card's own 16 bits")
    parser.add_argument("--dropout", type=float, help="on both sides; default: the model's own")
    parser.add_argument("--quantize", choices=["none", "nf4"], default="none", help="on both sides")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=["plain", "grouped", "compiled", "grouped+compiled"],
        default=["plain"],
        help="as it is, with its batches grouped by length, and under torch.compile",
    )
    parser.add_argument("--unsloth", metavar="PYTHON", help="also run Unsloth, with this interpreter")
    parser.add_argument("--longer", type=int, help="also run snugtune on so many times the rows")
    parser.add_argument(
        "--pins", nargs="*", default=[], help="also run snugtune with each of these, such as compile=true"
    )
    parser.add_argument("--repeats", type=int, default=1)
    return parser.parse_args()


class Entrant(NamedTuple):
    name: str
    runner: Runner
    out: Path
    data: Prepared


class Comparison:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder
        self.held_out = first_rows(options.held_out, options.held_out_rows, folder / "held_out.jsonl")
        self.source = ModelSource.open(Job(model=options.model))
        ((self.hardware, _),) = machines_of(Machine())
        native = "bf16" if (self.hardware.capability or 0) >= 8 else "fp16"
        self.dtype = options.dtype or (native if self.hardware.kind == "cuda" else "fp32")

    def ours(self, seed: int, times: int = 1, pin: str = "") -> Entrant:
        options, (data, prepared) = self.options, self._prepare(times * self.options.rows)
        out = self.folder / f"ours-{times}-{seed}-{pin}"
        flags = ["--no-eval", "--no-repair-tokenizer", "--epochs", 1, "--warmup", 0, "--lr", options.lr]
        flags += ["--batch-size", options.batch_size, "--max-length", options.max_length, "--seed", seed]
        flags += ["--quantize", options.quantize, "--out", out, "--json"]
        flags += ["--set", f"dtype={self.dtype}"] * (not pin.startswith("dtype=")) + ["--set", pin] * bool(
            pin
        )
        flags += ["--dropout", options.dropout] if options.dropout is not None else []
        runner = Runner(["-m", "snugtune", "train", options.model, data, *flags], weight=times)
        name = "snugtune" + f", {times} times the rows" * (times > 1) + f", {pin}" * bool(pin)
        return Entrant(name, runner, out, prepared)

    def peer(self, tuning: str, seed: int) -> Entrant:
        _, prepared = self._prepare(self.options.rows)
        out = self.folder / f"peer-{tuning}-{seed}"
        task = vars(self.options) | {
            "is_seq2seq": self.source.is_seq2seq,
            "dtype": self.dtype,
            "seed": seed,
            "tuning": tuning,
            "micro_batch": self.options.peer_micro_batch,
            "out": str(out),
            "examples": as_features(prepared.train),
        }
        (file := out.with_suffix(".json")).write_text(json.dumps(task))
        command = [Path(__file__).with_name("peer.py"), file]
        if tuning == "unsloth":
            runner = Runner([*command, "--unsloth"], 1.7, self.options.unsloth)
        else:
            runner = Runner(command, weight=5 if "compiled" in tuning else 1.7)
        return Entrant(f"peer, {tuning}", runner, out, prepared)

    def run(self, entrants: list[Entrant]) -> Iterator[tuple[str, Measured]]:
        # A card keeps its pace, and has no room for several runs.
        for heat in [entrants] if self.hardware.kind == "cpu" else [[each] for each in entrants]:
            rate = statistics.mean(
                take_turns([each.runner for each in heat], partial(matmul_rate, self.dtype))
            )
            yield from ((each.name, self._measured(each, rate)) for each in heat)

    def _prepare(self, rows: int) -> tuple[Path, Prepared]:
        data = self.folder / f"train-{rows}.jsonl"
        job = Job(
            model=self.options.model,
            data=str(data if data.exists() else first_rows(self.options.data, rows, data)),
            eval_data=str(self.held_out),
            max_length=self.options.max_length,
            repair_tokenizer=False,
        )
        return data, prepare(job, self.source.facts)

    def _measured(self, entrant: Entrant, rate: float) -> Measured:
        name, runner, out, data = entrant
        result, tokens = runner.result(), int(data.train.sizes[:, 0].sum())
        if name.startswith("peer"):
            seconds = runner.seconds(result["step_times"][0], result["step_times"][-1])
            result["peak_bytes"] += CUDA_CONTEXT * torch.cuda.is_available()
        else:
            assert result["tokens"] == tokens
            events = map(json.loads, (out / "events.jsonl").read_text(encoding="utf-8").splitlines())
            end = max(event["time"] for event in events if event["kind"] == "step")
            seconds = runner.seconds(end - result["train_seconds"], end)
        assert data.held_out is not None
        loss = stock_loss(self.source, out / "model", data.held_out)
        # Or the next run would find that model's memory still taken.
        gc.collect()
        torch.cuda.empty_cache()
        share = useful_flops(self.source, data.train) / seconds / rate
        # The peer's warm-up is this benchmark's doing.
        whole = runner.seconds() - runner.seconds(*result.get("warm_up", (0, 0)))
        return Measured(tokens / seconds, result["peak_bytes"] / GIB, loss, share, rate / 1e9, whole)


def main() -> None:
    options, found = parse_options(), dict[str, list[Measured]]()
    with scratch_folder() as folder, quiet_libraries():
        comparison = Comparison(options, folder)
        print_header(
            "Run", "Tokens/s", "Peak GiB", "Held-out loss", "Share of matmul rate", "GFLOP/s", "Command, s"
        )
        for seed in range(options.repeats):
            entrants = [comparison.ours(seed), *(comparison.peer(tuning, seed) for tuning in options.peers)]
            entrants += [comparison.peer("unsloth", seed)] if options.unsloth else []
            entrants += [comparison.ours(seed, options.longer)] if options.longer else []
            entrants += [comparison.ours(seed, pin=pin) for pin in options.pins]
            for name, measured in comparison.run(entrants):
                found.setdefault(name, []).append(measured)
                cells = map(format, measured, (".0f", ".2f", ".4f", ".0%", ".0f", ".0f"))
                print_row([name if "dtype=" in name else f"{name}, {comparison.dtype}", *cells])
    means = {name: Measured(*map(statistics.mean, zip(*each, strict=True))) for name, each in found.items()}
    ours = means.pop("snugtune")
    label = "Emulated, where speeds mean nothing," if "EMULATED_VALUES" in os.environ else "Measured"
    for name, other in means.items():
        print(
            f"\n{label} against {name}: {ours.tokens_per_second / other.tokens_per_second:.2f} times its speed, "
            f"in {ours.peak_gib / other.peak_gib:.0%} of its memory, "
            f"with held-out loss {ours.loss:.4f} against {other.loss:.4f}."
        )


if __name__ == "__main__":
    main()
