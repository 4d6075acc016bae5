"""Jobs for Axolotl, LLaMA-Factory, TRL and Unsloth are read with each tool's own defaults, and emitted honestly."""

import dataclasses
import json

import pytest

import snugtune
from snugtune.data.objective import with_objective
from snugtune.doctor.describing import names
from snugtune.doctor.script import Script
from snugtune.spec.job import Job

# No such folder exists and no hub name looks like it, so these run with no config and no network.
AXOLOTL = """
base_model: ./none/llama
adapter: qlora
load_in_4bit: true
lora_r: 12
lora_alpha: 6
lora_target_linear: true
gradient_accumulation_steps: 5
learning_rate: 3e-4
wandb_project:
"""
FACTORY = """
model_name_or_path: ./none/llama
lora_rank: 12
lora_target: all
"""
UNSLOTH = """
net, tok = FastLanguageModel.from_pretrained("./none/llama")
net = FastLanguageModel.get_peft_model(net, {})
SFTTrainer(model=net, tokenizer=tok, args=SFTConfig({})).train()
"""
TRL = "model_name_or_path: ./none/llama\nuse_peft: true\n"
PAIRS = "DPOTrainer('./none/llama', None, {}, peft_config=LoraConfig())"


def part(job, expected):
    return {key: job.get(key) for key in expected}


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        (
            AXOLOTL,
            "a.yml",
            {"rank": 12, "alpha": 6, "batch_size": 5, "epochs": 1, "max_length": 512, "drop_long": True}
            | {"schedule": "cosine", "warmup": 0.03, "lr": 3e-4, "targets": None},
        ),
        (
            "base_model: ./none/llama\nmicro_batch_size: 2\nbatch_size: 6\nval_set_size: 40",
            "a.yml",
            {"method": "full", "batch_size": 6, "held_out": 40},
        ),
        (
            FACTORY,
            "f.yaml",
            {"rank": 12, "alpha": 24, "batch_size": 8, "epochs": 3, "max_length": 2048, "lr": 5e-5}
            | {"targets": None, "lora_dropout": 0},
        ),
        (
            "llamafactory-cli train --model_name_or_path ./none/llama --finetuning_type lora \\\n"
            "  --lora_target q_proj,v_proj --cutoff_len 99 --lr_scheduler_type constant --warmup_ratio 0.1",
            "run.sh",
            {"targets": ["q_proj", "v_proj"], "max_length": 99, "rank": 8, "warmup": 0},
        ),
        (
            'args = dict(model_name_or_path="./none/llama", template="x", lora_rank=4, max_steps=5)\n'
            'json.dump(args, file)\nargs = dict(model_name_or_path="./none/llama", template="x", export_dir="y")',
            "cell.py",
            {"rank": 4, "alpha": 8},
        ),
        (
            "model_name_or_path: ./none/llama\ndataset_name: some/rows\ndataset_config: en",
            "t.yaml",
            {"method": "full", "lr": 2e-5, "max_length": 1024, "data": "some/rows:en"},
        ),
        (
            UNSLOTH.format("", ""),
            "u.py",
            {
                "rank": 16,
                "alpha": 16,
                "batch_size": 8,
                "lr": 5e-5,
                "warmup": 0.1,
                "max_length": 2048,
                "seed": 3407,
            },
        ),
        (
            AXOLOTL
            + "rl: ipo\nrl_beta: 0.3\nlora_dropout: 0.1\npeft_use_rslora: true\nloraplus_lr_ratio: 16",
            "a.yml",
            {"objective": "dpo", "preference_loss": "ipo", "beta": 0.3, "max_length": 512}
            | {"lora_dropout": None, "rslora": True, "lora_plus": 16},
        ),
        (
            AXOLOTL
            + "rl: grpo\nmicro_batch_size: 4\ntrl:\n  num_generations: 10\n  max_completion_length: 77",
            "a.yml",
            {"objective": "grpo", "generations": 10, "batch_size": 2, "max_target_length": 77, "beta": 0},
        ),
        (
            FACTORY + "stage: kto\nkto_rejected_weight: 2\nuse_dora: true",
            "f.yaml",
            {
                "objective": "kto",
                "undesirable_weight": 2,
                "beta": 0.1,
                "lr": 5e-5,
                "max_length": 2048,
                "dora": True,
            },
        ),
        (FACTORY + "stage: dpo\npref_ftx: 0.5", "f.yaml", {"objective": "dpo", "sft_weight": 0.5}),
        (
            "trl dpo --model_name_or_path ./none/llama --use_peft --loss_type sigmoid_norm sft --loss_weights 1 0.2",
            "run.sh",
            {"objective": "dpo", "preference_loss": "normalized", "sft_weight": 0.2, "lr": 1e-6, "rank": 16},
        ),
        (
            "model_name_or_path: ./none/llama\nbeta: 0.2\noutput_dir: runs/kto-1",
            "t.yaml",
            {"method": "full", "objective": "kto", "beta": 0.2},
        ),
        (
            UNSLOTH.format("", "num_generations=6, max_prompt_length=99").replace("SFT", "GRPO"),
            "u.py",
            {"objective": "grpo", "generations": 6, "batch_size": 2, "max_length": 99},
        ),
        (f"It is slow. My config:\n\n```yaml{AXOLOTL}```\nWhy?", "post.md", {"rank": 12, "batch_size": 5}),
        (f'import yaml\ntext = """{AXOLOTL}sequence_len: 99\n"""', "cell.py", {"rank": 12, "max_length": 99}),
        (
            "llamafactory-cli train --model_name_or_path ./none/llama --template x",
            "run.sh",
            {"rank": 8, "alpha": 16, "max_length": 2048},
        ),
        (
            "torchrun --nproc_per_node 3 -m dpo --model_name_or_path=./none/llama --use_peft",
            "run.sh",
            {"objective": "dpo", "batch_size": 24},
        ),
        (AXOLOTL + "max_steps: 10000", "a.yml", {"warmup": 0.01}),
        (TRL, "dpo.yaml", {"objective": "dpo", "lr": 1e-6}),
        (TRL + "output_dir: sft-before-dpo", "t.yaml", {"objective": "sft"}),
        (PAIRS.format("TrainingArguments('out')"), "t.py", {"lr": 5e-5, "beta": 0.1, "max_length": 1024}),
        (PAIRS.format("DPOConfig(beta=0.4)"), "t.py", {"lr": 1e-6, "beta": 0.4}),
        (UNSLOTH.format("", "").replace("SFT", "DPO"), "u.py", {"max_length": 1024}),
        (UNSLOTH.format("", "max_length=1500").replace("SFT", "DPO"), "u.py", {"max_length": 1500}),
        (UNSLOTH.format("", "max_length=4096"), "u.py", {"max_length": 2048}),
        (AXOLOTL + "datasets: [{path: a/b, type: completion}]", "a.yml", {"response": "{text}"}),
        (AXOLOTL + "datasets: [{path: a/b, type: completion, field: law}]", "a.yml", {"response": "{law}"}),
        (AXOLOTL + "bf16: true\nfp16: true", "a.yml", {"rank": 12}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 9 else "",
)
def test_a_tool_s_keys_and_defaults_reach_the_job(emit, write, text, name, expected):
    diagnosis, job = emit(write(text, name))
    expected = {"method": "lora"} | expected
    assert part(job, expected) == expected and with_objective(Job(**job))
    assert {each.severity for each in diagnosis.findings} == {"note"}
    assert not {"renamed-option", "unresolved"} & {each.code for each in diagnosis.findings}


