"""snugtune and its peer in turn, each in its own process, for one epoch of LoRA rank 16 on all linear layers.

Both get the same tokens, recipe and dtype, and stock PEFT scores both adapters in fp32.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
from running import GIB, first_rows, print_header, print_row, python_json, scratch_folder, train

from snugtune.data.corpus import Corpus
from snugtune.data.prepare import prepare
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


def main() -> None:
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
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()

    with scratch_folder() as folder, quiet_libraries():
        data = first_rows(options.data, options.rows, folder / "train.jsonl")
        held_out = first_rows(options.held_out, options.held_out_rows, folder / "held_out.jsonl")
        job = Job(
            model=options.model,
            data=str(data),
            eval_data=str(held_out),
            max_length=options.max_length,
            repair_tokenizer=False,
        )
        source = ModelSource.open(job)
        prepared = prepare(job, source.facts)
        assert prepared.held_out is not None
        tokens, flops = int(prepared.train.sizes[:, 0].sum()), useful_flops(source, prepared.train)
        flags = ["--no-eval", "--no-repair-tokenizer", "--epochs", 1, "--warmup", 0, "--lr", options.lr]
        flags += ["--batch-size", options.batch_size, "--max-length", options.max_length]
        flags += ["--set", f"dtype={options.dtype}"] if options.dtype else []

        rows: dict[str, list[list[float]]] = {"snugtune": [], "peer": []}
        print_header(
            "Run", "Tokens/s", "Peak GiB", "Held-out loss", "Share of matmul rate", "GFLOP/s just after"
        )
        for seed in range(options.repeats):
            for name in rows:
                out = folder / name
                result: dict[str, Any]
                if name == "snugtune":
                    result = train(options.model, data, out, *flags, "--seed", seed)
                    dtype = result["plan"]["setup"]["dtype"]
                    assert result["tokens"] == tokens
                else:
                    task = vars(options) | {"is_seq2seq": source.is_seq2seq, "dtype": dtype, "seed": seed}
                    task |= {
                        "micro_batch": options.peer_micro_batch,
                        "out": str(out),
                        "examples": as_features(prepared.train),
                    }
                    (folder / "task.json").write_text(json.dumps(task))
                    result = python_json(Path(__file__).with_name("peer.py"), folder / "task.json")
                    result["peak_bytes"] += CUDA_CONTEXT * torch.cuda.is_available()
                rate, seconds = matmul_rate(dtype), result["train_seconds"]
                loss = stock_loss(source, out / "model", prepared.held_out)
                speed, peak, share = tokens / seconds, result["peak_bytes"] / GIB, flops / seconds / rate
                rows[name].append([speed, peak, loss])
                print_row(
                    [
                        f"{name}, {dtype}",
                        f"{speed:.0f}",
                        f"{peak:.2f}",
                        f"{loss:.4f}",
                        f"{share:.0%}",
                        f"{rate / 1e9:.0f}",
                    ]
                )
    ours, theirs = ([statistics.mean(column) for column in zip(*runs, strict=True)] for runs in rows.values())
    print(
        f"\nMeasured: {ours[0] / theirs[0]:.2f} times the peer's speed, in {ours[1] / theirs[1]:.0%} of its memory, "
        f"with held-out loss {ours[2]:.4f} against {theirs[2]:.4f}."
    )


if __name__ == "__main__":
    main()
