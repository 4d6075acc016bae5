"""Answers follow the model's own generation config, and nothing but their own prompt."""

import json
import shutil

import pytest
import transformers
from spoiling import change_json
from tiny import auto_class, save_tiny_model, slow

import snugtune

PROMPTS = ["Hello", "Count from 31.", "a"]
LIMIT = 12


def stock_ids(folder, prompt, is_chat=False, **options):
    config, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.AutoConfig, transformers.AutoTokenizer)
    )
    turns = [{"role": "user", "content": prompt}]
    inputs = (
        tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        if is_chat
        else tokenizer(prompt, return_tensors="pt")
    )
    output = auto_class(config).from_pretrained(folder).generate(**inputs, max_new_tokens=LIMIT, **options)
    return output[0, 1 if config.is_encoder_decoder else inputs["input_ids"].shape[1] :].tolist()


def stock_texts(folder, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    answers = (stock_ids(folder, prompt, **options) for prompt in PROMPTS)
    return [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in answers]


def texts(model, prompts=PROMPTS, **options):
    return [
        each.strip()
        for each in snugtune.generate(model, prompts, **{"max_new_tokens": LIMIT} | options).texts
    ]


def read(folder):
    return json.loads((folder / "generation_config.json").read_text())


@pytest.fixture
def readable(tmp_path):
    """A tiny model that has only ASCII to write, so that texts differ wherever tokens do."""

    def save(family, **changes):
        save_tiny_model(family, tmp_path / "model", **changes)
        change_json(tmp_path / "model/generation_config.json", suppress_tokens=[0, 2, *range(97, 320)])
        return tmp_path / "model"

    return save


@pytest.mark.parametrize("family", ["flan-t5", "opt", slow("llama"), slow("bart")])
def test_each_setting_acts_as_in_transformers(readable, family):
    changes = {"opt": {"init_std": 0.5}, "bart": {"init_std": 0.5, "forced_eos_token_id": 1}}
    folder = readable(family, **changes.get(family, {}))
    own, plain, ids = read(folder), stock_texts(folder), stock_ids(folder, PROMPTS[0])
    assert texts(folder) == plain
    settings = [
        {"suppress_tokens": [*own["suppress_tokens"], ids[1]]},
        {"begin_suppress_tokens": ids[:1]},
        {"eos_token_id": [1, ids[3]]},
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"bad_words_ids": [ids[1:3]]},
        {"forced_bos_token_id": 50},
    ]
    for setting in settings:
        (folder / "generation_config.json").write_text(json.dumps(own | setting))
        assert texts(folder) == stock_texts(folder) != plain, setting
    change_json(folder / "generation_config.json", repetition_penalty=1.5, length_penalty=2.0)
    assert texts(folder, beams=3) == stock_texts(folder, num_beams=3)
    assert texts(folder, repetition_penalty=1) == stock_texts(folder, repetition_penalty=1.0)


@pytest.mark.parametrize("method", ["lora", slow("full")])
def test_a_run_and_its_export_carry_the_config_and_evaluation_stays_greedy(
    readable, pairs_file, tmp_path, method
):
    base, merged = readable("llama"), tmp_path / "merged"
    sampling = {"do_sample": True, "temperature": 5.0, "top_k": 40}
    change_json(base / "generation_config.json", repetition_penalty=1.7, eos_token_id=[1, 90], **sampling)
    published = {key: value for key, value in read(base).items() if not key.startswith("_")}
    job = {"method": method, "max_steps": 2, "out": tmp_path / "run", "answers": 0}
    run = snugtune.train(base, pairs_file, **job).out
    snugtune.export(run, merged)
    for folder in (tmp_path / "run/model", merged):
        assert read(folder).items() >= published.items()
    expected = stock_texts(merged, is_chat=True, do_sample=False)
    assert texts(run) == texts(merged) == expected
    rows = [{"prompt": prompt, "completion": "?"} for prompt in PROMPTS]
    assert [
        each.tuned.strip() for each in snugtune.evaluate(run, rows, max_new_tokens=LIMIT).samples
    ] == expected


def test_a_fault_in_the_config_is_found_before_training(command, tiny_model, pairs_file, tmp_path):
    base = shutil.copytree(tiny_model("llama"), tmp_path / "base")
    change_json(base / "generation_config.json", repetition_penalty=-2.0)
    for arguments in (["train", base, pairs_file, "--out", tmp_path / "run"], ["generate", base, "Hello"]):
        code, _, errors = command(*arguments)
        assert code == 2 and "generation_config.json is not valid" in errors
    assert not (tmp_path / "run").exists()


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"max_position_embeddings": 64}),
        ("opt", {"max_position_embeddings": 64, "init_std": 0.5}),
        (
            "phi3",
            {"original_max_position_embeddings": 32, "rope_parameters": LONGROPE, "sliding_window": None},
        ),
        ("llama", {"max_position_embeddings": 32, "rope_parameters": DYNAMIC}),
    ],
    ids=["learned", "learned on the stock path", "longrope", "dynamic"],
)
@pytest.mark.parametrize("decoding", [{}, slow({"beams": 2}), slow({"temperature": 1.0, "seed": 3})], ids=str)
def test_an_answer_does_not_depend_on_its_neighbours(readable, family, changes, decoding):
    folder, prompts = readable(family, **changes), ["Hello", "word " * 12, "Count from 31."]
    alone = [texts(folder, [prompt], **decoding)[0] for prompt in prompts]
    assert texts(folder, prompts, **decoding) == alone and len(alone[0]) > 4


@pytest.mark.slow
def test_training_further_on_short_answers_keeps_room_for_the_earlier_ones(tiny_model, tmp_path):
    model, limits = tiny_model("llama"), []
    for name, answer in {"long": "one two three " * 10, "short": "yes"}.items():
        rows = [{"prompt": "Count.", "completion": answer}]
        model = snugtune.train(model, rows, max_steps=1, eval=False, out=tmp_path / name).out
        limits.append(transformers.GenerationConfig.from_pretrained(f"{model}/model").max_new_tokens)
    assert limits[1] == limits[0] > 30
