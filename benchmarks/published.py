"""The planner against one-GPU runs that others published, replayed on the stock path. It needs no GPU."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from running import print_header, print_row

import snugtune

UNITS = {"B": 1, "MiB": 2**20, "GiB": 2**30, "GB": 2**30, "GB (1e9 B)": 10**9}
KERNELS = {"flash_attention_2": "flash", "sdpa": "flash", "eager": "eager"}


def why_not_replayed(row: dict[str, Any]) -> str | None:
    if (
        row["engine"] not in ("trl_sft", "hf_trainer", "custom_loop_hf_model")
        or row["loss"] == "fused_linear_ce"
    ):
        return "other model code, kernels or engine than the stock path's"
    if not row["length_is_fixed"] or None in (row["weights"], row["compute_dtype"]):
        return "lengths or dtypes not recorded"
    return "spilled into system RAM, or may have" if "spill" in row["id"] or row["trust"] == "C" else None


def replay(row: dict[str, Any], models: Path) -> snugtune.Plan:
    model = models / row["config"]
    is_quantized, dtype = row["weights"] in ("nf4", "int8"), row["compute_dtype"]
    # TRL's preparation of a quantized model casts its other weights to fp32. The row's notes say if it ran.
    is_upcast = is_quantized and "without the fp32 upcast" not in row["notes"]
    pins = {
        "path": "stock",
        "dtype": dtype,
        "storage": "fp32" if is_upcast else dtype if is_quantized else row["weights"],
        "autocast": bool(row["autocast"]),
        "attention": KERNELS[row["attention"]],
        "fused_optimizer": row["optimizer"].endswith("fused"),
        "micro_batch_tokens": row["micro_batch"] * row["seq_len"],
        "checkpointed_layers": json.loads((model / "config.json").read_text())["num_hidden_layers"]
        * row["checkpointing"],
    }
    lora = {"rank": row["lora_rank"], "targets": row["lora_targets"], "lora_dropout": row["lora_dropout"]}
    return snugtune.plan(
        model,
        gpu=row["gpu"],
        max_length=row["seq_len"],
        batch_size=row["micro_batch"] * (row["grad_accum"] or 1),
        eval=False,
        quantize=row["weights"] if is_quantized else "none",
        optimizer="adamw",
        set=pins,
        **({"method": "full"} if row["method"] == "full" else lora),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path, help="JSON Lines, one published run a line")
    parser.add_argument("models", type=Path, help="a folder with each row's config.json, under its `config`")
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.measurements.read_text(encoding="utf-8").splitlines()]
    memory_errors, speed_errors, skipped = [], [], {}
    print_header(
        "Row",
        "Trust",
        "Metric",
        "Published GiB",
        "Error",
        "Published tokens/s",
        "Error",
        "Fits: published, predicted",
    )
    for row in (row for row in rows if row["gpus"] == 1):
        if reason := why_not_replayed(row):
            skipped.setdefault(reason, []).append(row["id"])
            continue
        plan, memory, speed = replay(row, options.models), ["", ""], ["", ""]
        if row["value"]:
            published, is_allocated = row["value"] * UNITS[row["unit"]], row["metric"] == "max_allocated"
            error = (plan.peak_tensor_bytes if is_allocated else plan.peak_bytes) / published - 1
            memory = [f"{published / 2**30:.2f}", f"{error:+.1%}"]
            memory_errors += [abs(error)] * (is_allocated and row["trust"] == "A")
        if row["tokens_per_s"]:
            error = plan.tokens_per_second / row["tokens_per_s"] - 1
            speed = [f"{row['tokens_per_s']:.0f}", f"{error:+.0%}"]
            speed_errors.append(abs(error))
        fits = ", ".join("yes" if each else "no" for each in (row["outcome"] == "fits", plan.fits))
        print_row([row["id"], row["trust"], row["metric"], *memory, *speed, fits])
    print(
        f"\nMean error: {statistics.mean(memory_errors):.1%} for max_allocated on {len(memory_errors)} trust-A rows,"
    )
    print(f"and {statistics.mean(speed_errors):.0%} for speed on {len(speed_errors)} rows.")
    for reason, names in skipped.items():
        print(f"Not replayed ({reason}): {', '.join(names)}")


if __name__ == "__main__":
    main()
