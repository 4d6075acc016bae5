"""Long inputs and large models in little memory, on a CPU: one LoRA step of each."""

import argparse
import json
import shutil
from pathlib import Path

import torch
import transformers
from random_models import write_random_model
from running import GIB, describe, print_header, print_row, scratch_folder, train

T5_SMALL, SMOL = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M"
T5_SHAPES = {
    "t5-3b": ({"d_ff": 16384, "num_heads": 32}, torch.float32, "3GiB"),
    "t5-11b": ({"d_ff": 65536, "num_heads": 128}, torch.bfloat16, "6GiB"),
}


def write_random_t5(folder: Path, widths: dict[str, int], dtype: torch.dtype) -> int:
    """Gives the bytes written."""
    config = transformers.T5Config(
        d_model=1024, d_kv=128, num_layers=24, decoder_start_token_id=0, dtype=dtype, **widths
    )
    return write_random_model(folder, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "long", type=Path, help="JSON Lines whose first row has a `text` of over 8,192 tokens"
    )
    parser.add_argument("--only", choices=["causal", "t5", *T5_SHAPES], action="append")
    parser.add_argument("--scratch", help="a folder with 25 GB free, for the random weights")
    options = parser.parse_args()
    cases = options.only or ["causal", "t5", *T5_SHAPES]
    with options.long.open(encoding="utf-8") as file:
        text = json.loads(file.readline())["text"]

    with scratch_folder(options.scratch) as folder:

        def measure(
            work: str, model: object, rows: list[dict[str, str]], memory: str, *flags: object
        ) -> None:
            data = folder / "data.jsonl"
            data.write_text("".join(json.dumps(row) + "\n" for row in rows))
            result = train(
                model, data, folder / "run", "--no-eval", "--max-steps", 1, "--memory", memory, *flags
            )
            plan = result["plan"]
            peaks = f"{result['peak_bytes'] / GIB:.2f}", f"{plan['peak_bytes'] / GIB:.2f}"
            print_row(
                [
                    work,
                    result["tokens"],
                    memory,
                    describe(plan["setup"]),
                    *peaks,
                    f"{result['train_seconds']:.0f}",
                ]
            )

        print_header("Work", "Tokens", "Budget", "Setup", "Peak GiB", "Predicted", "Seconds")
        if "causal" in cases:
            tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
            row = {"text": tokenizer.decode(tokenizer(text)["input_ids"][:8191])}
            measure("SmolLM2-135M, one row", SMOL, [row], "2GiB", "--max-length", 8192)
        if "t5" in cases:
            measure(
                "flan-t5-small, one source",
                T5_SMALL,
                [{"prompt": text, "completion": text[:300]}],
                "2GiB",
                "--max-length",
                8192,
            )
        for name in (name for name in T5_SHAPES if name in cases):
            widths, dtype, memory = T5_SHAPES[name]
            size = write_random_t5(folder / name, widths, dtype)
            rows = [
                {"prompt": text[at : at + 300], "completion": text[at + 300 : at + 400]} for at in (0, 400)
            ]
            measure(
                f"{name}'s shape, {size / 1e9:.0f} GB of random weights",
                folder / name,
                rows,
                memory,
                "--tokenizer",
                T5_SMALL,
            )
            shutil.rmtree(folder / name)


if __name__ == "__main__":
    main()
