"""What a sweep of six settings costs against one run, and how its pick does against all six run in full.

The full runs are judged on the rows of VALIDATION, which the sweep never chooses on.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from running import print_header, print_row, python_json

import snugtune
from snugtune.data.held_out import read_held_out
from snugtune.inference.evaluation.losses import example_losses
from snugtune.inference.evaluation.verdict import Comparison
from snugtune.inference.saved import Saved
from snugtune.inference.serving.footprint import Demand
from snugtune.inference.serving.loaded import PlannedModel, deployment_of
from snugtune.models.hub import quiet_libraries
from snugtune.spec.machine import Machine
from snugtune.spec.sweep import settings_text

STAGES = ("sweep", "single", "rivals")


def timed(out: Path, *arguments: object) -> dict[str, Any]:
    started = time.time()
    result = python_json("-m", "snugtune", *arguments, "--out", out, "--json")
    out.with_suffix(".json").write_text(json.dumps(result := result | {"seconds": time.time() - started}))
    return result


def row_losses(run: Path, validation: str) -> tuple[np.ndarray, np.ndarray]:
    """Each row's summed loss, and its trained tokens."""
    saved = Saved.open(str(run))
    assert saved.request is not None
    job = saved.request.job.model_copy(update={"eval_data": validation})
    corpus = read_held_out(job, saved.prompter.encoder.tokenizer, saved.source.facts).corpus
    model = PlannedModel.plan(
        saved, Demand(corpus.sizes, np.zeros(0, np.int64)), deployment_of(saved, Machine())
    )
    with model.loaded() as generator:
        model.switch_on(generator)
        return example_losses(generator.network, corpus), corpus.sizes[:, 2]


def compare_in_full(options: argparse.Namespace) -> None:
    swept, single = (json.loads((options.out / f"{name}.json").read_text()) for name in STAGES[:2])
    losses = []
    for trial in swept["trials"]:
        # A loser's folder has its job, which is now run to its end.
        if not trial["is_best"]:
            snugtune.train(trial["out"], resume=True, answers=0)
        losses.append(row_losses(Path(trial["out"]), options.validation))
    best, counts = min(losses, key=lambda each: each[0].sum())
    print_header("Settings", "Steps in the sweep", "Its loss there", "Loss in full", "Less the best's, 95%")
    for trial, (own, _) in zip(swept["trials"], losses, strict=True):
        comparison = Comparison.of("loss", best, own, counts)
        low, high = comparison.interval or (np.nan, np.nan)
        name = settings_text(trial["settings"]) + " (the pick)" * trial["is_best"]
        figures = f"{trial['loss']:.4f}", f"{comparison.tuned:.4f}", f"{low:+.4f} to {high:+.4f}"
        print_row([name, trial["steps"], *figures])
    steps = sum(each["steps"] for each in swept["trials"] if not each["is_best"]) + swept["run"]["steps"]
    print(
        f"\nMeasured: the sweep took {swept['seconds']:.0f} s and one run {single['seconds']:.0f} s, of which "
        f"{single['train_seconds']:.0f} s were steps: {swept['seconds'] / single['seconds']:.2f} times as long, "
        f"with {steps / single['steps']:.2f} times the steps."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to snugtune.")
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("validation")
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--tries", nargs="+", default=["lr=1e-4,3e-4,1e-3", "rank=8,32"])
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="to run it in parts")
    options, flags = parser.parse_known_args()
    options.out.mkdir(parents=True, exist_ok=True)
    given = options.model, options.data, *flags
    if "sweep" in options.stages:
        timed(options.out / "sweep", "sweep", *given, *(f"--try={each}" for each in options.tries))
    if "single" in options.stages:
        best = json.loads((options.out / "sweep.json").read_text())["best"]
        timed(options.out / "single", "train", *given, *(f"--{each}" for each in settings_text(best).split()))
    if "rivals" in options.stages:
        with quiet_libraries():
            compare_in_full(options)


if __name__ == "__main__":
    main()
