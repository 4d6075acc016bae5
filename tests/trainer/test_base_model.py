"""A run knows its base model by all of its weights and by the settings that change the maths."""

import json
import os
import shutil
import time

import pytest
import safetensors.torch
import torch
import transformers
from spoiling import change_json, change_tensors, cut_at, halve_weights
from tiny import save_tiny_model, slow

import snugtune

JOB = {"max_steps": 4, "lr": 0.01, "answers": 0, "set": {"dtype": "fp32"}}


@pytest.fixture
def base(tmp_path):
    """With an embedding so large that samples of it would miss a row."""
    save_tiny_model("llama", tmp_path / "base", vocab_size=4096)
    return tmp_path / "base"


def change_one_number(base):
    """The file keeps its size and its time, as under `cp -p`."""
    path = base / "model.safetensors"
    status, content = path.stat(), bytearray(path.read_bytes())
    row = safetensors.torch.load(bytes(content))["model.embed_tokens.weight"][100].numpy().tobytes()
    content[content.index(row) + 3] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def swap_two_tensors(base):
    one, other = (f"model.layers.{number}.mlp.up_proj.weight" for number in (0, 1))
    change_tensors(base / "model.safetensors", lambda old: old | {one: old[other], other: old[one]})


def change_rope(base):
    change_json(base / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 50.0})


CHANGES = [
    (change_one_number, "its weights differ"),
    (swap_two_tensors, "its weights differ"),
    (change_rope, "rope_theta was 10000.0 and is now 50.0"),
]


@pytest.mark.parametrize(("change", "words"), [(halve_weights, "its weights differ"), slow(*CHANGES[2])])
def test_a_stopped_run_does_not_resume_on_another_base(command, base, pairs_file, tmp_path, change, words):
    run, original = tmp_path / "run", shutil.copytree(base, tmp_path / "original")
    cut_at(3, base, pairs_file, out=run, save_every=2, **JOB)
    change(base)
    code, _, errors = command("train", run, "--resume")
    assert code == 2 and words in errors and not (run / "model").exists()
    shutil.copytree(original, base, dirs_exist_ok=True)
    assert snugtune.train(run, resume=True).steps == 4


@pytest.mark.parametrize(("change", "words"), CHANGES)
def test_no_command_uses_a_run_on_another_base(command, base, pairs_file, tmp_path, change, words):
    run, out = snugtune.train(base, pairs_file, out=tmp_path / "run", **JOB).out, ("--out", tmp_path / "new")
    change(base)
    for name, *rest in (["eval"], ["generate", "Hello"], ["export", *out], ["train", pairs_file, *out]):
        code, output, errors = command(name, run, *rest)
        assert (code, output) == (2, "") and words in errors
    assert not (tmp_path / "new").exists()


def test_a_base_that_changes_during_a_run_is_not_recorded_as_its_base(base, pairs_file, tmp_path):
    def change(event):
        if event.kind == "step" and event.step == 2:
            halve_weights(base)

    with pytest.raises(snugtune.InputError, match="its weights differ"):
        snugtune.train(base, pairs_file, out=tmp_path / "run", on_event=change, **JOB)
    change_tensors(base / "model.safetensors", lambda old: {name: each * 2 for name, each in old.items()})
    assert snugtune.train(tmp_path / "run", resume=True).eval.examples


def test_the_same_model_in_other_files_is_the_same_base(base, pairs_file, tmp_path):
    result = snugtune.train(base, pairs_file, out=tmp_path / "run", **JOB)
    model = transformers.AutoModelForCausalLM.from_pretrained(shutil.copytree(base, tmp_path / "copy"))
    (base / "model.safetensors").unlink()
    model.save_pretrained(base, max_shard_size="300KB")
    change_json(base / "config.json", use_cache=False, transformers_version="4.40.0", attention_dropout=0.5)
    assert len(list(base.glob("*.safetensors"))) > 1
    assert snugtune.evaluate(result.out, answers=0).tuned.loss == pytest.approx(result.eval.tuned.loss)
    for path in base.glob("model*"):
        path.unlink()
    torch.save(model.state_dict(), base / "pytorch_model.bin")
    assert snugtune.evaluate(result.out, answers=0).tuned.loss == pytest.approx(result.eval.tuned.loss)


def test_weights_are_hashed_once_and_never_for_a_plan(base, pairs_file, tmp_path, monkeypatch):
    from snugtune.models.weights import identity

    hashed, digests = [], identity._tensor_digests
    monkeypatch.setattr(identity, "_tensor_digests", lambda *given: hashed.append(given) or digests(*given))
    monkeypatch.setattr(identity, "_SETTLED_SECONDS", 0.05)
    time.sleep(0.1)
    run = snugtune.train(base, pairs_file, out=tmp_path / "run", **JOB).out
    snugtune.generate(run, "Hello")
    assert len(hashed) == 1
    change_one_number(base)
    assert snugtune.plan(base, pairs_file).fits and snugtune.plan(run, pairs_file).fits and len(hashed) == 1
    with pytest.raises(snugtune.InputError, match="its weights differ"):
        snugtune.generate(run, "Hello")


@pytest.mark.parametrize(("rows", "words"), [(0, "fc1.weight is missing"), (8, "fc1.weight has the shape")])
def test_no_weight_is_made_up_on_the_stock_path(command, tiny_model, pairs_file, tmp_path, rows, words):
    base, name = shutil.copytree(tiny_model("opt"), tmp_path / "base"), "model.decoder.layers.1.fc1.weight"

    def change(old):
        whole = old.pop(name)
        return old | {name: whole[:rows].clone()} if rows else old

    change_tensors(base / "model.safetensors", change)
    for arguments in (["train", base, pairs_file, "--out", tmp_path / "run"], ["generate", base, "Hello"]):
        code, output, errors = command(*arguments)
        assert (code, output) == (2, "") and words in errors
    assert not (tmp_path / "run").exists()


def test_no_config_chooses_a_kernel_from_the_hub(tiny_model, pairs_file, tmp_path):
    from snugtune.models.source import ModelSource
    from snugtune.spec.job import Job

    kernels = dict.fromkeys(
        ("attn_implementation", "_attn_implementation", "experts_implementation"), "maker/kernel"
    )
    transformers.AutoConfig.for_model("gemma3").save_pretrained(tmp_path / "nested")
    path = tmp_path / "nested/config.json"
    change_json(path, **kernels, text_config=json.loads(path.read_text())["text_config"] | kernels)
    source = ModelSource.open(Job(model=str(path.parent)))
    assert "maker/kernel" not in repr([source.raw, vars(source.config), vars(source.config.text_config)])

    base = shutil.copytree(tiny_model("opt"), tmp_path / "base")
    change_json(base / "config.json", **kernels)
    snugtune.export(snugtune.train(base, pairs_file, out=tmp_path / "run", **JOB).out, tmp_path / "merged")
    assert "maker/kernel" not in (tmp_path / "merged/config.json").read_text()
