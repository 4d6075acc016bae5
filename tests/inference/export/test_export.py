"""Exports, checked from their files by stock transformers."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from census import in_nf4
from tiny import auto_class, make_step, open_job

import snugtune
from snugtune.inference.export import files as exporting
from snugtune.models.weights.saving import save_weights

# In a process where importing snugtune or PEFT fails.
STOCK_ANSWERS = """
import json, sys
sys.modules["snugtune"] = sys.modules["peft"] = None
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
found = {}
for folder, prompts in json.load(sys.stdin).items():
    is_seq2seq = AutoConfig.from_pretrained(folder).is_encoder_decoder
    model = (AutoModelForSeq2SeqLM if is_seq2seq else AutoModelForCausalLM).from_pretrained(folder)
    tokenizer, found[folder] = AutoTokenizer.from_pretrained(folder), []
    for prompt in prompts:
        turns = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        limit = json.load(open(f"{folder}/snugtune.json"))["answer_limit"]
        new = model.generate(**inputs, max_new_tokens=limit)[0, 1 if is_seq2seq else inputs["input_ids"].shape[1] :]
        found[folder].append(tokenizer.decode(new, skip_special_tokens=True))
print(json.dumps(found))
"""
RUNS = [
    ("llama", {}),
    ("flan-t5", {}),
    ("gpt2", {"quantize": "nf4"}),
    ("t5", {"quantize": "int8"}),
    ("flan-t5", {"method": "full"}),
    ("llama3", {"method": "full", "lr": 0.005}),
    ("qwen3", {"rope_scaling": 4, "max_steps": 5}),
    ("opt", {}),
]


@pytest.fixture(scope="module")
def repaired(tmp_path_factory):
    """t5-small's head is its embedding, so rows that are trained in the one must not reach the other."""
    rows = [{"prompt": f"Put {n} below {n + 7}.", "completion": f"{n} < {n + 7}"} for n in range(160)]
    out = tmp_path_factory.mktemp("repaired")
    yield snugtune.train(
        "google-t5/t5-small", rows, out=out, max_steps=20, batch_size=4, lr=3e-3, split="shuffle"
    )
    shutil.rmtree(out)


@pytest.mark.slow
def test_stock_transformers_gives_the_runs_own_answers(trained, repaired, tmp_path, monkeypatch):
    expected = {}
    for number, run in enumerate([repaired, *(trained(family, **settings) for family, settings in RUNS)]):
        monkeypatch.setattr(exporting, "SHARD_BYTES", 10**8 if run is repaired else 60_000)
        export = snugtune.export(run.out, tmp_path / str(number))
        assert export.max_logit_difference < 1e-3 and export.same_top_token == 1
        assert len(list(Path(export.out).glob("model-*.safetensors"))) > 1
        expected[export.out] = run.eval.samples
    asked = json.dumps({folder: [each.prompt for each in samples] for folder, samples in expected.items()})
    done = subprocess.run([sys.executable, "-c", STOCK_ANSWERS], input=asked, capture_output=True, text=True)
    shutil.rmtree(tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        folder: [each.tuned for each in samples] for folder, samples in expected.items()
    }
    assert all("<" in sample.tuned for sample in repaired.eval.samples)


@pytest.mark.slow
def test_after_a_repair_the_verdict_rests_on_the_answers(repaired):
    assert (repaired.eval.verdict, repaired.eval.measure) == ("better", "chrf")
    assert "losses-not-comparable" in [finding.code for finding in repaired.findings]


