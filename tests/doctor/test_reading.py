"""The settings that are read from scripts, notebooks, posts, launch lines and configs."""

import dataclasses
import json
from pathlib import Path

import pytest

from snugtune.doctor.describing import names
from snugtune.doctor.script import Script

SOUND = Path(__file__).with_name("sound")


def assert_settings(script, **expected):
    assert {name: getattr(script, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "trainer_t5.py",
            {
                "max_length": 256,
                "max_target_length": 64,
                "examples": 12000,
                "task_type": "seq_2_seq_lm",
                "data": ("dialogues.jsonl",),
            },
        ),
        (
            "trl_argparse.py",
            {"four_bit": True, "compute_dtype": "fp16", "fp16": True, "lr": 2e-4, "checkpointing": True},
        ),
        (
            "own_loop.py",
            {
                "micro_batch": 8,
                "epochs": 2,
                "bf16": True,
                "max_length": 512,
                "targets": ("q_proj", "k_proj", "v_proj"),
                "lr": 1e-4,
            },
        ),
        (
            "launch.sh",
            {"processes": 4, "engine": "fsdp", "micro_batch": 4, "batch_size": 16, "max_length": 2048},
        ),
        (
            "post.txt",
            {
                "model": "meta-llama/Llama-3.2-3B",
                "targets": ("q_proj", "v_proj"),
                "lr": 1e-4,
                "max_length": 2048,
            },
        ),
        (
            "older.ipynb",
            {
                "max_length": 256,
                "warmup": 0.1,
                "is_older": True,
                "optimizer": "adamw_torch",
                "evaluates": True,
            },
        ),
    ],
)
def test_each_style_is_read(read, name, expected):
    script = read(SOUND / name, capability=7.5)
    assert_settings(script, unresolved={}, **expected)


@pytest.mark.parametrize(
    ("code", "size"),
    [
        ("n = 1\nn = 3\nn *= 2 ** 2", 12),
        ("n = max(1, 48 // int('4'))", 12),
        ("sizes = {'small': 4, 'large': 12}\nn = sizes['large' if len('ab') > 1 else 'small']", 12),
        ("_, n = 3, 12", 12),
        ("import os\nn = int(os.environ.get('BATCH', '12'))", 12),
        ("class C:\n  n = 6\nn = C.n * 2", 12),
        ("def twice(x, by=2):\n  return x * by\nn = twice(6)", 12),
        ("n = 1\ndef grow():\n  global n\n  n = 12\ngrow()", 12),
        ("from types import SimpleNamespace\nn = SimpleNamespace(n=12).n", 12),
        ("n = 2\nif 'llama' in 'My-Llama'.lower():\n  n = 12\nelse:\n  n = 5", 12),
        ("match 'b':\n  case 'a':\n    n = 1\n  case _:\n    n = 12", 12),
        ("import torch\nn = 48 // torch.cuda.device_count()", 12),
        ("n = 12\nif unknown():\n  n = 5", None),
        ("n = 9**9**9", None),
        ("n = 1 << 10**12", None),
        ("n = len('a' * 10**12)", None),
        ("n = sum(range(10**15))", None),
        ("n = len('{:999999999999}'.format(1))", None),
        ("def f(x):\n  return f(x) + f(x)\nn = f(1)", None),
        ("n = 0", None),
    ],
)
def test_values_are_followed_or_reported(read, write, code, size):
    script = read(write(f"{code}\nTrainingArguments(per_device_train_batch_size=n)"), cards=4)
    assert (script.micro_batch, "micro_batch" in script.unresolved) == (size or 8, size is None)


def test_keyword_dicts_and_later_changes_keep_their_lines(read, write):
    script = read(
        write("""
        from transformers import TrainingArguments as Arguments
        common = dict(fp16=True)
        common.update({"learning_rate": 0.1})
        common["max_steps"] = 7
        arguments = Arguments("out", **common,
            weight_decay=0.5)
        arguments.seed = 3
        """)
    )
    lines = {name: script.places[name].line for name in ("fp16", "lr", "max_steps", "weight_decay", "seed")}
    assert lines == {"fp16": 2, "lr": 3, "max_steps": 4, "weight_decay": 6, "seed": 7}


def test_only_the_trained_model_counts(read, write):
    script = read(
        write("""
        judge = AutoModelForCausalLM.from_pretrained("judge", load_in_8bit=True)
        judge.gradient_checkpointing_enable()
        model = get_peft_model(AutoModelForCausalLM.from_pretrained("pupil").cuda(), LoraConfig(r=4))
        class Mine(Trainer):
            def compute_loss(self, model, inputs): ...
        Mine(model=model, args=TrainingArguments()).train()
        merged = AutoModelForCausalLM.from_pretrained("pupil", dtype=torch.float16)
        """)
    )
    assert_settings(
        script, model="pupil", int8=False, checkpointing=False, weights=None, rank=4, trainer="Trainer"
    )


def test_a_class_that_is_only_called_a_trainer_is_a_loop(read, write):
    script = read(write("class MyTrainer:\n  def fit(self):\n    AdamW(weights, lr=0.5)\nMyTrainer().fit()"))
    assert_settings(script, trainer="", lr=0.5)


