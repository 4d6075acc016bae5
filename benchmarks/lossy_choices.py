"""What each choice that changes the result does to held-out loss, time and memory, beside plain LoRA."""

import argparse

from running import GIB, first_rows, print_header, print_row, scratch_folder, train

CHOICES = [
    "",
    "--set storage=bf16",
    "--quantize int8",
    "--quantize nf4",
    "--method full",
    "--method full --set storage=bf16",
    "--method full --set update_in_backward=true",
    "--method full --optimizer adamw8bit",
    "--method full --optimizer adafactor",
    "--method galore",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="JSON Lines")
    parser.add_argument("held_out", help="JSON Lines")
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--rows", type=int, default=128)
    options = parser.parse_args()
    with scratch_folder() as folder:
        data = first_rows(options.data, options.rows, folder / "train.jsonl")
        held_out = first_rows(options.held_out, 32, folder / "held_out.jsonl")
        print_header("Flags", "Base loss", "Tuned loss", "Seconds", "Peak GiB", "Predicted GiB")
        for choice in CHOICES:
            flags = ["--eval-data", held_out, "--epochs", 1, "--no-repair-tokenizer", *choice.split()]
            flags += ["--set", "dtype=fp32", "--answers", 0]
            result = train(options.model, data, folder / "run", *flags)
            losses = (f"{result['eval'][which]['loss']:.3f}" for which in ("base", "tuned"))
            peaks = (f"{each['peak_bytes'] / GIB:.2f}" for each in (result, result["plan"]))
            print_row(
                [
                    f"`{choice}`" if choice else "none (LoRA)",
                    *losses,
                    f"{result['train_seconds']:.0f}",
                    *peaks,
                ]
            )


if __name__ == "__main__":
    main()
