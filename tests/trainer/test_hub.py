"""A hub model is one commit from the start of a run to its export, and a hub's failure is no missing file."""

import json
import shutil

import pytest
import yaml
from huggingface_hub import constants
from mock_hub import NAME, serving
from spoiling import change_json, cut_at, halve_weights
from tiny import slow

import snugtune

JOB = {"max_steps": 4, "lr": 0.01, "answers": 0, "set": {"dtype": "fp32"}}


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "hub-cache") as hub:
        yield hub


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "model")


def recorded_commits(run):
    job, adapter = (run / name for name in ("job.yaml", "model/adapter_config.json"))
    return yaml.safe_load(job.read_text()).get("revision"), json.loads(adapter.read_text()).get("revision")


@pytest.mark.parametrize(("family", "is_mirror"), [("llama", False), ("opt", True)])
@pytest.mark.slow
def test_a_push_during_a_run_changes_nothing_of_it(hub, tiny_model, pairs_file, tmp_path, family, is_mirror):
    model, run = shutil.copytree(tiny_model(family), tmp_path / "model"), tmp_path / "run"
    local = snugtune.train(model, pairs_file, out=tmp_path / "local", **JOB)
    text = snugtune.generate(local.out, "Count from 3.").text
    first, hub.is_mirror = hub.push(model), is_mirror
    halve_weights(model)

    result = snugtune.train(
        NAME, pairs_file, out=run, on_event=lambda event: event.step and hub.push(model), **JOB
    )
    assert hub.branches["main"] != first and recorded_commits(run) == (first, first)
    assert result.losses == local.losses
    for scores in (result.eval, snugtune.evaluate(run, answers=0)):
        assert (scores.base.loss, scores.tuned.loss) == pytest.approx(
            (local.eval.base.loss, local.eval.tuned.loss)
        )
    assert snugtune.generate(run, "Count from 3.").text == text
    later = snugtune.train(run, pairs_file, out=tmp_path / "later", **JOB)
    assert later.eval.base.loss == pytest.approx(local.eval.base.loss)
    snugtune.export(run, tmp_path / "merged")
    assert first in (tmp_path / "merged/README.md").read_text()
    assert sum(path.endswith("model.safetensors") for path in hub.downloads) == 1


@pytest.mark.slow
def test_the_same_command_resumes_on_the_commit_that_it_began_with(hub, model, pairs_file, tmp_path):
    first, run = hub.push(model), tmp_path / "run"
    whole = snugtune.train(model, pairs_file, out=tmp_path / "whole", **JOB)
    cut_at(3, NAME, pairs_file, out=run, save_every=2, **JOB)
    second = hub.push(halve_weights(model))
    with pytest.raises(snugtune.InputError, match=f"--revision was {first} and is now {second}"):
        snugtune.train(NAME, pairs_file, out=run, resume=True, revision=second, **JOB)
    assert snugtune.train(NAME, pairs_file, out=run, resume=True, **JOB).losses == whole.losses
    assert snugtune.train(run / "job.yaml", out=tmp_path / "again").losses == whole.losses


@pytest.mark.parametrize("is_mirror", [True, slow(False)])
def test_a_finished_run_needs_only_the_cache(hub, model, pairs_file, tmp_path, monkeypatch, is_mirror):
    hub.push(model)
    run, hub.is_mirror = tmp_path / "run", is_mirror
    loss = snugtune.train(NAME, pairs_file, out=run, **JOB).eval.tuned.loss
    # The cache's own "main" moves on too.
    hub.push(halve_weights(model))
    snugtune.generate(NAME, "Hello", max_new_tokens=1)
    hub.faults["*"] = 503
    assert snugtune.evaluate(run, answers=0).tuned.loss == pytest.approx(loss)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert snugtune.train(run / "job.yaml", out=tmp_path / "again").eval.tuned.loss == pytest.approx(loss)


def test_a_revision_is_a_branch_or_a_commit(command, hub, model, pairs_file, tmp_path):
    expected = snugtune.generate(model, "Hello", max_new_tokens=6).text
    old = hub.push(model, "old")
    hub.push(halve_weights(model))
    assert snugtune.generate(NAME, "Hello", max_new_tokens=6).text != expected
    for revision in ("old", old):
        assert snugtune.generate(NAME, "Hello", max_new_tokens=6, revision=revision).text == expected
    flags = ["--max-steps", 1, "--no-eval", "--out", tmp_path / "run"]
    for name, revision, words in (
        (NAME, "olde", "revision olde was not found"),
        (model, "old", "is a folder"),
    ):
        code, _, errors = command("train", name, pairs_file, "--revision", revision, *flags)
        assert code == 2 and words in errors
    assert command("train", NAME, pairs_file, "--revision", "old", *flags)[0] == 0
    assert recorded_commits(tmp_path / "run") == (old, old)


def test_a_plan_fetches_no_weights(hub, model, pairs_file):
    hub.push(model)
    assert snugtune.plan(NAME, pairs_file, revision="main").fits
    assert hub.downloads and not any(path.endswith(".safetensors") for path in hub.downloads)


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("generation_config.json", 503),
        slow("generation_config.json", 429),
        ("chat_template.jinja", 503),
        slow("tokenizer_config.json", 500),
        slow("model.safetensors", 503),
        slow("config.json", 503),
    ],
)
def test_a_hubs_failure_is_an_error_and_the_retry_has_the_file(
    hub, model, pairs_file, tmp_path, name, status
):
    change_json(model / "generation_config.json", eos_token_id=[1, 40])
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    hub.push(model)
    hub.faults[name], job = status, JOB | {"out": tmp_path / "run", "eval": False, "max_steps": 1}
    with pytest.raises(snugtune.InputError, match=f"answers with the error {status}"):
        snugtune.train(NAME, pairs_file, **job)
    assert not (tmp_path / "run").exists()
    hub.faults.clear()
    snugtune.train(NAME, pairs_file, **job)
    saved = tmp_path / "run/model"
    assert json.loads((saved / "generation_config.json").read_text())["eos_token_id"] == [1, 40]
    assert "[assistant]" in (saved / "chat_template.jinja").read_text()
