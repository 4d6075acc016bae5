"""A random mixture of experts on this machine: against transformers with PEFT, and in a third of its size."""

import argparse
import json
from pathlib import Path

import torch
import transformers
from compare import as_features
from random_models import write_random_model, write_rows, write_tokenizer
from running import GIB, describe, print_header, print_row, python_json, scratch_folder, train

from snugtune.data.prepare import prepare
from snugtune.models.source import ModelSource
from snugtune.spec.job import Job

_BATCH, _STEPS, _VOCABULARY = 8, 4, 8192
# Shaped like Qwen3's, with 1.05 billion weights, of which a token passes through 0.17.
_CONFIG = {
    "hidden_size": 1024,
    "num_hidden_layers": 10,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "vocab_size": _VOCABULARY,
    "pad_token_id": 0,
    "eos_token_id": 1,
}


def peer(model: Path, data: Path, ours: Path, micro_batch: int) -> dict[str, float]:
    """TRL on the same tokens, with the adapter that snugtune's run has."""
    job = Job(model=str(model), data=str(data), eval=False, batch_size=_BATCH)
    corpus = prepare(job, ModelSource.open(job).facts).train
    adapter = json.loads((ours / "model/adapter_config.json").read_text())
    task = {"model": str(model), "out": str(ours.with_name("peer")), "examples": as_features(corpus)}
    task |= {"is_seq2seq": False, "dtype": "fp32", "dropout": None, "quantize": "none", "tuning": "grouped"}
    task |= {"batch_size": _BATCH, "micro_batch": micro_batch, "lr": 2e-4, "seed": 0}
    task["lora"] = {
        key: adapter[key] for key in ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern")
    }
    (file := ours.with_name("task.json")).write_text(json.dumps(task))
    result = python_json(Path(__file__).with_name("peer.py"), file)
    return {"seconds": result["step_times"][-1] - result["step_times"][0], "peak_bytes": result["peak_bytes"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", help="a folder with 5 GB free, for the random weights")
    parser.add_argument("--peer-micro-batches", type=int, nargs="*", default=[4, 8])
    options = parser.parse_args()
    with scratch_folder(options.scratch) as folder:
        model, data = folder / "model", write_rows(folder / "data.jsonl", _BATCH * _STEPS, 300)
        size = write_random_model(model, transformers.Qwen3MoeConfig(dtype=torch.float32, **_CONFIG))
        write_tokenizer(model, _VOCABULARY)
        flags = (
            "--no-eval",
            "--epochs",
            1,
            "--batch-size",
            _BATCH,
            "--quantize",
            "none",
            "--set",
            "dtype=fp32",
        )
        flags += "--set", "storage=fp32"
        print_header(
            "Trainer", "Setup", "Tokens/s", "Peak GiB", "Predicted", "Largest change in a step's loss"
        )
        first = None
        for name, more in (
            ("snugtune", ()),
            (f"snugtune in {size / 3 / GIB:.2f} GiB", ("--memory", f"{size // 3}B")),
        ):
            result = train(model, data, folder / "run", *flags, *more)
            first, plan = first or result, result["plan"]
            change = max(
                abs(ours - other) for ours, other in zip(result["losses"], first["losses"], strict=True)
            )
            peaks = (f"{each['peak_bytes'] / GIB:.2f}" for each in (result, plan))
            speed = f"{result['tokens'] / result['train_seconds']:.0f}"
            print_row([name, describe(plan["setup"]), speed, *peaks, f"{change:.0e}" if more else ""])
        for micro_batch in options.peer_micro_batches:
            theirs = peer(model, data, folder / "run", micro_batch)
            speed, peak = f"{first['tokens'] / theirs['seconds']:.0f}", f"{theirs['peak_bytes'] / GIB:.2f}"
            print_row(["TRL with PEFT", f"{micro_batch} examples, grouped by length", speed, peak, "", ""])
    print(f"\nMeasured. The weights take {size / GIB:.2f} GiB.")


if __name__ == "__main__":
    main()
