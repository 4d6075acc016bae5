"""Whatever the files hold, the doctor answers or refuses, and runs none of it."""

import ast
import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import snugtune
from snugtune.doctor.case import Anatomy
from snugtune.doctor.describing import names
from snugtune.doctor.python.library import Host
from snugtune.doctor.python.program import Code, follow
from snugtune.doctor.targets import reach
from snugtune.doctor.values import Options, Passage
from snugtune.spec.job import Job

TRAINER = "Trainer(model, TrainingArguments(max_steps=7)).train()\n"
SAMPLES = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).with_name("sound").glob("*.*"))]
reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])

CALLEES = [
    *(
        "TrainingArguments",
        "SFTConfig",
        "SFTTrainer",
        "Trainer",
        "LoraConfig",
        "BitsAndBytesConfig",
        "get_peft_model",
    ),
    *(
        "AutoModelForCausalLM.from_pretrained",
        "tokenizer",
        "tokenizer.add_special_tokens",
        "load_dataset",
        "DataLoader",
    ),
    *(
        "torch.optim.AdamW",
        "torch.autocast",
        "p.add_argument",
        "p.parse_args",
        "HfArgumentParser",
        "x.select",
        "x.to",
    ),
    *(
        "eval",
        "exec",
        "open",
        "__import__",
        "os.system",
        "getattr",
        "setattr",
        "dict",
        "int",
        "max",
        "round",
        "range",
    ),
    *(
        "x.update",
        "x.get",
        "x.format",
        "x.replace",
        "x.split",
        "x.append",
        "x.map",
        "f",
        "C",
        "os.getenv",
        "field",
    ),
]
KEYWORDS = [
    *names.TRAINING,
    *names.LOADING,
    *names.ADAPTING,
    *("device_map", "quantization_config", "peft_config", "args", "model", "deepspeed", "fsdp", "padding"),
    "truncation",
    *(
        "train_dataset",
        "default",
        "action",
        "type",
        "data_files",
        "split",
        "rope_scaling",
        "model_init_kwargs",
    ),
]
ATOMS = [
    "x",
    "y",
    "0",
    "-1",
    "2",
    "1e999",
    "0.5",
    "10**30",
    "None",
    "True",
    "'auto'",
    "'--x'",
    "''",
    "'{}'",
    "b'x'",
    "1j",
    "...",
]
ATOMS += [
    "torch.float16",
    "'zero_optimization'",
    "'stage'",
    "'fp16'",
    '\'print(open("ran", "w"))\'',
    "'ran'",
    "'w'",
]


def compound(inner):
    keywords = st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4).map(
        lambda each: [f"{k}={v}" for k, v in each.items()]
    )
    shapes = [
        "({}+{})",
        "({}*{})",
        "({}**{})",
        "({}%{})",
        "({}<{})",
        "({} in {})",
        "({} or {})",
        "[{},{}]",
        "({})[{}]",
    ]
    shapes += [
        "{{{}:{}}}",
        "(lambda x={}:{})",
        "[{} for x in {}]",
        "({} if y else {})",
        "f(*{},**{})",
        "({})[:{}]",
    ]
    return st.builds(str.format, st.sampled_from(shapes), inner, inner) | st.builds(
        lambda callee, positional, named: f"{callee}({','.join(positional + named)})",
        *(st.sampled_from(CALLEES), st.lists(inner, max_size=2), keywords),
    )


EXPRESSIONS = st.recursive(st.sampled_from(ATOMS), compound, max_leaves=8)
STATEMENTS = [
    "x={}",
    "y={}",
    "x+={}",
    "x.a={}",
    "x[y]={}",
    "x,y={}",
    "if {}:x=y",
    "for x in {}:y=x",
    "def f(x,y=1):return {}",
    "class C:a:int={}",
]
PROGRAMS = st.lists(st.builds(str.format, st.sampled_from(STATEMENTS), EXPRESSIONS), max_size=6).map(
    "\n".join
)


