"""Uploads, to a hub on loopback."""

import json

import mock_hub
import pytest
from shipping import SYSTEM, tickets, tiny_gemma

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
def test_a_gguf_is_uploaded_with_a_card(hub, tmp_path):
    run = snugtune.train(
        tiny_gemma(tmp_path / "base"), tickets(), out=tmp_path / "run", max_steps=1, eval=False
    )
    snugtune.export(run.out, tmp_path / "model.gguf", quant="q8_0", prompts=2, push="me/gguf")
    files = hub.uploads["me/gguf"]["files"]
    assert set(files) == {"model.gguf", "README.md"} and b"`llama-server -m model.gguf" in files["README.md"]
    assert_nothing_private(files, tmp_path, SYSTEM)
