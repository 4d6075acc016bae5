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
    assert not any(event.kind == "step" or event.phase == "planning" for event in events)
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


def test_the_rows_that_it_was_trained_on_give_no_verdict(run):
    # The samples are evaluated on their training data.
    new = [{"word": f"new {n}", "reply": "ok"} for n in range(8)]
    old = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    assert snugtune.evaluate(run, answers=0).verdict is None
    mixed = snugtune.evaluate(run, old + new, answers=0)
    assert (mixed.examples, mixed.trained_examples, mixed.verdict) == (8, 8, "better")
    later = snugtune.train(run, new, eval_data=old, max_steps=1, answers=0, out="later")
    assert (later.eval.scored_on, later.eval.verdict) == ("trained", None)


def test_a_run_of_format_1_keeps_its_split(tmp_path, monkeypatch):
    """The sample is a run whose 200 rows were split, with the answers of its own evaluation."""
    monkeypatch.chdir(shutil.copytree(SAMPLES[0], tmp_path / "tiny"))

    def lines_in(path):
        return [json.loads(line)["line"] for line in Path(path).read_text().splitlines()]

    held_out = lines_in("split/predictions.jsonl")
    again = snugtune.evaluate("split")
    assert lines_in(again.predictions) == held_out and (again.trained_examples, again.verdict) == (
        0,
        "better",
    )
    assert lines_in(snugtune.train("split/job.yaml", out="repeated").eval.predictions) == held_out
    with Path("many.jsonl").open("a") as file:
        file.write(json.dumps({"word": "more", "reply": "ok"}) + "\n")
    changed = snugtune.evaluate("split", answers=0)
    assert changed.verdict is None and "trained-rows-unknown" in [each.code for each in changed.findings]
