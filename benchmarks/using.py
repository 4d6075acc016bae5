"""Using a run: evaluating beside stock batched `generate`, and exporting a large model in little memory."""

import argparse
import json
import time
from pathlib import Path

import torch
from running import GIB, print_header, print_row, python_json, scratch_folder, train
from small_memory import T5_SHAPES, T5_SMALL, write_random_t5


def compare_evaluation(run: Path, data: Path, batch_size: int) -> None:
    """Each side is a process of its own, timed from its start to its end."""
    with scratch_folder() as folder:
        answers, started = folder / "answers.jsonl", time.perf_counter()
        ours = python_json("-m", "snugtune", "eval", run, data, "--out", answers, "--json")
        between = time.perf_counter()
        theirs = python_json(Path(__file__).with_name("peer_generate.py"), run / "model", answers, batch_size)
        ended = time.perf_counter()
        rows = [json.loads(line) for line in answers.read_text(encoding="utf-8").splitlines()]
    print_header("Program", "Work", "Seconds", "Peak GiB")
    work = f"{len(rows)} answers from each model"
    print_row(
        [
            "snugtune eval",
            f"{work}, losses, scores",
            f"{between - started:.0f}",
            f"{ours['peak_bytes'] / GIB:.2f}",
        ]
    )
    print_row(
        [f"PEFT, {batch_size} a batch", work, f"{ended - between:.0f}", f"{theirs['peak_bytes'] / GIB:.2f}"]
    )
    print(f"\nThe peer's seconds in `generate`: {theirs['seconds']}")
    for model in ("base", "tuned"):
        same = sum(row[model] == text for row, text in zip(rows, theirs[model], strict=True))
        print(f"{model}: {same} of {len(rows)} answers are the peer's. {ours[model]}")
    holding = [row for row in rows if "<" in row["expected"]]
    right = sum(row["tuned"].strip() == row["expected"].strip() for row in holding)
    written = sum("<" in row["tuned"] for row in holding)
    print(f"Of {len(holding)} expected answers with `<`, {written} got one, and {right} were exactly right.")


def measure_export(scratch: str | None) -> None:
    with scratch_folder(scratch) as folder:
        widths, dtype, memory = T5_SHAPES["t5-3b"]
        write_random_t5(folder / "base", widths, dtype)
        (folder / "data.jsonl").write_text(json.dumps({"prompt": "Say it.", "completion": "It."}) + "\n")
        flags = (
            "--tokenizer",
            T5_SMALL,
            "--no-eval",
            "--max-steps",
            1,
            "--memory",
            memory,
            "--set",
            "storage=fp32",
        )
        train(folder / "base", folder / "data.jsonl", folder / "run", *flags)
        started = time.perf_counter()
        result = python_json("-m", "snugtune", "export", folder / "run", "--out", folder / "merged", "--json")
        figures = f"{result['bytes'] / 1e9:.1f}", f"{result['peak_bytes'] / GIB:.2f}"
        print_header("Export", "GB written", "Peak GiB", "Seconds", "Largest difference in a logit")
        print_row(
            [
                "t5-3b's shape",
                *figures,
                f"{time.perf_counter() - started:.0f}",
                result["max_logit_difference"],
            ]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    evaluation = commands.add_parser("eval")
    evaluation.add_argument("run", type=Path, help="a LoRA run of an encoder-decoder")
    evaluation.add_argument("data", type=Path)
    evaluation.add_argument("--batch-size", type=int, default=32, help="the peer's")
    commands.add_parser("export").add_argument("--scratch", help="a folder with 25 GB free")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    if options.command == "eval":
        compare_evaluation(options.run, options.data, options.batch_size)
    else:
        measure_export(options.scratch)


if __name__ == "__main__":
    main()
