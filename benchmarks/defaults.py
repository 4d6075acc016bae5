"""The default recipe against one change at a time, on several tasks and seeds, by the loss on validation rows.

Each task is a job file with `eval_data`, which must not be test rows. Finished runs in OUT are not made again, so
the study can be stopped and taken up. A change is paired with the default of the same seed.
"""

import argparse
import math
import statistics
from pathlib import Path
from typing import Any

from running import print_header, print_row

import snugtune
from snugtune.models.configs import is_dropout
from snugtune.models.source import ModelSource
from snugtune.spec.job import Job
from snugtune.spec.request import Request


def changes_of(default: Job) -> dict[str, dict[str, Any]]:
    """Of a job whose defaults are resolved."""
    assert default.lr and default.batch_size and default.epochs
    config = ModelSource.open(Job(model=default.model)).config.to_dict()
    has_dropout = any(value for key, value in config.items() if is_dropout(key))
    return {
        **{f"lr x {times}": {"lr": default.lr * times} for times in (0.4, 2.5)},
        "half the batch": {"batch_size": default.batch_size // 2},
        "twice the epochs": {"epochs": default.epochs * 2},
        "LoRA+ 4, lr x 0.5": {"lora_plus": 4, "lr": default.lr / 2},
        "no dropout": {"dropout": 0} if has_dropout else {},
    }


def loss_of(task: Path, out: Path, **settings: Any) -> float:
    """Infinite for a run that diverges."""
    try:
        result = snugtune.train(task, out=out, resume=True, answers=0, keep_best=False, **settings)
    except snugtune.SnugtuneError as error:
        if "not finite" not in error.message:
            raise
        return math.inf
    assert result.eval is not None
    return result.eval.tuned.loss


def summary(values: list[float], sign: str) -> str:
    if math.inf in values:
        return "diverged"
    error = f" ± {statistics.stdev(values) / len(values) ** 0.5:.3f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{sign}.3f}{error}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("tasks", nargs="+", type=Path, help="job files that name no recipe")
    parser.add_argument("--seeds", type=int, default=3)
    options, table = parser.parse_args(), dict[str, list[str]]()
    for task in options.tasks:
        if Request.of(task, {}).job.eval_data is None:
            parser.error(f"{task} has no eval_data, so each seed would be judged on other rows")
        folder, seeds = options.out / task.stem, range(options.seeds)
        usual = [loss_of(task, folder / f"default-{seed}", seed=seed) for seed in seeds]
        table.setdefault("The default's loss", []).append(summary(usual, ""))
        for name, settings in changes_of(Request.of(folder / "default-0/job.yaml", {}).job).items():
            runs = [folder / f"{name.replace(' ', '-')}-{seed}" for seed in seeds if settings]
            changes = [
                loss_of(task, run, seed=seed, **settings) - usual[seed] for seed, run in enumerate(runs)
            ]
            table.setdefault(name, []).append(summary(changes, "+") if changes else "")
    print_header("Change, with its mean effect and standard error", *(task.stem for task in options.tasks))
    for name, cells in table.items():
        print_row([name, *cells])


if __name__ == "__main__":
    main()
