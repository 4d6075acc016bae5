"""snugtune and its peer in turn, each in its own process, for one epoch of LoRA rank 16 on all linear layers.

Both get the same tokens, recipe and dtype, and stock PEFT scores both adapters in fp32.
"""

import argparse
import gc
import json
import shutil
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
from running import GIB, first_rows, print_header, print_row, python_json, scratch_folder, train

from snugtune.data.corpus import Corpus
from snugtune.data.prepare import Prepared, prepare
from snugtune.models.hub import quiet_libraries
from snugtune.models.source import ModelSource
from snugtune.models.targets import linear_layers
from snugtune.planner.allocator import CUDA_CONTEXT
from snugtune.planner.calibrate import slowdown_now
from snugtune.planner.stating import machines_of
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
    parser.add_argument("--dtype", help="default: the one that snugtune plans")
    parser.add_argument("--dropout", type=float, help="on both sides; default: the model's own")
    parser.add_argument("--quantize", choices=["none", "nf4"], default="none", help="on both sides")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=["plain", "grouped", "compiled", "grouped+compiled"],
        default=["plain"],
        help="as it is, with its batches grouped by length, and under torch.compile",
    )
    parser.add_argument("--longer", type=int, help="also run snugtune on so many times the rows")
    parser.add_argument("--repeats", type=int, default=1)
    return parser.parse_args()


class Contest:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder, self.dtype = options, folder, options.dtype
        self.held_out = first_rows(options.held_out, options.held_out_rows, folder / "held_out.jsonl")
        self.source = ModelSource.open(Job(model=options.model))

    def ours(self, rows: int, seed: int) -> Measured:
        options, (data, prepared) = self.options, self._prepare(rows)
        flags = ["--no-eval", "--no-repair-tokenizer", "--epochs", 1, "--warmup", 0, "--lr", options.lr]
        flags += ["--batch-size", options.batch_size, "--max-length", options.max_length, "--seed", seed]
        flags += ["--quantize", options.quantize]
        flags += ["--set", f"dtype={options.dtype}"] if options.dtype else []
        flags += ["--dropout", options.dropout] if options.dropout is not None else []
        started = time.perf_counter()
        result = train(options.model, data, self.folder / "run", *flags)
        self.dtype = result["plan"]["setup"]["dtype"]
        assert result["tokens"] == prepared.train.sizes[:, 0].sum()
        return self._measured(result, time.perf_counter() - started, prepared)

    def peer(self, tuning: str, seed: int) -> Measured:
        _, prepared = self._prepare(self.options.rows)
        task = vars(self.options) | {
            "is_seq2seq": self.source.is_seq2seq,
            "dtype": self.dtype,
            "seed": seed,
            "tuning": tuning,
            "micro_batch": self.options.peer_micro_batch,
            "out": str(self.folder / "run"),
            "examples": as_features(prepared.train),
        }
        (self.folder / "task.json").write_text(json.dumps(task))
        shutil.rmtree(self.folder / "run", ignore_errors=True)
        started = time.perf_counter()
        result = python_json(Path(__file__).with_name("peer.py"), self.folder / "task.json")
        result["peak_bytes"] += CUDA_CONTEXT * torch.cuda.is_available()
        if "compiled" in tuning:
            # As in a run long enough for compiling not to count: by the median step of the later half.
            steps = result["step_seconds"]
            result["train_seconds"] = statistics.median(steps[len(steps) // 2 :]) * len(steps)
        return self._measured(result, time.perf_counter() - started, prepared)

    def _prepare(self, rows: int) -> tuple[Path, Prepared]:
        data = first_rows(self.options.data, rows, self.folder / f"train-{rows}.jsonl")
        job = Job(
            model=self.options.model,
            data=str(data),
            eval_data=str(self.held_out),
            max_length=self.options.max_length,
            repair_tokenizer=False,
        )
        return data, prepare(job, self.source.facts)

    def _measured(self, result: dict[str, Any], command_seconds: float, prepared: Prepared) -> Measured:
        assert prepared.held_out is not None
        rate, seconds = matmul_rate(self.dtype), result["train_seconds"]
        loss = stock_loss(self.source, self.folder / "run" / "model", prepared.held_out)
        # Or the next run would find that model's memory still taken.
        gc.collect()
        torch.cuda.empty_cache()
        speed = int(prepared.train.sizes[:, 0].sum()) / seconds
        share = useful_flops(self.source, prepared.train) / seconds / rate
        return Measured(speed, result["peak_bytes"] / GIB, loss, share, rate / 1e9, command_seconds)


def main() -> None:
    options = parse_options()
    with scratch_folder() as folder, quiet_libraries():
        contest = Contest(options, folder)
        runs = {"snugtune": partial(contest.ours, options.rows)}
        runs |= {f"peer, {tuning}": partial(contest.peer, tuning) for tuning in options.peers}
        if options.longer:
            runs[f"snugtune, {options.longer} times the rows"] = partial(
                contest.ours, options.longer * options.rows
            )
        found: dict[str, list[Measured]] = {name: [] for name in runs}
        print_header(
            "Run",
            "Tokens/s",
            "Peak GiB",
            "Held-out loss",
            "Share of matmul rate",
            "GFLOP/s just after",
            "Command, s",
        )
        for seed in range(options.repeats):
            for name, run in runs.items():
                found[name].append(measured := run(seed))
                cells = map(format, measured, (".0f", ".2f", ".4f", ".0%", ".0f", ".0f"))
                print_row([f"{name}, {contest.dtype}", *cells])
    means = {name: Measured(*map(statistics.mean, zip(*each, strict=True))) for name, each in found.items()}
    ours = means.pop("snugtune")
    for name, other in means.items():
        print(
            f"\nMeasured against {name}: {ours.tokens_per_second / other.tokens_per_second:.2f} times its speed, in "
            f"{ours.peak_gib / other.peak_gib:.0%} of its memory, "
            f"with held-out loss {ours.loss:.4f} against {other.loss:.4f}."
        )


if __name__ == "__main__":
    main()
