"""`sweep` and `--lr auto`."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from processes import weights_of
from spoiling import Cut

import snugtune
from snugtune.data.prepare import prepare
from snugtune.data.trained_rows import TRAINED_ROWS_FILE, Rows, TrainedRows
from snugtune.models.source import ModelSource
from snugtune.reports.progress import Tracker
from snugtune.spec.request import Request
from snugtune.trainer import worker
from snugtune.trainer.sweeping import judging
from snugtune.trainer.sweeping.field import Runner
from snugtune.trainer.sweeping.ledger import Entry, Ledger, Score

ROWS = [{"prompt": f"Count from {n}.", "completion": f"{n} {n + 1}"} for n in range(80)]
JOB = {"max_steps": 12, "batch_size": 4, "answers": 0, "set": {"dtype": "fp32"}}
TRIES = {"lr": [0, 0.01, 1e30], "rank": [2, 4]}


@pytest.fixture(scope="module")
def swept(tiny_model, tmp_path_factory):
    """With how often the model was loaded, and its events."""
    loads, events, build = [], [], worker.build_engine
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "build_engine", lambda *given: loads.append(1) or build(*given))
        out = tmp_path_factory.mktemp("sweep")
        result = snugtune.sweep(tiny_model("flan-t5"), ROWS, TRIES, out=out, on_event=events.append, **JOB)
    return result, len(loads), events


def test_losers_stop_early_and_the_winner_is_an_ordinary_run(swept, tmp_path):
    result, loads, events = swept
    assert result.best["lr"] == 0.01 and result.run.steps == 12 and result.run.eval.examples
    assert [each.steps for each in result.trials if each.settings["lr"] == 0.01] == [6, 6]
    assert sorted(each.steps for each in result.trials if each.settings["lr"] == 0) == [2, 3]
    assert all(each.loss is None and "not finite" in each.failure for each in result.trials[4:])
    assert min(result.trials[:4], key=lambda each: each.loss).settings == result.best
    assert [each.within_noise for each in result.trials[:2]] == [False, False]
    # Once for all the rounds, and once for the winner to finish.
    assert loads == 2 and sum(each.kind == "step" for each in events) < 2.5 * 12
    assert [path.parent for path in Path(result.out).parent.glob("*/checkpoints")] == [Path(result.out)]
    page = Path(result.report).read_text()
    assert "The winner is lr=0.01 rank=" in page and "clearly worse" in page

    # Neither its pauses nor the other trials have left a trace in it.
    again = snugtune.train(Path(result.out, "job.yaml"), out=tmp_path / "again")
    assert again.losses == result.run.losses and weights_of(tmp_path / "again") == weights_of(
        Path(result.out)
    )


@pytest.mark.slow
def test_it_chooses_on_rows_that_are_neither_trained_on_nor_judged_on(swept):
    job = Request.of(Path(swept[0].out, "job.yaml"), {}).job
    data = prepare(job, ModelSource.open(job).facts)
    rows = np.concatenate([data.train.rows, data.held_out.rows, data.set_aside.rows])
    assert sorted(rows) == list(range(80)) and len(data.set_aside) == swept[0].rows == job.set_aside


def test_the_rows_that_chose_the_winner_count_as_seen(swept):
    job = Request.of(Path(swept[0].out, "job.yaml"), {}).job
    data = prepare(job, ModelSource.open(job).facts)
    seen = TrainedRows.read(Path(swept[0].out, "model", TRAINED_ROWS_FILE))
    assert seen.covers(Rows(data.set_aside, data.tables[0])).all()
    assert not seen.covers(data.held_out_rows).any()


@pytest.mark.slow
def test_the_progress_line_counts_each_trials_own_steps(tiny_model, tmp_path):
    tracker, lines = Tracker(), []

    def hear(event):
        if tracker.hear(event) and event.kind == "step":
            lines.append(tracker.figures[1])

    job = {"batch_size": 4, "eval": False, "on_event": hear}
    snugtune.sweep(tiny_model("llama"), ROWS, {"max_steps": [2, 4]}, out=tmp_path, **job)
    assert lines[:3] == ["step 1/2", "step 1/4", "step 2/4"]


@pytest.mark.slow
def test_a_cut_sweep_resumes_to_the_same_result(swept, tiny_model, tmp_path):
    given, steps = (tiny_model("flan-t5"), ROWS), []

    def cut(event):
        steps.extend([event.step] * (event.kind == "step"))
        if steps.count(5) == 2:
            raise Cut

    with pytest.raises(Cut):
        snugtune.sweep(*given, TRIES, out=tmp_path, on_event=cut, **JOB)
    for tries, changes, message in (
        (TRIES, {}, "already holds a sweep"),
        ({"lr": [1, 2]}, {"resume": True}, "began with other trials"),
        (TRIES, {"resume": True, "batch_size": 5}, "--batch-size was 4"),
    ):
        with pytest.raises(snugtune.InputError, match=message):
            snugtune.sweep(*given, tries, out=tmp_path, **JOB | changes)
    events = []
    resumed = snugtune.sweep(*given, TRIES, out=tmp_path, resume=True, on_event=events.append, **JOB)
    assert [each.step for each in events if each.kind == "step"] == [4, 5, 6, *range(7, 13)]
    assert [each.loss for each in resumed.trials] == [each.loss for each in swept[0].trials]
    assert resumed.run.losses == swept[0].run.losses
    assert snugtune.sweep(*given, TRIES, out=tmp_path, resume=True, **JOB) == resumed


@pytest.mark.slow
def test_lr_auto_leaves_an_ordinary_run_with_the_rate_that_won(command, tiny_model, pairs_file, tmp_path):
    flags = ["--lr", "auto", "--max-steps", 6, "--answers", 0, "--out", tmp_path / "run", "--json"]
    code, output, errors = command("train", tiny_model("llama"), pairs_file, *flags)
    assert code == 0 and json.loads(output)["steps"] == 6, errors
    # So few steps leave the highest rate ahead.
    assert yaml.safe_load((tmp_path / "run/job.yaml").read_text())["lr"] == 0.00125
    assert (tmp_path / "run/model").is_dir() and (tmp_path / "run/sweep/report.html").is_file()
    assert command("train", tiny_model("llama"), pairs_file, *flags, "--resume")[:2] == (0, output)


def test_each_trial_has_the_dropout_that_it_tries(tiny_model, tmp_path):
    job = JOB | {"max_steps": 2, "eval": False}
    result = snugtune.sweep(tiny_model("flan-t5"), ROWS, {"dropout": [0.5, 0]}, out=tmp_path / "out", **job)
    assert result.trials[0].loss != result.trials[1].loss


@pytest.mark.slow
def test_a_stopped_trial_wins_if_those_ahead_of_it_fail_also_after_a_cut(tiny_model, tmp_path, monkeypatch):
    advanced, cuts = [], [(2, 0.5)]

    def advance(runner, share, *_):
        advanced.append((lr := runner.problem.job.lr, share))
        if (lr, share) in cuts:
            cuts.clear()
            raise Cut
        return Score(step=1, blocks=[(lr if share < 0.5 else math.inf, 1)])

    monkeypatch.setattr(Runner, "advance", advance)
    given, job = (tiny_model("llama"), ROWS, {"lr": [1, 2, 3]}), JOB | {"max_steps": 1, "eval": False}
    with pytest.raises(Cut):
        snugtune.sweep(*given, out=tmp_path, **job)
    with pytest.raises(snugtune.InputError, match="None has finished"):
        snugtune.train(tmp_path, resume=True)
    result = snugtune.sweep(*given, out=tmp_path, resume=True, **job)
    assert advanced[3:] == [(1, 0.5), (2, 0.5), (2, 0.5)] and result.best == {"lr": 3}


def test_a_sweeps_folder_is_no_run_and_points_to_its_winner(swept):
    for use in snugtune.load, snugtune.evaluate, snugtune.report:
        with pytest.raises(snugtune.InputError, match="holds a sweep") as raised:
            use(Path(swept[0].out).parent)
        assert raised.value.fix.endswith(swept[0].out)


def test_a_rival_is_within_noise_only_if_the_rows_cannot_tell_it_apart(tmp_path):
    random = np.random.default_rng(0)
    rows, noise = random.uniform(5, 50, 24), random.normal(0, 1, 24)
    losses = rows, rows + noise - noise.mean() + 0.1, rows + noise + 2
    entries = [
        Entry(settings={"rank": number}, scores=[Score(step=5, blocks=[(each, 10) for each in own])])
        for number, own in enumerate(losses, 1)
    ]
    trials = judging.trials_of(Ledger(entries=entries, winner=0), tmp_path, tmp_path)
    assert [each.within_noise for each in trials] == [None, True, False]
    assert judging.verdict_text(trials, 96).endswith("may be as good: rank=2.")
    assert judging.cost_in_runs(6, is_timed=False) == pytest.approx(2.05)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--try", "lr"], "has no values"),
        (["--try", "lr=,"], "has no values"),
        (["--try", "lr=1e-3,fast"], "--try lr"),
        (["--try", "rnak=1,2"], "Did you mean rank"),
        (["--try", "learning_rate=1,2"], "called lr"),
        (["--try", "max-length=8,16"], "not be comparable"),
        (["--try", "lr=1,2", "--lr", "1"], "both set it"),
        (["--try", "lr=1,2", "--try", "lr=3"], "both set it"),
        ([f"--try={key}=1,2,3,4,5" for key in ("lr", "rank", "alpha")], "125 trials"),
        ([], "something to try"),
    ],
)
def test_bad_tries_are_refused_and_leave_nothing(command, tiny_model, pairs_file, tmp_path, flags, message):
    code, _, errors = command("sweep", tiny_model("llama"), pairs_file, "--out", tmp_path / "out", *flags)
    assert code == 2 and message in errors and not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--try", "method=lora,full", "--try", "batch-size=2,4", "--max-steps", 8],
        ["--try", "dora=true,false", "--lr", "auto", "--time", "40s", "--max-steps", 40],
        pytest.param(
            ["--try", "lr=0.01,1e30", "--processes", 2, "--engine", "ddp", "--max-steps", 6],
            marks=pytest.mark.skipif(sys.platform != "linux", reason="the ranks' tests need Linux"),
        ),
    ],
)
def test_other_kinds_of_sweep(command, tiny_model, pairs_file, tmp_path, flags):
    given = "sweep", tiny_model("llama"), pairs_file, "--out", tmp_path / "out", "--answers", 0, *flags
    code, output, errors = command(*given, "--json")
    assert code == 0, errors
    result = json.loads(output)
    assert result["best"] in [each["settings"] for each in result["trials"] if each["loss"]]
    assert Path(result["out"], "model").is_dir() and "won" in command(*given, "--resume")[1]
