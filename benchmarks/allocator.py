"""The planner against torch's real CUDA allocator, over a few steps of big hollow models on emulated cards.

Run it with the interpreter of `make .venv-cuda/.installed`. It exits with 1 if a row misses a target.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import hollow
from running import EMULATE, GIB, describe, print_header, print_row, python_json, scratch_folder

_STEPS, _MOST_ERROR = 4, 0.02
_SQL, _ALPACA, _SENTENCES = ((30, 120), (15, 60)), ((20, 256), (10, 256)), ((20, 128), (20, 128))
_GRAPHS = {"set": {"cuda_graphs": True}}


class Job(NamedTuple):
    model: str
    gpu: str
    # The shortest and longest example, or those of its source and of its target.
    lengths: tuple[Any, Any]
    batch_size: int
    options: dict[str, Any] = {}


JOBS = {
    "sql": Job("flan-t5-large", "A100-40GB", _SQL, 64),
    "short": Job("flan-t5-large", "RTX4090", _SQL, 16, {"set": {"cuda_graphs": False}}),
    "short-graphs": Job("flan-t5-large", "RTX4090", _SQL, 16, _GRAPHS),
    "short-graphs-t4": Job("flan-t5-large", "T4", _SQL, 16, _GRAPHS),
    "small-graphs": Job("Qwen3-0.6B", "RTX4090", (100, 1024), 8, _GRAPHS),
    "ul2": Job("flan-ul2", "V100", _ALPACA, 8),
    "ul2-t4": Job("flan-ul2", "T4", _ALPACA, 8),
    "8k": Job("Llama-2-7b-hf", "P40", (8192, 8192), 2, {"rank": 64}),
    "laptop": Job("stablelm-2-1_6b", "RTX4060-Laptop", (200, 1024), 4, {"rank": 256}),
    "laptop-galore": Job("stablelm-2-1_6b", "RTX4060-Laptop", (200, 1024), 4, {"method": "galore"}),
    "11b": Job("t5-11b", "A100-40GB", _SENTENCES, 16, {"method": "full", "freeze_embeddings": True}),
    "small": Job("Qwen3-0.6B", "RTX4090", (100, 1024), 32),
    "streamed": Job("Qwen3-8B", "RTX3060", (100, 1024), 8),
    "nf4": Job("Qwen3-8B", "RTX3060", (100, 1024), 8, {"quantize": "nf4"}),
    "int8": Job("Mistral-7B-v0.1", "T4", (100, 1024), 8, {"quantize": "int8"}),
    "8b": Job("Llama-3.1-8B", "RTX4090", (200, 2048), 8),
    "8-bit-adamw": Job("Llama-3.2-1B", "T4", (100, 1024), 8, {"method": "full", "optimizer": "adamw8bit"}),
    "capped-scores": Job("gemma-2-2b", "RTX3060", (100, 2048), 8),
    "compiled": Job("Llama-3.2-3B", "RTX3060", (100, 1024), 8, {"set": {"compile": True}}),
    "32k": Job("Qwen2.5-7B", "H100", (16384, 32768), 2),
    "bf16-adapters": Job(
        "Llama-3.2-1B", "RTX3060", (100, 1024), 4, {"rank": 256, "set": {"adapter_storage": "bf16"}}
    ),
    "stock": Job("SmolLM3-3B", "RTX4090", (100, 1024), 8, {"set": {"path": "stock"}}),
    "bart": Job("bart-large-cnn", "T4", ((200, 1000), (30, 120)), 8),
    # flash-linear-attention's kernels are proven on values before they run, and a hollow model has none.
    "hybrid": Job("Qwen3.5-9B", "RTX3060", (2048, 2048), 2, {"set": {"mixer": "plain"}}),
    "large-hybrid": Job("Qwen3.5-27B", "RTX4090", (2048, 2048), 2, {"set": {"mixer": "plain"}}),
    "multimodal": Job("gemma-3-12b-it", "T4", (2048, 2048), 2, {"ram": "12GB"}),
    "experts": Job("Qwen3-30B-A3B", "RTX4090", (2048, 2048), 8, {"ram": "16GB"}),
    "multimodal-experts": Job("gemma-4-26B-A4B", "RTX4090", (2048, 2048), 8, {"ram": "16GB"}),
    "hybrid-experts": Job("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "RTX4090", (2048, 2048), 8, {"ram": "16GB"}),
    "mxfp4": Job("gpt-oss-20b", "T4", (2048, 2048), 8, {"ram": "12GB"}),
    **{
        f"experts-from-{place}": Job(
            "Qwen3.5-35B-A3B", "RTX4060-Laptop", (2048, 2048), 2, {"ram": ram, "set": {"mixer": "plain"}}
        )
        for place, ram in (("ram", "32GB"), ("disk", "16GB"))
    },
    "fp8": Job("Devstral-Small-2-24B-Instruct", "RTX4090", (2048, 2048), 8, {"ram": "16GB"}),
    "dpo": Job(
        "Qwen3-8B", "RTX3060", ((500, 512), (1500, 1530)), 2, {"objective": "dpo", "max_length": 2048}
    ),
    "grpo": Job("Qwen3-0.6B", "RTX3060", ((300, 400), (30, 40)), 4, {"objective": "grpo", "reward": "exact"}),
}


def run(job: Job, models: Path, scratch: Path, is_tight: bool) -> dict[str, Any]:
    model, count = hollow.write_model(models / job.model, scratch / "model"), _STEPS * job.batch_size
    make_rows = hollow.pairs if isinstance(job.lengths[0], tuple) else hollow.documents
    make_rows = hollow.preferences if job.options.get("objective") == "dpo" else make_rows
    data = scratch / "data.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in make_rows(count, *job.lengths)))
    # Documents are otherwise cut into shorter windows.
    limit = {"max_length": job.lengths[1]} if make_rows is hollow.documents and job.lengths[1] > 1024 else {}
    options = json.dumps(
        {**limit, "batch_size": job.batch_size, "epochs": 1, "tight": is_tight, **job.options}
    )
    counter = "python", Path(__file__).with_name("counted_steps.py"), model, data, scratch / "run", options
    return python_json(EMULATE, "--gpu", job.gpu, "--shapes", "--", *counter)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="a folder with each model's config.json, under its name")
    parser.add_argument("--only", choices=JOBS, action="append", help="may be repeated")
    parser.add_argument("--tight", action="store_true", help="cap the allocator at the prediction")
    options, misses = parser.parse_args(), []
    sizes = "Tensors predicted", "Allocated", "Error", "Reserved predicted", "Reserved", "Cap"
    print_header("Job", "Model", "Card", "Setup", *sizes, "Launches", "Waits")
    for name in options.only or JOBS:
        with scratch_folder() as scratch:
            result = run(job := JOBS[name], options.models, scratch, options.tight)
        plan, outside = result["plan"], result["plan"]["modelled"]["CUDA context"]
        outside += plan["modelled"].get("graphs", 0)
        error, cap = (
            plan["peak_tensor_bytes"] / result["allocated"] - 1,
            plan["hardware"]["memory_bytes"] - outside,
        )
        tensors, reserved = (
            [f"{size / GIB:.2f}" for size in group]
            for group in (
                (plan["peak_tensor_bytes"], result["allocated"]),
                (plan["peak_bytes"] - outside, result["reserved"], cap),
            )
        )
        counts = [f"{result['per_step'][key]:,.0f}" for key in ("launches", "waits")]
        print_row(
            [name, job.model, job.gpu, describe(plan["setup"]), *tensors, f"{error:+.1%}", *reserved, *counts]
        )
        faults = {
            f"is off by over {_MOST_ERROR:.0%}": abs(error) > _MOST_ERROR,
            "lost its fused kernels": result["has_lost_kernels"],
            "passed its budget": result["reserved"] > cap,
            "needed a recovery": result["has_recovered"],
            "did not compile": plan["setup"]["compile"] and not result["is_compiled"],
            "did not capture its graphs": plan["setup"]["cuda_graphs"] and not result["has_graphs"],
        }
        misses += [f"{name} {fault}." for fault, is_found in faults.items() if is_found]
    print(
        "\nEmulated. Sizes are in GiB, and launches and waits are for one optimizer step.", *misses, sep="\n"
    )
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
