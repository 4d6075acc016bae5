"""Whole runs of DPO, KTO and GRPO on tiny models."""

import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from feedback import labelled, pairs, save_rows
from tiny import slow

import snugtune
from snugtune.step.engines.engine import Engine
from snugtune.trainer import worker
from snugtune.trainer.feeds import reference

QUICK = {"batch_size": 4, "max_steps": 6, "lr": 0.02, "held_out": 10, "answers": 0}


class KilledError(BaseException):
    pass


def kill_at(step):
    def hear(event):
        if event.kind == "step" and event.step == step:
            raise KilledError

    return hear


def letters(completions, wanted, **_):
    return [sum(each in wanted[0] for each in text) / 4 for text in completions]


def prompts(count):
    return [{"prompt": f"Go {n}.", "wanted": "abcdefghijklmnopqrstuvwxyz"} for n in range(count)]


GRPO = {"objective": "grpo", "reward": letters, "generations": 4, "max_target_length": 4}
CASES = {
    "dpo": ("llama3", pairs, {"eval_every": 3}),
    "dpo-t5": ("flan-t5", pairs, {"preference_loss": "ipo"}),
    "kto": ("llama3", labelled, {"eval_every": 3}),
    "grpo": ("llama3", prompts, {**GRPO, "beta": 0.01, "answers": None, "generations": 16, "max_steps": 12}),
}


