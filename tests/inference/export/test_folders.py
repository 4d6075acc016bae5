"""Exported folders hold what Ollama, vLLM and llama.cpp read, and adapters go alone."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from shipping import tickets, tiny_gemma
from tiny import CONFIGS

import snugtune
from snugtune.inference.export import ollama
from snugtune.inference.export.card import model_card
from snugtune.inference.export.files import MergedModel
from snugtune.inference.export.gguf.prompts import Prompt
from snugtune.inference.export.modelfile import differing_prompts, modelfile
from snugtune.inference.saved import Saved
from snugtune.inference.serving.loaded import deployment_of
from snugtune.models.weights.older_names import with_older_rope_names
from snugtune.spec.machine import Machine
from snugtune.spec.shipping import Export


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


def test_a_tokenizers_remote_code_is_not_named_in_the_export(run_copy, tmp_path):
    remote = {"auto_map": {"AutoTokenizer": [None, "tokenization.Own"]}}
    settings = read(run_copy / "model", "tokenizer_config.json") | remote
    (run_copy / "model" / "tokenizer_config.json").write_text(json.dumps(settings))
    assert "auto_map" in Saved.open(str(run_copy)).prompter.encoder.tokenizer.init_kwargs
    snugtune.export(run_copy, tmp_path / "out", adapter_only=True)
    assert "auto_map" not in read(tmp_path / "out", "tokenizer_config.json")


def test_an_adapter_is_compared_on_the_published_base_and_not_on_what_training_quantized(trained, tmp_path):
    saved = Saved.open(trained("llama").out)
    vars(saved)["usage"] = saved.usage.model_copy(update={"quantize": "nf4"})
    MergedModel(saved, None, deployment_of(saved, Machine()), with_adapter=False).write_weights(tmp_path)
    written, published = (load_file(Path(each, "model.safetensors")) for each in (tmp_path, saved.base_name))
    assert all(torch.equal(written[name], each) for name, each in published.items())


def with_job(run, **changes):
    saved = Saved.open(run)
    job = saved.request.job.model_copy(update=changes)
    return replace(saved, request=replace(saved.request, job=job))


def modelfile_after(run, systems, tmp_path):
    """As if the run had been trained on a row with each of these system prompts."""
    turns = tickets()[0]["messages"][1:]
    rows = ({"messages": [{"role": "system", "content": each}, *turns]} for each in systems)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return modelfile(with_job(run, data=str(tmp_path / "rows.jsonl")), "model.gguf")


def test_a_system_prompt_cannot_add_lines_to_a_modelfile(gemma, tmp_path):
    system = 'Say """\nFROM other {{ .Prompt }}'
    text = modelfile_after(gemma, [system], tmp_path)
    assert text.count('"""') == 2 and "\nFROM" not in text and "\\nFROM other {{ .Prompt }}" in text
    prompts = [Prompt([], ({"role": "system", "content": system}, {"role": "user", "content": "Hi"}))]
    assert 'PARAMETER stop "<end_of_turn>"' in text and differing_prompts(Saved.open(gemma), prompts) == 0


def test_characters_that_ollama_drops_from_a_modelfile_are_escaped(gemma, tmp_path):
    text = modelfile_after(gemma, ["Oui\u00a0! \u200d\U000e0067"], tmp_path)
    assert "Oui\\u00a0! \\u200d\\U000e0067" in text and "SYSTEM" not in text


def test_a_system_prompt_is_the_default_only_if_every_row_has_it(gemma, tmp_path):
    assert 'SYSTEM """For Ann."""' in modelfile_after(gemma, ["For Ann."] * 50, tmp_path)
    assert "For " not in modelfile_after(gemma, ["For Ann."] * 50 + ["For Bob."], tmp_path)


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"dora": True, "rslora": True}, ["objective | `sft`", "dora | `True`", "rslora | `True`"]),
        (
            {"objective": "dpo", "beta": 0.1, "preference_loss": "ipo", "adapter": "/secret/run/model"},
            ["objective | `dpo`", "beta | `0.1`", "preference_loss | `ipo`", "`an earlier adapter`"],
        ),
        ({"objective": "kto", "undesirable_weight": 2.0}, ["undesirable_weight | `2.0`"]),
        ({"objective": "grpo", "reward": "sql", "generations": 8}, ["reward | `sql`", "generations | `8`"]),
        ({"objective": "grpo", "reward": "/secret/secret.py:secret"}, ["reward | `a function of"]),
        ({"data": "C:\\Users\\secret\\rows.csv"}, ["data | `rows.csv`"]),
    ],
)
def test_the_card_has_the_objective_and_no_path(trained, settings, rows):
    export = Export(out="out", dtype="fp32", bytes=0, peak_bytes=0, findings=())
    card = model_card(with_job(trained("llama").out, **settings), export)
    assert [each for each in rows if each not in card] == [] and "secret" not in card


def test_vllm_gets_a_command_that_it_can_read_and_none_for_layers_with_scales_of_their_own(
    run_copy, tmp_path
):
    export = snugtune.export(run_copy, tmp_path / "lr=1,2", adapter_only=True)
    assert json.loads(shlex.split(export.serve)[-1]) == {"name": "tuned", "path": export.out}
    config = run_copy / "model" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"alpha_pattern": {"q_proj": 5}}))
    export = snugtune.export(run_copy, tmp_path / "uneven", adapter_only=True)
    assert export.serve is None and "scales of their own" in export.findings[0].message


def test_without_ollama_the_command_for_later_is_given(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert ollama.create("mine", Path("Modelfile")).fix.endswith("ollama create mine -f Modelfile")
