"""Uploads, to a hub on loopback."""

import json

import mock_hub
import pytest
from shipping import SHAPES, SYSTEM, tickets, tiny_gemma

import snugtune

TOKEN = "hf_made_up_for_this_test"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with mock_hub.serving(tmp_path / "cache") as served:
        yield served


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def assert_nothing_private(files, tmp_path, *texts):
    for text in (str(tmp_path.parent), TOKEN, *texts):
        assert not [name for name, content in files.items() if text.encode() in content], text


def test_an_upload_is_private_has_no_rows_paths_or_token_and_replaces_old_weights(
    hub, command, trained, tmp_path
):
    run = trained("llama")
    code, output, _ = command("export", run.out, "--out", tmp_path / "merged", "--push", "me/tuned", "--json")
    assert code == 0 and json.loads(output)["pushed"].endswith("/me/tuned")
    made, sample = hub.uploads["me/tuned"], run.eval.samples[0].prompt
    assert made["private"] and names_in(tmp_path / "merged") - set(made["files"]) == {"trained_rows.npz"}
    assert all(
        content == (tmp_path / "merged" / name).read_bytes() for name, content in made["files"].items()
    )
    assert_nothing_private(made["files"], tmp_path, sample)
    snugtune.export(run.out, tmp_path / "adapter", adapter_only=True, push="me/tuned")
    assert set(made["files"]) == names_in(tmp_path / "adapter") - {"trained_rows.npz"}
    assert_nothing_private(made["files"], tmp_path, sample)


def test_nothing_goes_to_a_public_repository_without_the_flag(hub, trained, tmp_path):
    run = trained("llama").out
    snugtune.export(run, tmp_path / "first", adapter_only=True, push="me/open", public=True)
    assert not hub.uploads["me/open"]["private"]
    with pytest.raises(snugtune.InputError, match="is public"):
        snugtune.export(run, tmp_path / "second", push="me/open")
    assert not (tmp_path / "second").exists()


def test_another_model_in_the_repository_is_not_replaced(hub, trained, tmp_path):
    theirs = {"model.safetensors": b"weights", "README.md": b"My card"}
    hub.uploads["me/older"] = {"private": True, "files": dict(theirs)}
    with pytest.raises(snugtune.InputError, match="did not upload"):
        snugtune.export(trained("llama").out, tmp_path / "out", push="me/older")
    assert hub.uploads["me/older"]["files"] == theirs and not (tmp_path / "out").exists()


def test_what_changes_during_the_export_publishes_nothing(hub, trained, tmp_path):
    run = trained("llama").out

    def add_notes(event):
        if (tmp_path / "first").is_dir():
            (tmp_path / "first" / "notes.txt").write_text("mine")

    snugtune.export(run, tmp_path / "first", adapter_only=True, push="me/tuned", on_event=add_notes)
    assert (tmp_path / "first" / "notes.txt").exists() and "notes.txt" not in hub.uploads["me/tuned"]["files"]

    def make_public(event):
        hub.uploads["me/opened"] = {"private": False, "files": {}}

    with pytest.raises(snugtune.SnugtuneError, match="is public") as refusal:
        snugtune.export(run, tmp_path / "second", adapter_only=True, push="me/opened", on_event=make_public)
    assert "hf upload" not in str(refusal.value) and not hub.uploads["me/opened"]["files"]


def test_a_bad_name_or_no_login_is_found_first_and_a_failed_upload_keeps_the_export(
    hub, trained, tmp_path, monkeypatch
):
    run, out = trained("llama").out, tmp_path / "out"
    with pytest.raises(snugtune.InputError, match="USER/NAME"):
        snugtune.export(run, out, push="tuned")
    with monkeypatch.context() as patch, pytest.raises(snugtune.InputError, match="hf auth login"):
        patch.setattr("huggingface_hub.get_token", lambda: None)
        snugtune.export(run, out, push="me/tuned")
    hub.faults["commit"] = 403
    with pytest.raises(
        snugtune.SnugtuneError, match=r"hf upload me/tuned .* --private --exclude trained_rows.npz"
    ):
        snugtune.export(run, out, adapter_only=True, push="me/tuned")
    assert (out / "adapter_config.json").is_file()


@pytest.mark.slow
@pytest.mark.xdist_group("llama.cpp")
@pytest.mark.usefixtures("llama_cpp")
def test_a_gguf_is_uploaded_with_a_card(hub, tmp_path):
    run = snugtune.train(
        tiny_gemma(tmp_path / "base", **SHAPES["gemma3"]),
        tickets(),
        out=tmp_path / "run",
        max_steps=1,
        eval=False,
    )
    snugtune.export(run.out, tmp_path / "model.gguf", quant="q8_0", prompts=2, push="me/gguf")
    files = hub.uploads["me/gguf"]["files"]
    assert set(files) == {"model.gguf", "README.md"} and b"`llama-server -m model.gguf" in files["README.md"]
    assert_nothing_private(files, tmp_path, SYSTEM)
    snugtune.export(run.out, tmp_path / "f16.gguf", prompts=0, push="me/gguf")
    assert set(files) == {"model.gguf", "f16.gguf", "README.md"}