@pytest.fixture
def diagnose(tmp_path, monkeypatch):
    """In an empty folder, and with no model looked up."""
    monkeypatch.setattr("snugtune.doctor.diagnosis._Visit._price", lambda *_: snugtune.Diagnosis(findings=()))
    monkeypatch.chdir(tmp_path)

    def run(content, name="input.py"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode("utf-8", "replace"))
        try:
            return snugtune.diagnose(path, gpu="2xT4")
        finally:
            path.unlink()
            assert not list(tmp_path.iterdir())

    return run


@settings(reusing_fixtures, max_examples=40)
@given(PROGRAMS)
def test_no_program_crashes_the_reader_or_is_run(diagnose, program):
    assert diagnose(f"import os, torch\n{program}\nTrainer(x, y)").model_dump_json()


@settings(reusing_fixtures, max_examples=50)
@given(
    st.sampled_from(SAMPLES),
    st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 60), st.text("()[]{}'\"\\\n\t #$:=,!\x00é", max_size=3)),
        max_size=5,
    ),
    st.sampled_from([".py", ".sh", ".yaml", ".ipynb"]),
)
def test_damaged_scripts_are_read_or_refused(diagnose, text, edits, suffix):
    for share, length, insertion in edits:
        at = int(share * len(text))
        text = text[:at] + insertion + text[at + length :]
    with contextlib.suppress(snugtune.InputError):
        assert diagnose(text, f"input{suffix}").findings


@settings(reusing_fixtures, max_examples=30)
@given(st.binary(max_size=200) | st.text(max_size=200))
def test_noise_is_refused(diagnose, content):
    with pytest.raises(snugtune.InputError):
        diagnose(content)


NUMBERS = st.recursive(
    st.integers(1, 9).map(str),
    lambda inner: st.builds(
        "({}{}{})".format, inner, st.sampled_from(["+", "-", "*", "//", "%", "/", "<", " or "]), inner
    ),
    max_leaves=8,
)


@given(NUMBERS)
def test_arithmetic_agrees_with_python(text):
    code = Code(Passage("a.py", text), ast.parse(f"x = {text}").body)
    value = follow([code], Options(), Options(), Host()).variables["x"]
    with contextlib.suppress(ZeroDivisionError):
        assert value == eval(text)


def test_code_with_effects_has_none(diagnose):
    effects = (
        "open('ran', 'w')",
        "exec(\"open('ran', 'w')\")",
        "__import__('os').mkdir('ran')",
        "!touch ran",
        "X=$(touch ran) python a.py",
    )
    assert diagnose("\n".join([TRAINER, *effects])).findings


HOSTILE = {
    "brackets": "x = " + "[" * 100_000,
    "sums": "x = " + "1+" * 100_000 + "1",
    "attributes": "x" + ".a" * 100_000,
    "doubling": "x = 'ab'\ny = [1]\n" + "x += x\ny = [y, y]\n" * 200 + "y == y\nf'{y}'",
    "calls": "".join(f"def f{n}(): return [f{n + 1}() for _ in range(60)]\n" for n in range(20)) + "f0()",
    "open calls": "f(a=1,\n" * 2_000,
    "blocks": "".join(" " * n + "if x:\n" for n in range(600)) + "?",
    "shell": "A=ab\n" + "A=$A$A\n" * 200 + "?",
    "quotes": "'\\" * 100_000,
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_code_is_skipped_and_the_rest_is_read(diagnose, name):
    assert "global-batch" in {each.code for each in diagnose(TRAINER + HOSTILE[name]).findings}


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "[" * 10_000,
        "a: &a [*a, *a]",
        "a:\n" + "".join(f"  k{n + 1}: &k{n + 1} [{f'*k{n},' * 9 if n else 1}]\n" for n in range(30)),
        "a: !!python/object/apply:os.mkdir [ran]",
        "datasets: [3, {path: [1]}, {path: x, type: {prompt: {}}}]\ntrl: 3\nrl: [x]\nadapter: {}",
    ],
    ids=lambda text: text[:8],
)
def test_hostile_yaml_is_skipped_and_the_rest_is_read(diagnose, text):
    assert "global-batch" in {each.code for each in diagnose(f"{text}\nbase_model: x\n", "a.yaml").findings}


