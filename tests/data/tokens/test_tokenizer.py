"""Tokenizers that cannot be used are refused with the flag that helps."""

import json

import pytest

from snugtune.data.tokenizer import load_tokenizer
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job


@pytest.mark.parametrize("model_type", ["t5", "mt5", "llama", "gpt2", "qwen2", "gemma2", "gpt_neox", "phi3"])
def test_a_model_folder_with_no_tokenizer(bench, tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(InputError, match=r"no tokenizer files(.|\n)*--tokenizer"):
        load_tokenizer(Job(model=str(tmp_path)))
    assert load_tokenizer(Job(model=str(tmp_path), tokenizer=bench.model()[0])).eos_token == "</s>"


def test_a_damaged_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="No tokenizer could be loaded"):
        load_tokenizer(Job(model=str(tmp_path)))


def test_a_tokenizer_larger_than_the_model(bench):
    with pytest.raises(InputError, match=r"only 100 rows(.|\n)*--tokenizer"):
        bench.prepare(bench.model(vocab_size=100), [("q", "a")])


def test_an_added_token_with_no_row_is_refused_only_if_the_data_uses_it(bench):
    tokenizer = bench.tokenizer()
    rows = len(tokenizer)
    tokenizer.add_tokens(["<image>"])
    model = bench.save(tokenizer, vocab_size=rows)
    assert bench.prepare(model, [("q", "a")]).report.examples == 1
    with pytest.raises(InputError, match="'<image>'"):
        bench.prepare(model, [("q <image>", "a")])


def test_truncation_and_padding_saved_in_a_tokenizer_are_not_applied(bench):
    tokenizer = bench.tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=64, pad_id=1, pad_token="</s>")
    assert bench.trained(bench.prepare(bench.save(tokenizer), [("q", "one two three")])) == [
        "one two three</s>"
    ]


def test_an_end_token_that_only_the_config_names(bench):
    tokenizer = bench.tokenizer()
    tokenizer.eos_token = tokenizer.pad_token = None
    folder, facts = bench.save(tokenizer, end_ids=(3,))
    assert bench.trained(bench.prepare((folder, facts), [("q", "a")])) == ["a<|stop|>"]
    with pytest.raises(InputError, match="no end token"):
        bench.prepare((folder, facts | {"end_ids": ()}), [("q", "a")])