@pytest.mark.parametrize(
    ("text", "capability", "expected"),
    [
        (AXOLOTL, 8.9, {"bf16": True, "weights": "bf16", "checkpointing": False, "other_kernels": "Axolotl"}),
        (
            AXOLOTL + "bf16: auto\nlora_mlp_kernel: false",
            7.5,
            {"fp16": True, "bf16": False, "other_kernels": None},
        ),
        (AXOLOTL + "fp16: false", 8, {"bf16": True}),
        (AXOLOTL + "fsdp_config:\n  offload_params: true", 8, {"engine": "fsdp", "offload_parameters": True}),
        (FACTORY, 7.5, {"weights": "fp16", "checkpointing": True, "other_kernels": None, "is_older": False}),
        (FACTORY + "bf16: true\nquantization_bit: 4", 8, {"four_bit": True, "compute_dtype": "bf16"}),
        (FACTORY + "bf16: true\nfinetuning_type: full", 8, {"weights": "fp32", "adapter": None}),
        (FACTORY + "enable_liger_kernel: true", 8, {"other_kernels": "Liger"}),
    ],
    ids=range(8),
)
def test_a_tool_runs_as_it_would_on_the_card(read, write, text, capability, expected):
    script = read(write(text, "config.yaml"), capability=capability)
    assert {name: getattr(script, name) for name in expected} == expected


def test_it_is_called_the_same_job_only_when_it_is(command, write, tmp_path):
    def said(text, job):
        out = command("doctor", write(text, "a.yml"), "--gpu", "T4", "--emit", tmp_path / job)[1]
        header = " ".join(line[2:] for line in (tmp_path / job).read_text().splitlines() if line[0] == "#")
        return " ".join(out.split()), header

    for text in said(AXOLOTL + "train_on_inputs: false\nhf_token: secret", "same.yaml"):
        assert "the same job" in text and "secret" not in text
        assert "load_in_4bit, wandb_project, train_on_inputs, hf_token." in text
    for text in said(AXOLOTL + "train_on_inputs: true\nnever_heard_of: 3", "other.yaml"):
        assert "same job" not in text and "carry over: train_on_inputs, never_heard_of." in text


