"""Predicted against measured memory and time in real CPU runs, and the chosen setup against pinned rivals."""

import argparse
from pathlib import Path

from running import GIB, describe, first_rows, print_header, print_row, scratch_folder, train

T5_SMALL, T5_BASE = "google/flan-t5-small", "google/flan-t5-base"
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
# Model, data, length limit, examples in a step, steps, and --memory.
RUNS = [
    (T5_SMALL, "short", 256, 16, 10, None),
    (T5_SMALL, "short", 256, 16, 8, "1.1GiB"),
    (T5_SMALL, "chat", 512, 4, 4, "1.5GiB"),
    (T5_BASE, "short", 256, 8, 5, None),
    (T5_BASE, "short", 256, 8, 4, "2GiB"),
    (T5_BASE, "chat", 128, 4, 3, "2.5GiB"),
    (SMOL, "chat", 256, 4, 4, None),
    (SMOL, "chat", 1024, 3, 2, "2GiB"),
    (SMOL, "chat", 512, 2, 3, "1.4GiB"),
    (GPT2, "short", 128, 8, 4, None),
    (GPT2, "chat", 512, 4, 2, "2GiB"),
    (GPT2, "chat", 1024, 2, 2, "1.5GiB"),
]
RIVALS = {
    0: [
        "micro_batch_tokens=512",
        "micro_batch_tokens=4096",
        "matmul=onednn",
        "checkpointed_layers=8",
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("short", help="JSON Lines of short prompts and answers")
    parser.add_argument("chat", help="JSON Lines of conversations")
    parser.add_argument("--part", choices=["accuracy", "rivals", "losses"], action="append")
    options = parser.parse_args()
    parts = options.part or ["accuracy", "rivals", "losses"]

    with scratch_folder() as folder:
        files = {
            name: first_rows(getattr(options, name), 200, folder / f"{name}.jsonl")
            for name in ("short", "chat")
        }

        def run(number: int, *more: object) -> dict:
            model, data, length, batch_size, steps, memory = RUNS[number]
            flags = ["--max-length", length, "--batch-size", batch_size, "--max-steps", steps, "--no-eval"]
            flags += ["--max-target-length", length] if "t5" in model else []
            flags += ["--memory", memory] if memory else []
            return train(model, files[data], folder / "run", *flags, *more)

        if "accuracy" in parts:
            print_header("Model", "Limit", "Budget", "Setup", "Peak GiB", "Predicted", "Seconds", "Predicted")
            for number, (model, _, length, _, _, memory) in enumerate(RUNS):
                result = run(number)
                plan, peak, seconds = result["plan"], result["peak_bytes"], result["train_seconds"]
                is_over = peak > plan["hardware"]["memory_bytes"]
                memory_cells = f"{peak / GIB:.2f}{' OVER' * is_over}", f"{plan['peak_bytes'] / peak - 1:+.0%}"
                time_cells = f"{seconds:.1f}", f"{plan['seconds'] / seconds - 1:+.0%}"
                print_row(
                    [
                        Path(model).name,
                        length,
                        memory or "",
                        describe(plan["setup"]),
                        *memory_cells,
                        *time_cells,
                    ]
                )

        if "rivals" in parts:
            print_header("Model", "Pin", "Setup", "Seconds", "Predicted")
            for number, pins in RIVALS.items():
                # The planner's choice runs first and last, which shows how far the machine's pace has drifted.
                for pin in [None, *pins, None]:
                    result = run(number, *(["--set", pin] if pin else []))
                    seconds = f"{result['train_seconds']:.1f}", f"{result['plan']['seconds']:.1f}"
                    print_row(
                        [
                            Path(RUNS[number][0]).name,
                            pin or "none",
                            describe(result["plan"]["setup"]),
                            *seconds,
                        ]
                    )

        if "losses" in parts:
            flags = "--dropout", 0, "--max-steps", 5
            loose, tight = run(0, *flags), run(0, *flags, "--memory", "0.95GiB")
            gap = max(abs(a / b - 1) for a, b in zip(loose["losses"], tight["losses"], strict=True))
            setups = " and ".join(f"({describe(each['plan']['setup'])})" for each in (loose, tight))
            print(f"\nWith dropout off, the losses of {setups} differ by at most {gap:.1e}, relative.")


if __name__ == "__main__":
    main()
