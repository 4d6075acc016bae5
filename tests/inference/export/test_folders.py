"""Exported folders hold what Ollama, vLLM and llama.cpp read, and adapters go alone."""

import json
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from shipping import tickets, tiny_gemma
from tiny import CONFIGS

import snugtune
from snugtune.inference.export import ollama
from snugtune.inference.export.gguf.prompts import Prompt
from snugtune.inference.export.modelfile import differing_prompts, modelfile
from snugtune.inference.saved import Saved
from snugtune.models.weights.older_names import with_older_rope_names


def read(folder, name):
    return json.loads(Path(folder, name).read_bytes())


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its template's end token is trained, so the adapter holds the head."""
    folder = tmp_path_factory.mktemp("gemma")
    base = tiny_gemma(folder / "base")
    template = base / "chat_template.jinja"
    template.write_text("{{ eos_token }}" + template.read_text())
    return snugtune.train(base, tickets(), out=folder / "run", max_steps=1, eval=False).out


def test_the_sentencepiece_file_and_the_trained_end_token_go_with_the_export(gemma, tmp_path):
    snugtune.export(gemma, tmp_path)
    assert (tmp_path / "tokenizer.model").read_bytes() == (
        Path(gemma).parent / "base/tokenizer.model"
    ).read_bytes()
    own, exported = map(transformers.AutoTokenizer.from_pretrained, (f"{gemma}/model", tmp_path))
    assert (own.eos_token, exported.eos_token) == ("<eos>", "<end_of_turn>")
    assert read(tmp_path, "config.json")["eos_token_id"] == exported.eos_token_id
    added = read(tmp_path, "tokenizer_config.json")["added_tokens_decoder"]
    assert added[str(exported.eos_token_id)]["special"]
    turns = tickets()[0]["messages"]
    assert exported.apply_chat_template(turns) == own.apply_chat_template(turns)


def test_the_runs_limit_is_not_where_vllm_would_hold_every_request_to_it(trained, tmp_path):
    run = trained("llama").out
    export = snugtune.export(run, tmp_path)
    generation = read(tmp_path, "generation_config.json")
    assert "max_new_tokens" not in generation and generation["max_length"] == 2048
    assert Saved.open(str(tmp_path)).answer_limit == Saved.open(run).answer_limit == 16
    assert shlex.split(export.serve)[1:] == ["serve", str(tmp_path)]


def test_a_full_save_and_its_export_have_the_rotary_settings_that_ollama_reads(trained, tmp_path):
    run = trained("llama3", method="full", lr=0.005).out
    snugtune.export(run, tmp_path)
    for folder in f"{run}/model", tmp_path:
        config = read(folder, "config.json")
        assert config["rope_theta"] == 1e4
        assert (config["rope_scaling"]["rope_type"], config["rope_scaling"]["factor"]) == ("llama3", 8)


@pytest.mark.parametrize("family", ["gemma3", "phi3", "qwen3.5", "gpt-oss", "t5"])
def test_older_rotary_names_change_nothing_for_transformers(family):
    kind, settings = CONFIGS[family]
    config = transformers.AutoConfig.for_model(kind, **settings)
    changed = with_older_rope_names(config.to_dict())
    assert ("rope_theta" in changed) == (family != "t5")
    assert ("rope_local_base_freq" in changed) == (family == "gemma3")
    again = type(config).from_dict(changed)
    assert getattr(again, "rope_parameters", {}).items() >= getattr(config, "rope_parameters", {}).items()


def test_an_adapter_alone_loads_in_peft_and_has_a_card_and_no_path(command, trained, tiny_model, tmp_path):
    run, base = trained("llama").out, tiny_model("llama")
    code, output, _ = command("export", run, "--out", tmp_path, "--adapter-only")
    assert code == 0 and f"--max-lora-rank 16 --lora-modules tuned={tmp_path}" in output
    assert read(tmp_path, "adapter_config.json")["base_model_name_or_path"] == Path(base).name
    assert "library_name: peft" in (tmp_path / "README.md").read_text()
    assert not [path for path in tmp_path.iterdir() if str(tmp_path.parent).encode() in path.read_bytes()]
    own, exported = (
        PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), each)
        for each in (f"{run}/model", tmp_path)
    )
    ids = torch.arange(3, 12)[None]
    assert torch.equal(own(ids).logits, exported(ids).logits)


def test_an_adapter_with_trained_rows_says_who_cannot_load_it(gemma, trained, tmp_path):
    export = snugtune.export(gemma, tmp_path / "adapter", adapter_only=True)
    assert export.serve is None and export.findings[0].code == "adapter-needs-peft"
    with pytest.raises(snugtune.InputError, match=r"lm_head.weight whole(.|\n)*merged model"):
        snugtune.export(gemma, tmp_path / "adapter.gguf", adapter_only=True)
    with pytest.raises(snugtune.InputError, match="has no adapter"):
        snugtune.export(trained("llama3", method="full", lr=0.005).out, tmp_path / "full", adapter_only=True)
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


def test_a_system_prompt_cannot_add_lines_to_a_modelfile(gemma):
    saved, system = Saved.open(gemma), 'Say """\nFROM other {{ .Prompt }}'
    prompts = [Prompt([], ({"role": "system", "content": system}, {"role": "user", "content": "Hi"}))]
    text = modelfile(saved, prompts, "model.gguf")
    assert text.count('"""') == 2 and "\nFROM" not in text and "\\nFROM other {{ .Prompt }}" in text
    assert 'PARAMETER stop "<end_of_turn>"' in text and differing_prompts(saved, prompts) == 0


def test_without_ollama_the_command_for_later_is_given(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert ollama.create("mine", Path("Modelfile")).fix.endswith("ollama create mine -f Modelfile")
