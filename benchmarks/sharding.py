"""Full fine-tuning on two CPU processes under each engine: a rank's memory and the whole tree's, with the plan's."""

import argparse
import json
import sys

from running import GIB, first_rows, print_header, print_row, python_json, scratch_folder

ENGINES = [
    "",
    "--processes 2 --engine ddp",
    "--processes 2 --engine fsdp",
    "--processes 2 --engine deepspeed --set zero_stage=2 --set offload_optimizer=true",
    "--processes 2 --engine deepspeed --set zero_stage=3 --set offload_optimizer=true --set offload_parameters=true",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="JSON Lines")
    parser.add_argument("--model", default="google/flan-t5-base")
    parser.add_argument("--only", type=int, action="append", help="a row's number, from 0")
    options = parser.parse_args()
    print_header("Flags", "GiB in a rank", "Predicted", "GiB in all", "Predicted", "Seconds", "Predicted")
    for engine in [ENGINES[number] for number in options.only or range(len(ENGINES))]:
        with scratch_folder() as folder:
            command = [
                "snugtune",
                "train",
                options.model,
                first_rows(options.data, 64, folder / "data.jsonl"),
            ]
            command += [
                "--out",
                folder / "run",
                "--method",
                "full",
                "--max-steps",
                3,
                "--batch-size",
                4,
                "--no-eval",
            ]
            command += [
                "--optimizer",
                "adamw",
                "--set",
                "dtype=fp32",
                "--set",
                "storage=fp32",
                *engine.split(),
            ]
            tree = python_json("-m", "snugtune", "watch", "--json", "--", sys.executable, "-m", *command)
            result = json.loads((folder / "run/summary.json").read_text())
        plan = result["plan"]
        pairs = [
            (result["peak_bytes"] / GIB, plan["peak_bytes"] / GIB),
            (tree["peak_ram_bytes"] / GIB, plan["host_ram_bytes"] / GIB),
            (result["train_seconds"], plan["seconds"]),
        ]
        cells = [
            cell
            for measured, predicted in pairs
            for cell in (f"{measured:.2f}", f"{predicted / measured - 1:+.0%}")
        ]
        print_row([f"`{engine}`" if engine else "none", *cells])


if __name__ == "__main__":
    main()
