"""Estimates of scripts as they are written, the rules that rest on them, and the job that is emitted."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from tiny import assert_same, loss_and_gradients, make_corpus, make_step

import snugtune
from snugtune.ops import tiled_loss
from snugtune.planner.defaults import with_model_defaults
from snugtune.spec.setup import Setup

SOUND = sorted(Path(__file__).with_name("sound").glob("*.*"))
# From the people who had these problems. Each script starts with its command.
CASES = {
    "slow_sql.py": {
        *("needless-quantization", "needless-checkpointing", "small-micro-batch", "t5-fp16", "mixed-dtypes"),
        *("wrong-task-type", "unmatched-target", "high-learning-rate", "lossy-tokenizer"),
    },
    "ul2_v100.py": {"int8-unsupported", "device-map-with-data-parallel", "out-of-memory", "t5-fp16"},
    "llama_8k_p40.py": {"out-of-memory", "quadratic-attention", "beyond-model-length", "idle-gpus"},
    "laptop_spill.py": {"vram-spill"},
    "t5_11b_offload.py": {"host-ram", "t5-fp16", "eval-memory", "short-trial"},
}


def by_code(diagnosis):
    return {each.code: each for each in reversed(diagnosis.findings)}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_real_cases(command, shared, no_plan, monkeypatch, tmp_path, name):
    from snugtune.models.source import ModelSource
    from snugtune.spec.request import Request

    # Pricing cures takes most of the time, and a tiny model tests it.
    monkeypatch.setattr("snugtune.doctor.pricing.memory_rules._cure", lambda replay: "")
    monkeypatch.chdir(shared / "cases")
    arguments = shlex.split(Path(name).read_text().partition("\n")[0].removeprefix("#"))
    result = json.loads(command(*arguments, "--json", "--emit", tmp_path / "job.yaml")[1])
    if "--tokenizer" in arguments and any(
        "data was not read" in each["message"] for each in result["findings"]
    ):
        pytest.skip("the tokenizer cannot be downloaded")
    assert CASES[name] <= {each["code"] for each in result["findings"]}
    job = Request.of(tmp_path / "job.yaml", {}).job
    assert with_model_defaults(job, ModelSource.open(job)).method == ("full" if "11b" in name else "lora")
    if name == "slow_sql.py":
        assert 3600 / 2 < result["estimate"]["seconds"] < 7200 * 2
    if name == "t5_11b_offload.py":
        assert result["estimate"]["host_ram_bytes"] == pytest.approx(234e9, rel=0.15)


@pytest.mark.parametrize("path", SOUND, ids=lambda path: path.name)
@pytest.mark.slow
def test_a_sound_script_gets_no_error_and_no_warning(shared, no_plan, monkeypatch, path):
    # A few layers, extrapolated, are enough here.
    monkeypatch.setattr("snugtune.doctor.pricing.replay._DOUBT", 0)
    gpu, model = re.search(r"--gpu (\S+) --model ([\w.-]+)", path.read_text(encoding="utf-8")).groups()
    diagnosis = snugtune.diagnose(path, gpu=gpu, model=shared / "models" / model)
    assert [each.message for each in diagnosis.findings if each.severity != "note"] == []
    assert diagnosis.estimate.fits


SCRIPT = """
    model = AutoModelForCausalLM.from_pretrained({folder!r}, {loading})
    adapter = LoraConfig(r=4, target_modules=["q_proj", "w9", "lm_head"])
    arguments = SFTConfig(max_length=4096, gradient_checkpointing=False, {arguments})
    SFTTrainer(model, arguments, peft_config=adapter).train()
    """


@pytest.mark.slow
def test_the_emitted_job_has_the_recipe_and_plans(command, write, tiny_model, pairs_file, tmp_path):
    arguments = "use_cpu=True, bf16=False, per_device_train_batch_size=2, gradient_accumulation_steps=4, warmup_steps=3"
    script = write(SCRIPT.format(folder=tiny_model("llama"), loading="", arguments=arguments))
    flags = "--data", pairs_file, "--max-length", 64, "--emit", tmp_path / "job.yaml"
    code, out, _ = command("doctor", script, *flags)
    assert code == 0 and "As written" in out and "With snugtune" in out
    assert f"{script}:2: warning: No layer of this model is called w9." in out
    job = yaml.safe_load(text := (tmp_path / "job.yaml").read_text())
    expected = {
        "batch_size": 8,
        "lr": 2e-5,
        "epochs": 3,
        "warmup": 0.2,
        "rank": 4,
        "targets": ["q_proj"],
        "max_length": 64,
    }
    assert {key: job[key] for key in expected} == expected
    assert snugtune.plan(tmp_path / "job.yaml", eval=False).steps == 15

    code, _, err = command("doctor", script, *flags)
    assert code == 2 and "overwrite" in err and (tmp_path / "job.yaml").read_text() == text


@pytest.mark.slow
def test_quadratic_attention_fills_a_card_and_spills_on_windows(write, tiny_model, no_plan):
    def diagnose(arguments, **machine):
        script = write(SCRIPT.format(folder=tiny_model("llama"), loading="", arguments=arguments))
        return snugtune.diagnose(script, gpu="T4", **machine)

    one = "fp16=True, per_device_train_batch_size=1"
    # Grouped queries on an unpadded batch have no fused kernel on this card, and on a padded one they have.
    unpadded, padded = diagnose(one, memory="1500MiB"), diagnose(one.replace("=1", "=2"), memory="1500MiB")
    assert (unpadded.estimate.setup.attention, padded.estimate.setup.attention) == ("math", "efficient")
    # Three layers of four heads keep their scores in fp32.
    assert unpadded.estimate.memory["activations"] > 3 * 4 * 4 * 4096**2
    found = by_code(unpadded)
    assert [
        found[code].severity for code in ("out-of-memory", "quadratic-attention", "beyond-model-length")
    ] == [*("error", "warning", "warning")]
    assert "activations" in found["out-of-memory"].message
    assert "gradient_checkpointing=True" in found["out-of-memory"].fix
    assert padded.estimate.fits and not by_code(padded).keys() & {"out-of-memory", "quadratic-attention"}
    nearly = f"{0.9 * unpadded.estimate.peak_bytes:.0f}B"
    assert by_code(diagnose(one, memory=nearly, os="windows")).keys() & {"vram-spill", "out-of-memory"} == {
        "vram-spill"
    }


@pytest.mark.slow
def test_a_cure_that_needs_a_missing_package_is_left_out(write, tiny_model, no_plan, monkeypatch):
    def lacking(purpose):
        raise snugtune.InputError(f"{purpose} needs the bitsandbytes package.")

    monkeypatch.setattr("snugtune.ops.formats.bitsandbytes", lacking)
    monkeypatch.setattr(
        "snugtune.doctor.pricing.memory_rules._remedies",
        lambda _: [("load_in_4bit=True", {"four_bit": True})],
    )
    script = write(SCRIPT.format(folder=tiny_model("llama"), loading="", arguments=""))
    diagnosis = snugtune.diagnose(script, gpu="A100-40GB", memory="100MiB", max_length=16)
    assert not diagnosis.estimate.fits and "4bit" not in by_code(diagnosis)["out-of-memory"].fix


@pytest.mark.slow
def test_quantization_is_no_cure_without_an_adapter(write, tiny_model, no_plan, monkeypatch):
    remedy = "load_in_4bit=True", {"four_bit": True}
    monkeypatch.setattr("snugtune.doctor.pricing.memory_rules._remedies", lambda _: [remedy])
    script = write(f"SFTTrainer({tiny_model('llama')!r})")
    found = by_code(snugtune.diagnose(script, gpu="A100-40GB", memory="100MiB", max_length=16))
    assert "4bit" not in found["out-of-memory"].fix and "unresolved" not in found


def test_with_no_card_named_a_gpu_script_is_judged_on_an_assumed_one(write, tiny_model, no_plan, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    diagnosis = snugtune.diagnose(write(SCRIPT.format(folder=tiny_model("llama"), loading="", arguments="")))
    assert diagnosis.estimate.hardware.name == "A100-40GB"
    assert any("A100-40GB is assumed" in each.message and "--gpu" in each.fix for each in diagnosis.findings)


def test_a_tool_with_kernels_of_its_own_gets_our_plan_and_no_estimate(command, write, tiny_model):
    script = f"""
        net, tok = FastLanguageModel.from_pretrained({tiny_model("llama")!r}, max_seq_length=32)
        SFTTrainer(FastLanguageModel.get_peft_model(net), SFTConfig(max_steps=5)).train()
        """
    code, out, _ = command("doctor", write(script), "--gpu", "T4")
    assert code == 0 and "With snugtune" in out and "As written" not in out
    assert re.findall(r"\[([a-z0-9-]+)\]", out) == ["no-estimate", "assumed"]


@pytest.mark.slow
def test_peft_s_copies_of_the_experts_are_priced(write, tiny_model, no_plan):
    import doctor_accuracy
    import transformers

    config = transformers.AutoConfig.from_pretrained(tiny_model("qwen3-moe"), moe_intermediate_size=4096)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder := write("").parent / "moe")
    script = write(f"""
        import datasets, peft, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r})
        model = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules="all-linear"))
        rows = datasets.Dataset.from_dict(dict(input_ids=[[5] * 8], labels=[[5] * 8]))
        arguments = transformers.TrainingArguments({str(folder)!r}, max_steps=2, use_cpu=True, save_strategy="no")
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        """)
    estimate = snugtune.diagnose(script, max_length=8, examples=1).estimate
    assert estimate.peak_tensor_bytes == pytest.approx(doctor_accuracy.measure(str(script)), rel=0.1)


def test_plan_shares_the_rules(tiny_model):
    def codes(**options):
        return {
            each.code
            for each in snugtune.plan(tiny_model("llama"), gpu="T4", max_length=32, **options).findings
        }

    assert codes() == set()
    assert codes(lr=0.01, quantize="nf4", set={"checkpointed_layers": 3}) == {
        *("high-learning-rate", "needless-quantization", "needless-checkpointing")
    }


@pytest.mark.parametrize(
    ("method", "kind", "kernel"), [("lora", "tiles", "math"), ("full", "unfused-tiles", "sdpa")]
)
def test_the_tiled_loss_and_the_math_kernel_learn_as_the_models_own(
    tiny_model, monkeypatch, method, kind, kernel
):
    for name, size in (("_POSITIONS", 40), ("_WORDS", 150), ("_PIECE", 16)):
        monkeypatch.setattr(tiled_loss, name, size)
    corpus = make_corpus([(20, 9), (3, 30), (5, 1)], is_seq2seq=False)
    setups = Setup(path="stock", attention=kernel, stock_loss=kind), Setup(path="stock", attention="eager")
    assert_same(
        *(loss_and_gradients(make_step(tiny_model("llama3"), each, method=method), corpus) for each in setups)
    )
