"""DPO or GRPO beside TRL at its best settings, in fp32 on a CPU, with LoRA rank 16 on all linear layers.

Under DPO both get the same tokens, and the time includes the reference model's passes. Under GRPO both get the
same prompts and sample for themselves, so the speed is in sampled tokens.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from running import GIB, first_rows, print_header, print_row, scratch_folder
from turns import Runner, take_turns

from snugtune.data.prepare import Prepared, prepare
from snugtune.models.hub import quiet_libraries
from snugtune.models.source import ModelSource
from snugtune.spec.job import Job

PEER = Path(__file__).with_name("trl_peer.py")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objective", choices=["dpo", "grpo"])
    parser.add_argument("model")
    parser.add_argument("data", help="JSON Lines")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=8, help="pairs or prompts")
    parser.add_argument("--max-length", type=int, default=1024)
    parser.add_argument("--answer-length", type=int, default=64, help="the most tokens that GRPO samples")
    parser.add_argument(
        "--peer-micro-batches", type=int, nargs="*", default=[1], help="a peer runs with each"
    )
    return parser.parse_args()


def features(data: Prepared, objective: str) -> list[dict[str, Any]]:
    rows = []
    for index in range(len(data.train)):
        answers = [ids[trained].tolist() for ids, trained in data.train.sequences(index)]
        sides = dict(zip(("chosen_ids", "rejected_ids"), answers, strict=True)) if objective == "dpo" else {}
        rows.append({"prompt_ids": data.train.prompt_and_answer(index)[0].tolist(), **sides})
    return rows


def ours(options: argparse.Namespace, data: Path, out: Path) -> Runner:
    flags = ["--objective", options.objective, "--no-eval", "--epochs", 1, "--warmup", 0, "--lr", 1e-5]
    flags += ["--batch-size", options.batch_size, "--max-length", options.max_length, "--set", "dtype=fp32"]
    if options.objective == "grpo":
        flags += ["--reward", f"{PEER.with_name('spread_reward.py')}:reward"]
        flags += ["--max-target-length", options.answer_length]
    return Runner(["-m", "snugtune", "train", options.model, data, *flags, "--out", out, "--json"])


def our_figures(runner: Runner, out: Path, generations: int) -> tuple[float, float]:
    """The seconds that it ran for, and the tokens that it sampled."""
    events = list(map(json.loads, (out / "events.jsonl").read_text(encoding="utf-8").splitlines()))
    start = min(each["time"] for each in events if each.get("phase") in ("scoring", "training"))
    steps = [each for each in events if each["kind"] == "step"]
    sampled = sum(each.get("answer_tokens", 0) for each in steps) / len(steps) * generations
    return runner.seconds(start, steps[-1]["time"]), sampled


def main() -> None:
    options = parse_options()
    with scratch_folder() as folder, quiet_libraries():
        data = first_rows(options.data, options.rows, folder / "rows.jsonl")
        settings = {"objective": options.objective, "eval": False, "max_length": options.max_length}
        job = Job(model=options.model, data=str(data), **settings)
        prepared = prepare(job, ModelSource.open(job).facts)
        runners = {"snugtune": ours(options, data, folder / "ours")}
        for size in options.peer_micro_batches:
            task = vars(options) | {"micro_batch": size, "out": str(folder / f"peer-{size}")}
            task["examples"] = features(prepared, options.objective)
            (file := folder / f"peer-{size}.json").write_text(json.dumps(task))
            runners[f"TRL, micro-batches of {size}"] = Runner([PEER, file], weight=2.2)
        take_turns(list(runners.values()), lambda: 0)

        print_header("Run", "Seconds", "Tokens/s", "snugtune's lead", "Peak GiB", "Predicted", "Losses")
        for name, runner in runners.items():
            result = runner.result()
            if "plan" in result:
                seconds, sampled = our_figures(runner, folder / "ours", 8 * len(prepared.train))
                predicted = f"{result['plan']['peak_bytes'] / result['peak_bytes'] - 1:+.0%}"
            else:
                seconds, sampled, predicted = runner.seconds(*result["span"]), result["sampled"], ""
            speed = (sampled or int(prepared.train.sizes[:, 0].sum())) / seconds
            if "plan" in result:
                our_speed = speed
            losses = " ".join(f"{each:.3f}" for each in result["losses"])
            figures = (
                f"{seconds:.1f}",
                f"{speed:.0f}",
                f"{our_speed / speed:.2f}",
                f"{result['peak_bytes'] / GIB:.2f}",
            )
            print_row([name, *figures, predicted, losses])


if __name__ == "__main__":
    main()