def weights_of(result):
    return Path(result.out, "model/adapter_model.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["dpo", slow("dpo-t5"), "kto", "grpo"])
def test_a_run_learns_and_resumes_bit_for_bit(tiny_model, tmp_path, name):
    family, rows, settings = CASES[name]
    arguments = tiny_model(family), save_rows(tmp_path / "rows.jsonl", rows(40))
    settings = QUICK | settings | {"save_every": 2}
    whole = snugtune.train(*arguments, out=tmp_path / "whole", **settings)
    base, tuned, page = whole.eval.base, whole.eval.tuned, (tmp_path / "whole/report.html").read_text()
    if name == "grpo":
        assert len(whole.rewards) == whole.steps and tuned.reward > base.reward and tuned.loss is None
        assert whole.eval.measure == "reward" and "Answer length" in page
    else:
        assert whole.losses[0] == pytest.approx(
            {"dpo": math.log(2), "dpo-t5": 25, "kto": 0.5}[name], rel=1e-4
        )
        assert (base.preference_accuracy, base.margin) == (0.5, 0)
        assert tuned.preference_accuracy > 0.9 and tuned.margin > 0 and "Reward margin" in page
        assert (whole.eval.measure, whole.eval.verdict) == ("preference_accuracy", "better")

    with pytest.raises(KilledError):
        snugtune.train(*arguments, out=tmp_path / "cut", on_event=kill_at(3), **settings)
    phases = []
    resumed = snugtune.train(
        *arguments,
        out=tmp_path / "cut",
        resume=True,
        on_event=lambda event: phases.append(event.phase),
        **settings,
    )
    assert "scoring" not in phases
    assert (resumed.losses, resumed.rewards) == (whole.losses, whole.rewards)
    assert weights_of(resumed) == weights_of(whole)


# Each run is a fork, so that the libraries are imported once. It dies after step 3, whose work is not yet saved.
KILLED = """
import json, os, signal, sys
from snugtune.api.training import train

def die(event):
    if event.kind == "step" and event.step == 3:
        os.kill(os.getpid(), signal.SIGKILL)

for options in json.loads(sys.argv[1]):
    if not os.fork():
        train(**options, on_event=die)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_run_of_each_objective_resumes_bit_for_bit_after_sigkill(tiny_model, tmp_path):
    (file := tmp_path / "judge.py").write_text("def judge(completion_ids): return map(sum, completion_ids)")
    common = {
        "model": str(tiny_model("llama3")),
        "batch_size": 4,
        "max_steps": 5,
        "lr": 0.02,
        "save_every": 2,
    }
    jobs = [
        common
        | {"data": save_rows(tmp_path / f"{name}.jsonl", rows(12)), "out": str(tmp_path / name), **more}
        for name, rows, more in (
            ("dpo", pairs, {"eval": False}),
            ("kto", labelled, {"eval": False}),
            ("grpo", prompts, GRPO | {"eval": False, "reward": f"{file}:judge", "beta": 0.1}),
        )
    ]
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, json.dumps(jobs)], capture_output=True, timeout=300
    )
    assert list(map(int, killed.stdout.split())) == [-signal.SIGKILL] * 3, killed.stderr
    for job in jobs:
        whole, events = snugtune.train(**job | {"out": job["out"] + "-whole"}), []
        resumed = snugtune.train(job["out"], resume=True, reward=job.get("reward"), on_event=events.append)
        assert [each.step for each in events if each.kind == "step"] == [3, 4, 5]
        assert (resumed.losses, resumed.rewards) == (whole.losses, whole.rewards)
        assert weights_of(resumed) == weights_of(whole) and len(set(whole.losses)) == 5


@pytest.mark.slow
def test_a_lost_reference_is_computed_again_by_the_starting_model(tiny_model, tmp_path):
    arguments = tiny_model("llama3"), save_rows(tmp_path / "rows.jsonl", pairs(12))
    settings = {"batch_size": 4, "max_steps": 4, "lr": 0.02, "eval": False, "save_every": 2}
    whole = snugtune.train(*arguments, out=tmp_path / "whole", **settings)
    with pytest.raises(KilledError):
        snugtune.train(*arguments, out=tmp_path / "cut", on_event=kill_at(3), **settings)
    (tmp_path / "cut/checkpoints/reference.npz").write_bytes(b"PK\x03\x04 damaged")
    assert snugtune.train(tmp_path / "cut", resume=True).losses == whole.losses


def test_going_on_from_a_run_makes_it_the_reference_and_the_base(tiny_model, tmp_path):
    data = save_rows(tmp_path / "rows.jsonl", pairs(40))
    first = snugtune.train(tiny_model("llama3"), data, objective="sft", out=tmp_path / "sft", **QUICK)
    assert first.eval.tuned.preference_accuracy is None
    second = snugtune.train(first.out, data, out=tmp_path / "dpo", **QUICK | {"max_steps": 2})
    assert second.losses[0] == pytest.approx(math.log(2), rel=1e-4)
    assert second.eval.base.loss == pytest.approx(first.eval.tuned.loss, rel=1e-4)


@pytest.mark.parametrize("fault", ["raise KeyError('oops')", slow("return [float('nan')] * len(prompts)")])
def test_a_failing_reward_names_its_row_and_loses_nothing(tiny_model, tmp_path, command, fault):
    data, file, out = save_rows(tmp_path / "rows.jsonl", prompts(6)), tmp_path / "judge.py", tmp_path / "run"
    sound = "def judge(prompts, trainer_state):\n    FAULT\n    return [n % 2 for n in range(len(prompts))]\n"
    file.write_text(
        sound.replace("FAULT", f"if trainer_state.global_step > 1 and 'Go 4.' in prompts: {fault}")
    )
    flags = [
        "--objective",
        "grpo",
        "--generations",
        2,
        "--max-target-length",
        2,
        "--batch-size",
        6,
        "--epochs",
        3,
    ]
    named = ["--reward", f"{file}:judge"]
    code, _, errors = command("train", tiny_model("llama3"), data, *flags, *named, "--no-eval", "--out", out)
    errors = " ".join(errors.split())
    assert (
        code == 1 and "rows.jsonl line 5" in errors and "from step 2" in errors and "Traceback" not in errors
    )

    # The job file names the function too, and that is not enough to run it.
    file.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n" + sound.replace("FAULT", "pass"))
    code, _, errors = command("train", out, "--resume")
    assert code == 2 and "--reward" in errors and not (tmp_path / "ran").exists()
    for others in (["train", "--out", tmp_path / "copy"], ["plan"], ["sweep", "--try", "lr=1,2"]):
        command(others[0], out / "job.yaml", *others[1:])
        assert not (tmp_path / "ran").exists()
    code, output, _ = command("train", out, "--resume", *named, "--json")
    assert code == 0 and len(json.loads(output)["rewards"]) == 3
    (tmp_path / "ran").unlink()
    assert command("eval", out, data)[0] == 2 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["flan-t5", slow("qwen3.5")])
def test_rewards_with_no_spread_are_named(tiny_model, tmp_path, monkeypatch, family):
    taken, take = [], Engine.take
    monkeypatch.setattr(
        Engine, "take", lambda self, batches, *rest: taken.extend(batches) or take(self, batches, *rest)
    )
    data = save_rows(tmp_path / "rows.jsonl", pairs(4))
    settings = GRPO | {"reward": "exact", "max_steps": 3, "eval": False}
    result = snugtune.train(tiny_model(family), data, out=tmp_path / "run", **settings)
    assert "no-reward-spread" in {each.code for each in result.findings}
    assert result.rewards == (0, 0, 0) and all(each.is_filler for each in taken)


@pytest.mark.parametrize(
    ("rows", "settings", "words"),
    [
        (pairs, {"generations": 4}, "--generations has no meaning with --objective dpo"),
        (pairs, {"beta": 0}, "would learn nothing"),
        (labelled, {"objective": "dpo"}, "DPO needs a `chosen`"),
        (pairs, {"objective": "grpo"}, "needs a reward"),
        (pairs, {"objective": "grpo", "reward": "exactly"}, "no reward 'exactly'"),
        (pairs, {**GRPO, "processes": 2}, "one device"),
        (pairs, {**GRPO, "method": "full", "beta": 0.1}, "second copy"),
        (pairs, {**GRPO, "reward": "number"}, "line 1 has no number"),
        (prompts, {**GRPO, "reward": "exact"}, "has no answer"),
        (pairs, {**GRPO, "reward": "sql"}, "CREATE TABLE"),
    ],
)
def test_what_does_not_suit_the_objective_is_refused(tiny_model, tmp_path, rows, settings, words):
    data = save_rows(tmp_path / "rows.jsonl", rows(4))
    with pytest.raises(snugtune.InputError) as caught:
        snugtune.train(tiny_model("llama3"), data, out=tmp_path / "run", **settings)
    assert words in f"{caught.value.message} {caught.value.fix}"
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "rows"), [("llama3", pairs), ("flan-t5", labelled)])
def test_a_sweep_on_one_loaded_model_keeps_its_start_as_the_reference(
    tiny_model, tmp_path, monkeypatch, family, rows
):
    loads, scored, build = [], [], worker.build_engine
    monkeypatch.setattr(worker, "build_engine", lambda *given: loads.append(1) or build(*given))
    # Nothing is saved, so every trial scores the answers anew in each round, after another has trained.
    monkeypatch.setattr(reference, "save", lambda _path, _key, found: scored.append(found[0].values.copy()))
    tries, settings = (
        {"lr": [0.01, 0.03], "dora": [False, True]},
        {"batch_size": 4, "epochs": 2, "eval": False},
    )
    snugtune.sweep(tiny_model(family), rows(40), tries, out=tmp_path, **settings)
    assert len(loads) == 2 and len(scored) >= 7 and np.isfinite(scored[0]).all()
    for each in scored[1:]:
        np.testing.assert_allclose(each, scored[0], rtol=1e-5)


@pytest.mark.slow
def test_preferences_can_be_swept_and_timed(tiny_model, tmp_path):
    arguments = tiny_model("llama3"), save_rows(tmp_path / "rows.jsonl", pairs(60))
    swept = snugtune.sweep(*arguments, {"lr": [1e-6, 0.02]}, out=tmp_path / "sweep", **QUICK | {"lr": None})
    assert swept.best == {"lr": 0.02} and swept.run.losses[0] == pytest.approx(math.log(2), rel=1e-4)
    many = save_rows(tmp_path / "many.jsonl", pairs(20_000))
    timed = snugtune.train(arguments[0], many, time="40s", eval=False, out=tmp_path / "timed")
    assert timed.steps <= math.ceil(1.25 * timed.plan.steps) and all(map(math.isfinite, timed.losses))
