"""What a run keeps of its data's format: languages, template arguments, the date and the limits."""

import datetime
import json
import shutil
import string
from types import SimpleNamespace

import pytest
import transformers
import yaml
from published_templates import with_template

import snugtune
from snugtune.data import prepare

SIZES = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
}
PAIRS = [{"translation": {"en": f"a {letter}", "ro": f"{letter} b"}} for letter in "cdefghijklmn"]
QUICK = {"max_steps": 2, "set": {"dtype": "fp32"}}


def multilingual(kind, folder):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    if kind == "Nllb":
        tokenizer = transformers.NllbTokenizer(vocab={piece: row for row, piece in enumerate(pieces)})
    else:
        tokenizer = getattr(transformers, f"{kind}Tokenizer")(vocab=[(piece, -1.0) for piece in pieces])
    config = transformers.M2M100Config if kind == "Nllb" else transformers.MBartConfig
    transformers.AutoModelForSeq2SeqLM.from_config(
        config(vocab_size=len(tokenizer) + 8, **SIZES)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "source", "target", "setting"),
    [
        ("MBart50", "en_XX a c</s>", "ro_RO c b</s>", "forced_bos_token_id"),
        ("MBart", "a c</s>en_XX", "c b</s>ro_RO", "decoder_start_token_id"),
        ("Nllb", "eng_Latn a c</s>", "ron_Latn c b</s>", "forced_bos_token_id"),
    ],
)
@pytest.mark.slow
def test_languages_come_from_the_data_and_stay_in_the_export(tmp_path, kind, source, target, setting):
    model = multilingual(kind, tmp_path / "model")
    # The brace is unknown to the tokenizer, which invites a repair.
    rows = [*PAIRS, {"translation": {"en": "{", "ro": "{"}}]
    [shown] = snugtune.inspect_data(model, rows, show=1).shown
    assert (shown.context, shown.trained) == (source, target)

    snugtune.export(snugtune.train(model, rows, out=tmp_path / "run", **QUICK).out, tmp_path / "merged")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "merged")
    inputs = tokenizer("a c", text_target="c b", return_tensors="pt")
    assert tokenizer.batch_decode([inputs["input_ids"][0], inputs["labels"][0]]) == [source, target]
    language = tokenizer.convert_tokens_to_ids(tokenizer.tgt_lang)
    assert getattr(stock.generation_config, setting) == language
    assert language in stock.generate(inputs["input_ids"])[0, :2]


def test_languages_are_taken_from_flags_and_never_guessed(tmp_path, tiny_model):
    model, rows = multilingual("MBart50", tmp_path), [{"source": "a", "target": "b"}] * 2
    with pytest.raises(snugtune.InputError, match="--source-lang en --target-lang ro"):
        snugtune.inspect_data(model, rows)
    with pytest.raises(snugtune.InputError, match="no token for the language 'xx'"):
        snugtune.inspect_data(model, rows, source_lang="en", target_lang="xx")
    assert (
        snugtune.inspect_data(model, rows, source_lang="French", target_lang="de_DE", show=1).shown[0].trained
        == "de_DE b</s>"
    )
    assert snugtune.inspect_data(model, PAIRS, source_lang="ro", show=1).shown[0].trained == "en_XX a c</s>"
    [shown] = snugtune.inspect_data(tiny_model("llama"), PAIRS, target_lang="en", show=1).shown
    assert "translate Romanian to English: c b" in shown.context


def templated(tiny_model, folder, name):
    shutil.copytree(tiny_model("llama"), folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with_template(tokenizer, name, adds_tokens=False).save_pretrained(folder)
    return folder


def test_a_run_resumes_on_the_next_day_with_its_arguments(
    tiny_model, tmp_path, pairs_file, command, monkeypatch
):
    model, run = templated(tiny_model, tmp_path / "model", "llama3_2"), tmp_path / "run"
    given = ("train", model, pairs_file, "--out", run, "--max-steps", 2, "--no-eval", "--json")
    given += ("--template-arg", "tools_in_user_message=false", "--rope-scaling", 4)
    code, output, errors = command(*given)
    assert code == 0, errors
    job = yaml.safe_load((run / "job.yaml").read_text())
    assert job["template_arg"] == {"tools_in_user_message": False}

    tomorrow = datetime.date.fromisoformat(job["template_date"]) + datetime.timedelta(1)
    monkeypatch.setattr(prepare, "datetime", SimpleNamespace(date=SimpleNamespace(today=lambda: tomorrow)))
    code, again, errors = command(*given, "--resume")
    assert code == 0, errors
    assert json.loads(again)["losses"] == json.loads(output)["losses"]


@pytest.mark.slow
def test_a_perfect_answer_scores_under_a_template_that_opens_reasoning(tiny_model, tmp_path):
    model = templated(tiny_model, tmp_path / "model", "deepseek_r1_distill")
    rows = [{"prompt": "Deep?", "completion": "<think>\nEbb.\n</think>\n\nNo."}] * 4
    options = QUICK | {"method": "full", "lr": 0.01, "max_steps": 100, "keep_best": False}
    result = snugtune.train(model, rows, eval_data=rows, out=tmp_path / "run", **options)
    answer = snugtune.generate(result.out, "Deep?")
    assert (result.eval.tuned.exact_match, answer.text, answer.reasoning) == (1, "No.", ("Ebb.",))


def test_a_run_that_cut_its_rows_goes_on_cutting_them(tiny_model, tmp_path, pairs_file):
    options = QUICK | {"out": tmp_path / "run", "eval": False}
    longest = snugtune.inspect_data(tiny_model("llama"), pairs_file).histogram[-1].longest
    first = snugtune.train(tiny_model("llama"), pairs_file, max_length=longest - 3, **options)
    assert "truncated" in [finding.code for finding in first.findings]
    assert snugtune.train(tiny_model("llama"), pairs_file, resume=True, **options).tokens == first.tokens


@pytest.mark.slow
def test_a_row_that_no_setup_holds_is_left_out_of_the_plan(tmp_path, tiny_model):
    shutil.copytree(tiny_model("llama"), tmp_path / "model")
    sizes = {
        "hidden_size": 4096,
        "num_hidden_layers": 2,
        "intermediate_size": 8192,
        "max_position_embeddings": 2**20,
    }
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path / "model")
    rows = [
        {"prompt": f"Count {n}.", "completion": "7 8 " * count}
        for n, count in enumerate([5] * 5 + [900, 50_000])
    ]
    plan = snugtune.plan(tmp_path / "model", rows, gpu="RTX4060-Laptop", memory="3GiB")
    [finding] = [each for each in plan.findings if each.code == "too-long"]
    assert plan.fits and 1800 < plan.max_length < 4000 and finding.line == 7
