"""`snugtune.load` and `snugtune.load_stock`."""

import subprocess
import sys
import threading
import time

import peft
import pytest
import torch
from tiny import save_tiny_model, slow

import snugtune
from snugtune.api.generation import Conversation
from snugtune.inference.generation import search
from snugtune.inference.serving.loaded import PlannedModel


@pytest.fixture(scope="module")
def model(chat_run):
    with snugtune.load(chat_run) as loaded:
        yield loaded


def calls_of(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
    return calls


def test_it_answers_as_generate_does_and_is_loaded_again_only_when_it_must_be(chat_run, model, monkeypatch):
    prompts, sampling = [f"{n}?" for n in range(60)], {"temperature": 2.0, "seed": 1, "max_new_tokens": 30}
    greedy, sampled = snugtune.generate(chat_run, prompts), snugtune.generate(chat_run, "7?", **sampling)
    loads = calls_of(monkeypatch, PlannedModel, "load")
    assert model.generate("7?", **sampling).text == sampled.text != greedy.texts[7]
    assert model.generate(prompts).texts == greedy.texts and not loads
    model.generate("long " * 200)
    assert model.generate("7?").text == greedy.texts[7] and len(loads) == 1
    # An evaluation plans for all the memory, so the model gives way to it.
    snugtune.evaluate(model, answers=0)
    assert model.generate("7?").text == greedy.texts[7] and len(loads) == 3


def test_a_chat_remembers_and_a_list_of_messages_starts_it_anew(model, monkeypatch):
    asked = calls_of(monkeypatch, Conversation, "answer")
    first = model.chat("1?", system="Be brief.")
    model.chat("2?")
    assert [each["content"] for each in asked[1][1][0]] == ["Be brief.", "1?", first.text, "2?"]
    messages = [{"role": "user", "content": "3?"}]
    assert model.chat(messages).text == model.generate(messages).text == model.generate("3?").text
    assert len(model.history) == 2 and len(messages) == 1


def test_a_stream_comes_in_pieces_stops_when_it_is_left_and_passes_errors_on(model, monkeypatch):
    pieces = list(model.stream("4?"))
    assert len(pieces) > 2 and "".join(pieces) == model.generate("4?").text
    with pytest.raises(snugtune.InputError, match="NUL"):
        list(model.stream("\0"))

    steps = []

    def endless(*_):
        steps.append(1)
        # The model's thread may not run far ahead of this one.
        time.sleep(0.01)
        return model_says

    model_says = model._conversation.saved.prompter.answer_ids("a")[:1]
    monkeypatch.setattr(search, "next_tokens", endless)
    for _ in model.stream("4?", max_new_tokens=400):
        break
    assert len(steps) < 200 and not any("stream" in each.name for each in threading.enumerate())


def test_a_setting_of_loading_is_refused_in_a_call(model):
    with pytest.raises(snugtune.InputError, match=r"Give it to snugtune\.load"):
        model.generate("1?", quantize="nf4")
    with pytest.raises(snugtune.InputError, match="called beams"):
        model.generate("1?", num_beams=2)


@pytest.mark.slow
def test_a_program_that_never_closes_its_model_still_ends(chat_run):
    program = f"import snugtune; m = snugtune.load({chat_run.out!r}); s = m.stream('1?'); next(s)"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)


def stock_answer(run, prompt):
    stock, tokenizer = snugtune.load_stock(run)
    if stock.config.is_encoder_decoder:
        inputs, start = tokenizer(prompt, return_tensors="pt"), 0
    else:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        start = inputs["input_ids"].shape[1]
    return stock, tokenizer.decode(stock.generate(**inputs)[0, start:], skip_special_tokens=True).strip()


def test_the_stock_object_is_pefts_and_gives_the_same_answer(chat_run, model):
    stock, answer = stock_answer(chat_run, "5?")
    assert type(stock) is peft.PeftModelForCausalLM and answer == model.generate("5?").text.strip() != ""
    assert snugtune.load_stock(chat_run, dtype=torch.bfloat16)[0].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        slow("flan-t5", {}),
        slow("llama", {"method": "full"}),
        slow("llama", {"rope_scaling": 4}),
        slow("llama", {"quantize": "nf4"}),
        slow("llama", {"quantize": "int8"}),
    ],
)
def test_the_stock_object_of_other_runs(pairs_file, tmp_path, family, settings):
    # bitsandbytes' own CPU kernel needs widths that are multiples of 64.
    widths = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16} if "quantize" in settings else {}
    base = save_tiny_model(family, tmp_path / "base", **widths)
    run = snugtune.train(
        base, pairs_file, max_steps=20, lr=0.01, eval=False, out=tmp_path / "run", **settings
    )
    stock, answer = stock_answer(run, "Count from 3.")
    assert answer == snugtune.generate(run, "Count from 3.").text.strip() != ""
    assert isinstance(stock, peft.PeftModel) == ("method" not in settings)
    assert getattr(stock, "is_quantized", False) == ("quantize" in settings)
    assert ("'factor': 4" in str(stock.config.to_dict())) == ("rope_scaling" in settings)
