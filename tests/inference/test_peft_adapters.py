"""Adapters that PEFT wrote, against PEFT's own logits."""

import shutil

import peft
import pytest
import torch
import transformers
from spoiling import change_json
from tiny import auto_class, slow

import snugtune

IDS = torch.arange(5, 29)[None]
ROWS = [{"text": f"Page {n} of {n * n}."} for n in range(9)]
PATTERNS = {
    "target_modules": ["q_proj", "v_proj", "down_proj"],
    "rank_pattern": {"v_proj": 2, r"layers\.1\.mlp\.down_proj": 7},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 3, "down_proj": 20},
}
SOUND = {
    "plain": ("gpt2", {}),
    "patterns": ("llama", PATTERNS),
    "rslora": ("llama", PATTERNS | {"use_rslora": True}),
    "dora": ("llama", PATTERNS | {"use_dora": True}),
    "transposed dora": ("gpt2", {"use_dora": True}),
    "some layers": ("llama", {"layers_to_transform": [0, 2]}),
    "first layer": ("llama", {"layers_to_transform": 0}),
    "expression": ("llama", {"target_modules": r".*\.[01]\.mlp\.\w+_proj", "exclude_modules": ["up_proj"]}),
    "all linear": ("llama", {"target_modules": "all-linear", "init_lora_weights": "gaussian"}),
    "saved modules": ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]}),
    "saved tied head": ("llama3", {"modules_to_save": ["lm_head"]}),
    "saved tied pair": ("llama3", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "stock path": ("opt", {"modules_to_save": ["lm_head", "fc2"], "rank_pattern": {"q_proj": 2}}),
    "encoder-decoder": ("flan-t5", {"modules_to_save": ["lm_head"], "alpha_pattern": {"v": 1}}),
    "tied encoder-decoder": ("t5", {"modules_to_save": ["lm_head"]}),
}
REFUSED = {
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    'bias="all"': {"bias": "all"},
    "layer_replication": {"layer_replication": [(0, 2), (1, 3)]},
    "trainable_token_indices": {"trainable_token_indices": [0]},
    "embed_tokens": {"target_modules": ["q_proj", "embed_tokens"]},
}


def load(folder):
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)


def make_adapter(base, folder, **settings):
    """Gives it as PEFT loads it again. All that it trains has moved, so nothing can be left out unseen."""
    model = load(base)
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, task_type=task, **settings))
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(load(base), folder)


@torch.no_grad()
def logits(model):
    return model(
        input_ids=IDS, **{"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    ).logits


def assert_same_logits(model, reference):
    torch.testing.assert_close(logits(model), logits(reference), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", SOUND)
def test_it_answers_and_exports_as_in_peft(tiny_model, tmp_path, kind):
    (family, settings), folder = SOUND[kind], tmp_path / "adapter"
    reference = make_adapter(tiny_model(family), folder, **settings)
    assert (logits(reference) - logits(load(tiny_model(family)))).abs().max() > 0.05
    snugtune.export(folder, tmp_path / "merged")
    assert_same_logits(load(tmp_path / "merged"), reference)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model(family))
    inputs = tokenizer("Hello", return_tensors="pt")
    start = 1 if reference.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    expected = tokenizer.decode(
        reference.generate(**inputs, max_new_tokens=8)[0, start:], skip_special_tokens=True
    )
    assert snugtune.generate(folder, "Hello", max_new_tokens=8).text.strip() == expected.strip()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["rslora", *(slow(kind) for kind in SOUND if kind != "rslora")])
def test_it_is_evaluated_and_trained_on_from_where_it_was(tiny_model, pairs_file, tmp_path, kind):
    (family, settings), folder = SOUND[kind], tmp_path / "adapter"
    reference = make_adapter(tiny_model(family), folder, **settings)
    before = sorted(folder.iterdir())
    job = {"max_steps": 2, "answers": 0, "set": {"dtype": "fp32"}}
    still = snugtune.train(folder, pairs_file, lr=0, out=tmp_path / "still", **job)
    assert_same_logits(
        peft.PeftModel.from_pretrained(load(tiny_model(family)), f"{still.out}/model"), reference
    )

    moved = snugtune.train(
        tiny_model(family), pairs_file, adapter=folder, lr=0.01, out=tmp_path / "moved", **job
    )
    assert moved.losses[0] == pytest.approx(still.losses[0]) and moved.losses[1] != still.losses[1]
    snugtune.export(moved.out, tmp_path / "merged")
    in_peft = peft.PeftModel.from_pretrained(load(tiny_model(family)), f"{moved.out}/model")
    assert_same_logits(load(tmp_path / "merged"), in_peft)

    new = [{"prompt": f"Count to {n}.", "completion": "1 2 3"} for n in range(8)]
    before_training, after = (snugtune.evaluate(each, new, answers=0) for each in (folder, still.out))
    assert (after.base.loss, after.tuned.loss) == pytest.approx(
        (before_training.base.loss, before_training.tuned.loss)
    )
    assert "trained-rows-unknown" in [each.code for each in before_training.findings]
    assert sorted(folder.iterdir()) == before


def test_its_loss_is_pefts(tiny_model, tmp_path):
    reference = make_adapter(tiny_model("llama"), tmp_path, modules_to_save=["lm_head"], **PATTERNS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model("llama"))
    rows = [torch.tensor([[*tokenizer.encode(row["text"]), tokenizer.eos_token_id]]) for row in ROWS]

    @torch.no_grad()
    def loss(model):
        total = sum(model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
        return total / sum(ids.numel() - 1 for ids in rows)

    scores = snugtune.evaluate(tmp_path, ROWS)
    assert scores.tuned.loss == pytest.approx(loss(reference), rel=1e-5)
    assert scores.base.loss == pytest.approx(loss(load(tiny_model("llama"))), rel=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("setting", [*REFUSED, "a_later_setting"])
def test_a_setting_that_is_not_reproduced_is_named(command, tiny_model, pairs_file, tmp_path, setting):
    folder, out = tmp_path / "adapter", ("--out", tmp_path / "new")
    make_adapter(tiny_model("llama"), folder, **REFUSED.get(setting, {}))
    if setting not in REFUSED:
        change_json(folder / "adapter_config.json", **{setting: True})
    for name, *rest in (
        ["generate", "Hello"],
        ["eval", pairs_file],
        ["export", *out],
        ["train", pairs_file, *out],
    ):
        code, output, errors = command(name, folder, *rest)
        assert (code, output) == (2, "") and setting in errors and "does not reproduce" in errors


def test_a_base_that_has_moved_can_be_named(command, tiny_model, pairs_file, tmp_path):
    folder, base = tmp_path / "adapter", shutil.copytree(tiny_model("llama"), tmp_path / "base")
    make_adapter(base, folder)
    moved = base.rename(tmp_path / "moved")
    code, _, errors = command("generate", folder, "Hello")
    assert code == 2 and "is missing" in errors and "base_model_name_or_path" in errors
    assert snugtune.train(
        moved, pairs_file, adapter=folder, max_steps=1, answers=0, out=tmp_path / "run"
    ).eval