@pytest.mark.parametrize(
    ("text", "name", "differences"),
    [
        (
            AXOLOTL + "sample_packing: true\nadam_beta2: 0.95\nadam_beta1: 0.9",
            "a.yml",
            "sample_packing|adam_beta2",
        ),
        (
            AXOLOTL + "lr_scheduler: rex\nwarmup_steps: 9\noptimizer: muon",
            "a.yml",
            "the schedule|the warmup|the optimizer",
        ),
        (AXOLOTL + "lora_target_modules: [lm_head]", "a.yml", "some target modules"),
        (AXOLOTL + "rl: dpo\ndpo_loss_type: hinge", "a.yml", "the kind of loss"),
        (AXOLOTL + "rl: grpo", "a.yml", "reward_funcs"),
        (AXOLOTL + "num_epochs: ${EPOCHS}", "a.yml", "num_epochs"),
        (FACTORY + "enable_thinking: false\ndataset: mine", "f.yaml", "enable_thinking|dataset"),
        (
            UNSLOTH.format("finetune_mlp_modules=False", "assistant_only_loss=True"),
            "u.py",
            "finetune_mlp_modules",
        ),
        (UNSLOTH.format("max_seq_length=99", ""), "u.py", "the loss on the prompts"),
        (
            json.dumps({"base_model": "./none/x", "sequence_len": 9, "a\u2028lr: 9": 1}),
            "a.json",
            r"'a\u2028lr: 9'",
        ),
        (AXOLOTL + "datasets: [{path: a/b, data_files: [part.json]}]", "a.yml", "datasets[0].data_files"),
        (
            TRL + "lora_target_modules: [q_proj]\nmax_target_length: 9\nassistant_only_loss: true",
            "t.yaml",
            "max_target_length",
        ),
        (
            "DPOTrainer('./none/llama', train_dataset=load_dataset('a/b')['train_prefs'])",
            "t.py",
            "the choice of a split",
        ),
    ],
    ids=range(13),
)
def test_what_changes_the_training_is_listed(emit, write, text, name, differences):
    diagnosis, _ = emit(write(text, name))
    assert "|".join(diagnosis.emitted.differences) == differences
    assert sum(each.code == "not-carried" for each in diagnosis.findings) == differences.count("|") + 1


def test_axolotl_s_data_sets(emit, write):
    rows = write("{}", "rows.jsonl")
    entries = """
datasets:
- path: json
  data_files: [rows.jsonl]
  type: chat_template
- {path: some/rows, name: en, type: alpaca}
test_datasets:
  - path: some/tests
    split: test
"""
    diagnosis, job = emit(write(AXOLOTL + entries, "a.yml"))
    assert (job["data"], job["eval_data"]) == ([str(rows.resolve()), "some/rows:en"], "some/tests")
    lines = {each.message.split()[-1]: each.line for each in diagnosis.findings if each.code == "not-carried"}
    assert lines == {"datasets[1].type.": 15, "test_datasets[0].split.": 18}


def test_llama_factory_s_data_sets_are_looked_up_beside_its_config(emit, write, tmp_path):
    (tmp_path / "data").mkdir()
    rows = write("[]", "data/mine.json")
    info = {
        "mine": {"file_name": "mine.json", "columns": {"prompt": "ask", "query": "more", "response": "say"}},
        "theirs": {"hf_hub_url": "some/rows", "subset": "en", "num_samples": 10},
    }
    write(json.dumps(info, indent=1), "data/dataset_info.json")
    diagnosis, job = emit(write(FACTORY + "dataset: mine, theirs\nval_size: 0.2", "f.yaml"))
    expected = {"prompt": "{ask}\\n{more}", "response": "{say}", "held_out": 0.2}
    assert (job["data"], part(job, expected)) == ([str(rows.resolve()), "some/rows:en"], expected)
    assert diagnosis.emitted.differences == ("theirs.num_samples",)


def test_llama_factory_pretrains_on_its_prompt_column(emit, write):
    info = write(json.dumps({"laws": {"hf_hub_url": "a/b", "columns": {"prompt": "law"}}}), "info.json")
    _, job = emit(write(FACTORY + "stage: pt\ndataset: laws", "f.yaml"), info)
    assert (job.get("prompt"), job["response"]) == (None, "{law}")