def test_trl_loads_a_named_model_in_fp32(read, write):
    assert_settings(read(write("SFTTrainer('some/model')")), model="some/model", weights="fp32", bf16=True)


def test_launch_flags_reach_argparse_and_dataclasses(read, write):
    script = write("""
        @dataclass
        class ModelArguments:
            name: str = field(default="small")
            rank: int = 4
        model_args, training = HfArgumentParser((ModelArguments, TrainingArguments)).parse_args_into_dataclasses()
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_args.name), LoraConfig(r=model_args.rank))
        Trainer(model, training).train()
        """)
    launch = write(
        "$ CUDA_VISIBLE_DEVICES=0,1 deepspeed train.py --name=large\n  --fp16 --max_steps 9", "how.txt"
    )
    assert_settings(read(script, launch, cards=8), model="large", rank=4, fp16=True, max_steps=9, processes=2)


def test_a_module_that_was_given_is_imported(read, write):
    script = write(
        "import settings\nfrom settings import STEPS\nTrainingArguments(learning_rate=settings.LR, max_steps=STEPS)"
    )
    assert_settings(read(script, write("LR, STEPS = 0.25, 7", "settings.py")), lr=0.25, max_steps=7)


def test_deepspeed_and_accelerate_configs(read, write):
    zero = {
        "stage": 3,
        "offload_optimizer": {"device": "cpu"},
        "offload_param": {"device": "none"},
        "reduce_bucket_size": 2e8,
    }
    config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}, "zero_optimization": zero}
    script = read(write(json.dumps(config, indent=1), "ds.json"))
    assert_settings(
        script, zero_stage=3, offload_optimizer=True, offload_parameters=False, bucket_size=2 * 10**8
    )
    assert (script.micro_batch, script.bf16, script.places["offload_optimizer"].line) == (2, True, 8)
    accelerate = """
        distributed_type: DEEPSPEED
        deepspeed_config:
          zero_stage: 2   # shards the state
          offload_optimizer_device: cpu
        mixed_precision: 'fp16'
        num_processes: 4
        """
    script = read(write(accelerate, "accelerate.yaml"))
    assert_settings(script, engine="deepspeed", zero_stage=2, offload_optimizer=True, fp16=True, processes=4)


def test_trl_takes_its_settings_from_yaml(read, write):
    settings = (
        "model_name_or_path: some/model\nuse_peft: "
        "true\nlora_target_modules:\n  - q_proj\nlearning_rate: 2.0e-4\n"
    )
    script = read(write(settings, "sft.yaml"))
    assert_settings(
        script, trainer="SFTTrainer", rank=16, targets=("q_proj",), lr=2e-4, bf16=True, max_length=1024
    )


def test_a_post_with_lost_indentation_a_traceback_and_a_cut_off_call(read, write):
    post = """
        It's slow (really). My code:
        def train(rate=0.5):
        args = TrainingArguments(
        output_dir="out",  # don't mind this (
        learning_rate=rate,
        fp16=True,

        Then I get:
          File "other.py", line 3, in main
            model = AutoModelForCausalLM.from_pretrained("not/mine")
        """
    script = read(write(post, "post.md"))
    assert_settings(script, lr=0.5, fp16=True, model=None)
    assert script.places["fp16"].line == 6


def test_code_in_a_sentence_and_slips_in_a_call(read, write):
    post = """
        First this: model = AutoModelForCausalLM.from_pretrained("some/model")
        and `get_peft_model(model=model, peft_config=LoraConfig(r=64))` next.
        args = TrainingArguments(
            output_dir=<my dir>,
            max_steps=2
            seed=<any>,
            bf16=True,
        )
        """
    script = read(write(post, "post.md"))
    assert_settings(script, model="some/model", rank=64, max_steps=2, bf16=True)
    assert list(script.unresolved) == ["seed"]


def test_several_commands_on_one_line(read, write):
    line = "export BS=3; cd here && /usr/bin/time -v deepspeed --num_gpus=2 run.py --per_device_train_batch_size $BS &"
    assert_settings(read(write(line, "run.sh")), micro_batch=3, processes=2)


def test_a_notebook_gives_cells_and_lines(read):
    assert read(SOUND / "older.ipynb").places["weights"][1:] == (4, 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_windows_saves_them(read, tmp_path, encoding):
    path = tmp_path / "train.py"
    path.write_bytes("# café\r\nTrainingArguments(\r\n\tmax_steps=3)\r\n".encode(encoding))
    assert (read(path).max_steps, read(path).places["max_steps"].line) == (3, 3)


def test_defaults_and_renamed_options_are_those_of_the_installed_libraries():
    import peft
    import transformers

    def defaults(kind):
        return {each.name: each.default for each in dataclasses.fields(kind)}

    arguments, ours = defaults(transformers.Seq2SeqTrainingArguments), Script()
    for theirs, table in ((arguments, names.TRAINING), (defaults(peft.LoraConfig), names.ADAPTING)):
        known = {option: name for option, name in table.items() if theirs.get(option) is not None}
        assert {option: getattr(ours, name) for option, name in known.items()} == {
            option: theirs[option] for option in known
        }
    assert not names.GONE["arguments"].keys() & arguments.keys()
    assert not any(hasattr(peft, name) for name in names.GONE["peft"])
