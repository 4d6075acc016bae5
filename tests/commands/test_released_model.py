"""A checkpoint and a saved model of each released format still resume, evaluate and generate.

Each `tiny` folder has a base model, its data, and a run of four steps that was stopped once its model was saved.
"""

import json
import shutil
from pathlib import Path

import pytest

import snugtune
from snugtune.spec.request import Request

SAMPLES = sorted(Path(__file__).parent.glob("released/*/tiny"))


@pytest.fixture(params=SAMPLES, ids=lambda folder: folder.parent.name)
def run(request, tmp_path, monkeypatch):
    # The adapter names its base model from the working folder.
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "tiny"))
    return Path("run")


def losses_of(run):
    return json.loads((run / "checkpoints/finished.json").read_text())["losses"]


def test_its_checkpoint_resumes_to_the_same_losses(run):
    expected, events = losses_of(run), []
    shutil.rmtree(run / "model")
    resumed = snugtune.train(run, resume=True, answers=0, on_event=events.append)
    assert [event.step for event in events if event.kind == "step"] == [3, 4]
    assert resumed.losses == pytest.approx(expected, rel=1e-4)


def test_its_model_generates_the_same_text(run):
    assert snugtune.generate(run, {"word": "a"}, max_new_tokens=4).text == "ŦŴ"
    assert snugtune.generate("base", "Say a.", max_new_tokens=4).text != "ŦŴ"


def test_with_its_model_saved_it_is_only_evaluated_and_keeps_its_plan(run):
    plan, events = snugtune.Plan.model_validate_json((run / "plan.json").read_text()), []
    resumed = snugtune.train(run, resume=True, answers=3, on_event=events.append)
    assert not any(event.kind == "step" or "Planning" in (event.stage or "") for event in events)
    assert (resumed.plan, list(resumed.losses)) == (plan, losses_of(run))
    assert (resumed.eval.examples, resumed.eval.answered) == (8, 3)
    (run / "summary.json").write_text("{")
    with pytest.raises(snugtune.InputError, match=r"summary\.json is damaged"):
        snugtune.train(run, resume=True)
    (run / "summary.json").unlink()
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(snugtune.InputError, match="nothing left to train"):
        snugtune.train(run, resume=True)


def test_a_retried_command_that_goes_on_from_it_does_not_take_its_job(run):
    going_on = Request.of(run, {"data": "rows.jsonl", "out": "later", "resume": True})
    assert (going_on.job.model, going_on.job.max_steps) == ("run", None)
    assert Request.of(run, {"data": "rows.jsonl", "out": "run", "resume": True}).job.max_steps == 4