@pytest.mark.parametrize(
    "command",
    [
        "axolotl train a.yml --num-processes 3 --lora-r 7",
        "accelerate launch --num_processes 3 -m axolotl.cli.train a.yml --lora_r=7",
    ],
)
def test_axolotl_s_command_overrides_its_config(read, write, command):
    script = read(write(AXOLOTL, "a.yml"), write(f"{command}\npython -m pip install -U -q --pre x", "run.sh"))
    assert (script.rank, script.batch_size) == (7, 15)


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        (AXOLOTL + "rl: orpo", "a.yml", "ORPO"),
        (FACTORY + "stage: ppo", "f.yaml", "PPO"),
        (FACTORY + "stage: dpo\npref_loss: simpo", "f.yaml", "SIMPO"),
        (FACTORY + "export_dir: merged", "f.yaml", "trains nothing"),
        (AXOLOTL + "processor_type: AutoProcessor", "a.yml", "text only"),
        ("trl reward --model_name_or_path ./none/llama", "run.sh", "REWARD"),
        (UNSLOTH.format("", "").replace("Language", "Vision"), "u.py", "FastVisionModel"),
        (FACTORY + "task: mmlu_test", "f.yaml", "trains nothing"),
        (FACTORY + "adapter_name_or_path: saves/lora", "f.yaml", "trains nothing"),
        (FACTORY + "do_train: false", "f.yaml", "trains nothing"),
        (AXOLOTL + "reward_model: true", "a.yml", "REWARD"),
    ],
    ids=range(11),
)
def test_a_job_that_snugtune_does_not_have_is_refused_with_the_cause(
    emit, write, tmp_path, text, name, cause
):
    with pytest.raises(snugtune.InputError, match=cause):
        emit(write(text, name))
    assert not (tmp_path / "emitted.yaml").exists()


def test_a_finding_points_at_the_line_of_the_config(write):
    config = write("base_model: ./none/llama\nlearning_rate: 0.01\nflash_attention: true", "a.yml")
    found = {each.code: each.line for each in snugtune.diagnose(config, gpu="T4").findings}
    assert (found["high-learning-rate"], found["flash-unsupported"]) == (2, 3)
    assert "bf16-unsupported" not in found


def test_the_tables_name_real_settings():
    groups = [names.LOADING, names.ADAPTING, names.TRAINING, names.FLAGS]
    settings = {
        name
        for keys in groups + [tool.get("keys", {}) for tool in names.TOOLS.values()]
        for name in keys.values()
    }
    defaults = [each for tool in names.TOOLS.values() for key, each in tool.items() if "defaults" in key]
    settings.update(*defaults, *names.OBJECTIVES.values())
    assert settings <= {each.name for each in dataclasses.fields(Script)}


@pytest.mark.slow
def test_the_defaults_are_those_of_the_installed_trl():
    import trl

    def defaults(kind):
        return {each.name: each.default for each in dataclasses.fields(kind)}

    for objective, ours in names.OBJECTIVES.items():
        theirs = defaults(getattr(trl, f"{objective.upper()}Config"))
        assert ours.items() <= {names.TRAINING.get(key): value for key, value in theirs.items()}.items()
    theirs = defaults(trl.ModelConfig)
    assert list(names.TOOLS["TRL"]["adapter_defaults"].values()) == [
        theirs[key] for key in ("lora_r", "lora_alpha", "lora_dropout")
    ]


def turn(role, text):
    return {"role": role, "content": text}


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["Axolotl", "LLaMA-Factory"])
def test_an_emitted_job_trains(emit, write, tiny_model, no_plan, tmp_path, tool):
    if tool == "Axolotl":
        answers = {"chosen": turn("assistant", "yes"), "rejected": turn("assistant", "no")}
        rows = [{"conversation": [turn("user", f"Is {n} a number?")], **answers} for n in range(12)]
        entry = "{path: rows.json, type: chat_template.default, field_messages: conversation}"
        config = f"{AXOLOTL}rl: dpo\ndatasets: [{entry}]"
    else:
        rows = [{"ask": "Is it a number?", "more": str(n), "say": "yes"} for n in range(12)]
        columns = {"prompt": "ask", "query": "more", "response": "say"}
        write(json.dumps({"mine": {"file_name": "rows.json", "columns": columns}}), "dataset_info.json")
        config = f"{FACTORY}dataset: mine\ndataset_dir: ."
    write(json.dumps(rows), "rows.json")
    diagnosis, _ = emit(
        write(f"{config}\nmax_steps: 2".replace("./none/llama", tiny_model("llama")), "c.yaml")
    )
    assert diagnosis.emitted.differences == ()
    job = tmp_path / "emitted.yaml"
    assert snugtune.train(job, out=tmp_path / "run", eval=False).steps == 2
    if tool == "LLaMA-Factory":
        assert "Is it a number?\n0" in snugtune.inspect_data(job, show=1, eval=False).shown[0].context