def test_going_on_keeps_the_trained_rows_and_trains_tokens_that_are_new(repaired, tmp_path):
    rows = [{"prompt": "Open it.", "completion": "{"}] * 2
    later = snugtune.train(repaired.out, rows, max_steps=1, eval=False, out=tmp_path / "run")
    before, after = (
        safetensors.torch.load_file(f"{run.out}/model/adapter_model.safetensors")[
            "base_model.model.lm_head.weight"
        ]
        for run in (repaired, later)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{later.out}/model")
    shutil.rmtree(tmp_path)
    brace, less = tokenizer.convert_tokens_to_ids(["{", "<"])
    assert not torch.equal(before[brace], after[brace])
    assert torch.cosine_similarity(before[less], after[less], dim=0) > 0.99


def test_a_tied_head_with_a_trained_row_is_untied_and_the_embedding_keeps_its_own(
    tiny_model, pairs_file, tmp_path
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model("llama3"))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    settings = {"tokenizer": tmp_path / "tokenizer", "max_steps": 3, "lr": 0.01, "out": tmp_path / "run"}
    run = snugtune.train(tiny_model("llama3"), pairs_file, **settings)
    assert snugtune.export(run.out, tmp_path / "merged").max_logit_difference < 1e-4
    base, merged = map(
        transformers.AutoModelForCausalLM.from_pretrained, (tiny_model("llama3"), tmp_path / "merged")
    )
    end = tokenizer.convert_tokens_to_ids("<|end|>")
    assert torch.equal(merged.model.embed_tokens.weight, base.model.embed_tokens.weight)
    assert (merged.lm_head.weight != base.lm_head.weight).any(1).nonzero().flatten().tolist() == [end]
    assert merged.generation_config.eos_token_id[0] == end


def test_an_nf4_run_is_merged_into_the_weights_that_training_saw(trained, tiny_model, tmp_path):

    run, name = trained("gpt2", quantize="nf4").out, "transformer.h.1.mlp.c_fc"
    snugtune.export(run, tmp_path)
    base, adapter, merged = map(
        safetensors.torch.load_file,
        (
            f"{tiny_model('gpt2')}/model.safetensors",
            f"{run}/model/adapter_model.safetensors",
            tmp_path / "model.safetensors",
        ),
    )
    seen = in_nf4(base[f"{name}.weight"].t())
    change = (
        2
        * adapter[f"base_model.model.{name}.lora_B.weight"]
        @ adapter[f"base_model.model.{name}.lora_A.weight"]
    )
    torch.testing.assert_close(merged[f"{name}.weight"].t(), seen + change)


def test_the_card_the_template_and_the_dtype_go_with_the_export(command, trained, tmp_path):
    run = trained("llama")
    code, output, _ = command("export", run.out, "--out", tmp_path, "--dtype", "bf16", "--json")
    assert code == 0 and 1e-4 < json.loads(output)["max_logit_difference"] < 0.3
    card = (tmp_path / "README.md").read_text()
    assert (
        f"{run.eval.tuned.loss:.4g}" in card and "After {start} {unit}?" in card and "| lr | `0.02` |" in card
    )
    assert str(tmp_path.parent) not in card
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert auto_class(config).from_pretrained(tmp_path).dtype == torch.bfloat16
    fields = {"start": 4, "unit": "kg"}
    assert snugtune.generate(tmp_path, fields).text == snugtune.generate(tmp_path, "After 4 kg?").text
    assert (
        "overflows fp16"
        in command("export", trained("flan-t5").out, "--out", tmp_path / "t5", "--dtype", "fp16")[2]
    )


def test_too_little_disk_is_found_first_and_a_disk_that_fills_leaves_nothing(
    command, trained, tmp_path, monkeypatch
):
    def fill(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    run, usage = trained("llama").out, shutil.disk_usage(tmp_path)
    monkeypatch.setattr(exporting, "write_safetensors", fill)
    code, _, errors = command("export", run, "--out", tmp_path / "a" / "b")
    assert code == 2 and "No space left" in errors
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    code, _, errors = command("export", run, "--out", tmp_path)
    assert code == 2 and "is free" in errors and not list(tmp_path.iterdir())


def test_an_export_that_differs_from_its_run_is_removed(trained, tmp_path, monkeypatch):
    merged_tensors = exporting.merged_tensors
    monkeypatch.setattr(exporting, "merged_tensors", lambda base, _, *rest: merged_tensors(base, None, *rest))
    with pytest.raises(snugtune.SnugtuneError, match="differ from the run's"):
        snugtune.export(trained("llama").out, tmp_path / "merged")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda adapters: {},
        lambda adapters: {f"wrapped.{name}": pair for name, pair in adapters.items()},
        lambda adapters: {name: (down[:2], up) for name, (down, up) in adapters.items()},
    ],
    ids=["empty", "other names", "one rank's shard"],
)
def test_an_adapter_that_would_not_load_is_an_error_at_saving(tiny_model, tmp_path, spoil):
    network = make_step(tiny_model("llama")).network
    _, source = open_job(tiny_model("llama"))
    spoilt = spoil(network.adapters())
    network.adapters = lambda: spoilt
    with pytest.raises(snugtune.SnugtuneError, match="Saving failed"):
        save_weights(network, source, tmp_path, lambda tensor: tensor)


def test_an_export_tells_the_runs_verdict(command, tiny_model, pairs_file, tmp_path):
    # What training teaches is wrong for these.
    other = [{"prompt": f"Count from {n}.", "completion": "QZ" * 9} for n in range(8)]
    job = {"max_steps": 8, "lr": 0.02, "answers": 0, "eval_data": other, "out": tmp_path / "run"}
    run = snugtune.train(tiny_model("llama"), pairs_file, **job)
    code, output, _ = command("export", run.out, "--out", tmp_path / "shown")
    assert code == 0 and "is worse than the base" in output
    assert snugtune.export(run.out, tmp_path / "merged").verdict == run.eval.verdict == "worse"


@pytest.mark.parametrize("name", ["model.bin", "model.ONNX", "model.safetensors"])
def test_no_folder_is_given_a_files_name(command, trained, tmp_path, name):
    code, _, errors = command("export", trained("llama").out, "--out", tmp_path / name)
    assert code == 2 and "Give a folder" in errors and not list(tmp_path.iterdir())
