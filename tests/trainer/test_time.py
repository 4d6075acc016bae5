"""`--time`, on a clock that the tests move, so that no result depends on the machine's speed."""

import json
import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from processes import weights_of
from spoiling import Cut

import snugtune
from snugtune.data.schedule import Schedule
from snugtune.planner.workload import Workload
from snugtune.spec import clock
from snugtune.spec.job import Job
from snugtune.spec.request import Request
from snugtune.spec.units import parse_duration
from snugtune.step.engines.group import Group
from snugtune.step.recipe import learning_rate, resized_learning_rate
from snugtune.trainer import pacing, sizing

JOB = {"batch_size": 2, "lr": 0.01, "answers": 0, "set": {"dtype": "fp32"}}


@pytest.fixture
def now(monkeypatch):
    fake = SimpleNamespace(seconds=0.0, monotonic=lambda: fake.seconds)
    for module in (clock, pacing, sizing):
        monkeypatch.setattr(module, "time", fake)
    return fake


def rates_of(run):
    events = map(json.loads, (run / "events.jsonl").read_text().splitlines())
    return list({each["step"]: each["lr"] for each in events if each["kind"] == "step"}.values())


def test_a_cut_run_ends_decayed_and_on_time_and_its_job_file_repeats_it(
    tiny_model, pairs_file, tmp_path, now, monkeypatch
):
    # A prediction that is twice too hopeful, and then four times.
    monkeypatch.setattr(sizing, "_step_seconds", lambda _: 5.0)
    given, run, cuts = (tiny_model("flan-t5"), pairs_file), tmp_path / "run", [15]

    def take_time(event):
        if event.kind == "step":
            now.seconds += 10 if event.step < 20 else 20
            if event.step in cuts:
                cuts.clear()
                raise Cut

    with pytest.raises(Cut):
        snugtune.train(*given, out=run, time="8min", save_every=7, on_event=take_time, **JOB)
    now.seconds = 10**5
    result = snugtune.train(*given, out=run, time="8min", resume=True, on_event=take_time, **JOB)
    # The checkpoint of step 14 had cost 130 s.
    assert 130 + now.seconds - 10**5 == pytest.approx(480, abs=30)
    rates = rates_of(run)
    falling = rates[rates.index(max(rates)) :]
    assert all(a > b for a, b in pairwise(falling)) and 0 < falling[-1] < 0.1 * falling[0]

    written = yaml.safe_load((run / "job.yaml").read_text())
    assert (written["max_steps"], written["time"]) == (result.steps, None) and len(written["resized"]) > 2
    assert written["dropout"] == 0
    again = snugtune.train(run / "job.yaml", out=tmp_path / "again")
    assert again.losses == result.losses and weights_of(tmp_path / "again") == weights_of(run)
    assert snugtune.train(*given, out=run, time="8min", resume=True, **JOB) == result


def test_the_plan_is_sized_with_its_evaluation_and_epochs_are_a_limit(tiny_model, pairs_file, now):
    given, job = (tiny_model("llama"), pairs_file), {"batch_size": 2}
    plan = snugtune.plan(*given, time="1min", **job)
    assert 45 < plan.seconds < 60 and "time-repeats-data" in [each.code for each in plan.findings]
    assert snugtune.plan(*given, time="1min", epochs=2, eval=False, **job).steps == 40
    late = snugtune.plan(*given, time="0.5s", answers=0, **job)
    assert late.steps == 1 and "time-too-short" in [each.code for each in late.findings]


def test_a_run_of_very_many_epochs_has_its_tokens_counted_from_the_first_ones(monkeypatch):
    shuffles, shuffler = [], np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed: shuffles.append(seed) or shuffler(seed))
    sizes = np.array([[length, 0, 1] for length in range(2, 13)])
    assert Workload(sizes, Schedule(11, 4, 3 * 10**8, 0)).tokens == 77 * 10**8
    assert len(shuffles) <= 1000


def test_the_evaluation_takes_only_the_rows_that_there_is_time_for(tiny_model, tmp_path, now):
    rows = [{"prompt": f"Double {n}.", "completion": f"It is {2 * n}."} for n in range(120)]
    job = {"held_out": 100, "max_steps": 1, "set": {"dtype": "fp32"}}
    result = snugtune.train(tiny_model("llama"), rows, time="0.001s", out=tmp_path, **job)
    assert (result.steps, result.eval.examples, result.eval.answered) == (1, 32, 0)
    assert "some-rows-scored" in [each.code for each in result.findings]


def test_a_metric_gets_some_answers_however_short_the_time(tiny_model, pairs_file, tmp_path, now):
    job = {"held_out": 12, "max_steps": 1, "metric": lambda answer, expected: 1}
    result = snugtune.train(tiny_model("llama"), pairs_file, time="0.001s", out=tmp_path, **job)
    assert (result.eval.answered, result.eval.tuned.metrics) == (8, {"lambda": 1})


@pytest.mark.parametrize(
    ("lines", "limits"),
    [
        ("epochs: 2", (2, None)),
        ("epochs: 2\ntime: 60\nresized: {0: 9}", (2, None)),
        ("max_steps: 9\nresized: {0: 9}", (None, None)),
    ],
)
def test_the_flag_keeps_the_limits_that_a_user_wrote_in_a_job_file(tmp_path, lines, limits):
    (tmp_path / "job.yaml").write_text(f"model: any\n{lines}\n")
    job = Request.of(tmp_path / "job.yaml", {"time": "1min"}).job
    assert (job.epochs, job.max_steps) == limits


@pytest.mark.parametrize("steps", [1, 3, 200])
def test_the_pacer_ends_on_time_from_any_first_guess(now, steps):
    deadline = pacing.Deadline(
        seconds=1000, ends_at=1000, step_seconds=2, ending_seconds=100, most_steps=10**6
    )
    pacer, done = pacing.Pacer(deadline, Group()), 0
    while done < steps:
        done, now.seconds = done + 1, now.seconds + (3, 1)[done % 2]
        steps = pacer.steps_in_all(done, steps)
    assert now.seconds == pytest.approx(900, abs=10)


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant"])
def test_a_run_that_is_never_resized_has_the_plain_schedule(schedule):
    job = Job(model="any", lr=1, schedule=schedule)
    assert all(resized_learning_rate(job, n, {0: 40}) == learning_rate(job, n, 40) for n in range(40))


def test_lengths_of_time():
    assert [parse_duration(each) for each in ("90s", "45 min", "2H", "1h30m", ".5h")] == [
        *(90, 2700, 7200, 5400, 1800)
    ]
    for bad in ("45", "", "soon", "-5s", "0s", "5 parsecs", "1h30", "1e3s", "9" * 10**5):
        with pytest.raises(snugtune.InputError, match="--time"):
            snugtune.plan("any", time=bad)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the ranks' tests need Linux")
def test_two_processes_take_the_same_steps_as_their_job_file(tiny_model, pairs_file, tmp_path):
    given, job = (tiny_model("llama"), pairs_file), JOB | {"dropout": 0, "max_steps": 300, "eval": False}
    result = snugtune.train(*given, out=tmp_path / "run", time="40s", processes=2, engine="ddp", **job)
    alone = snugtune.train(tmp_path / "run/job.yaml", out=tmp_path / "alone", engine="local")
    assert rates_of(tmp_path / "alone") == rates_of(tmp_path / "run")
    assert alone.losses[:5] == pytest.approx(result.losses[:5], rel=1e-3)