CONFIG_KEYS = sorted(
    {*KEYWORDS, *names.FLAGS, *(key for tool in names.TOOLS.values() for key in tool.get("keys", ()))}
    - {"model", "model_id", "model_name", "base_model", "model_name_or_path"}
    | {"datasets", "test_datasets", "path", "columns", "prompt", "dataset", "dataset_config", "loss_weights"}
    | {"adapter", "finetuning_type", "batch_size", "trl", "fsdp_config", "quantization_bit", "plugins"}
)
WORDS = st.sampled_from(
    [None, True, False, 0, -1, 1.5, 4, 1e30, "", "auto", "grpo", "dpo", "sft", "lora", "a,b"]
)
VALUES = st.recursive(
    WORDS,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(CONFIG_KEYS), inner, max_size=3)
    ),
    max_leaves=4,
)


@pytest.mark.slow
@settings(reusing_fixtures, max_examples=400, deadline=None)
@given(
    st.sampled_from(["base_model:", "template: x\nmodel_name_or_path:", "model_name_or_path:"]),
    st.dictionaries(st.sampled_from(CONFIG_KEYS), VALUES, min_size=1, max_size=25),
)
def test_any_config_gives_a_valid_job_or_a_message(emit, write, start, config):
    with contextlib.suppress(snugtune.InputError):
        _, job = emit(write(f"{start} ./none/llama\n{yaml.safe_dump(config)}", "config.yaml"))
        assert Job(**job).model == "./none/llama"


def test_a_pattern_that_never_ends_is_given_up(monkeypatch):
    monkeypatch.setattr("snugtune.doctor.targets._PATTERN_SECONDS", 0.01)
    layers = ("a" * 60 + ".q",)
    anatomy = Anatomy(None, "fp32", 1, False, layers, layers, ())
    assert reach("(a|aa)+(?<=x)\\.q", anatomy).targets is None
    assert reach(".*q", anatomy).targets == ("q",)


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        ("print('hello')\n", "a.py", "Nothing in"),
        ("", "a.py", "is empty"),
        (b"\x00\x01\x02\x03" * 99, "model.bin", "binary"),
        ("x = 1\n" * 100_000, "a.py", "512 KiB"),
        ('{"cells": [', "a.ipynb", "not a valid notebook"),
        ('{"cells": ' + "[" * 100_000, "a.ipynb", "not a valid notebook"),
        (json.dumps({"cells": 3}), "a.ipynb", "no list of cells"),
        (None, "missing.py", "cannot be read"),
        (None, ".", "a folder"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_file_gets_a_message_and_code_2(command, tmp_path, content, name, words):
    if content is not None:
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    code, out, err = command("doctor", tmp_path / name, "--json")
    assert (code, out) == (2, "") and words in err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--gpu", "A101"], "catalogue"),
        (["--processes", "0"], "--processes"),
        (["--ram", "64"], "no unit"),
        (["--model", "./no/such/folder"], "neither a folder"),
        (["--emit", "job.txt"], ".yaml"),
        (["--emit", "job.yaml"], "--model"),
    ],
)
def test_a_bad_flag_gets_a_message_and_code_2(command, write, flags, words):
    code, _, err = command("doctor", write(TRAINER), *flags)
    assert code == 2 and words in err


def test_a_log_is_shown_as_text_and_an_error_gives_code_1(command, write):
    code, out, _ = command("doctor", write("[red]CUDA out of memory\x1b]0;title\x07", "run.log"))
    assert code == 1 and "[red]CUDA" in out and "\x1b" not in out


def test_rules_that_need_no_model_import_no_torch(write):
    files = [str(write(TRAINER)), str(write("Killed", "run.log"))]
    program = (
        f"import sys, snugtune; print(snugtune.diagnose(*{files}, gpu='T4').findings[0].code, "
        "'torch' in sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
        == "host-ram False\n"
    )
