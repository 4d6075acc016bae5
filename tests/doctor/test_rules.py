"""Each rule fires on its fault, on the right line, and is silent once the fault is mended."""

import pytest

import snugtune

# No such folder exists and no hub name looks like it, so these run with no config and no network.
LLAMA = 'model = AutoModelForCausalLM.from_pretrained("./none/llama"{})\n'
T5 = 'model = AutoModelForSeq2SeqLM.from_pretrained("./none/flan-t5"{})\n'
LORA = "model = get_peft_model(model, LoraConfig({}))\n"
TRAIN = "Trainer(model, TrainingArguments({})).train()\n"
PLAIN, ADAPTED = LLAMA.format(""), LLAMA.format("") + LORA.format("")
FOUR_BIT = LLAMA.format(
    ", quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype='bfloat16')"
)
TOKENIZER = 'tokenizer = AutoTokenizer.from_pretrained("./none/llama")\n'

# A code, its severity, its line, the script with {} at the fault, the fault, the cure, and the flags.
FAULTS = [
    ("t5-fp16", "warning", 2, T5.format("") + TRAIN, "fp16=True", "bf16=True", {}),
    ("mixed-dtypes", "warning", 1, FOUR_BIT + LORA.format("") + TRAIN, "fp16=True", "bf16=True", {}),
    ("mixed-dtypes", "error", 1, TRAIN, "fp16=True, bf16=True", "fp16=True", {}),
    (
        "fp16-weights",
        "error",
        1,
        LLAMA + TRAIN.format("fp16=True"),
        ", dtype='float16'",
        ", dtype='float32'",
        {},
    ),
    ("bf16-unsupported", "warning", 1, "SFTConfig({})", "", "fp16=True", {"gpu": "T4"}),
    (
        "bf16-unsupported",
        "warning",
        1,
        TRAIN.format("bf16=torch.cuda.is_bf16_supported({})"),
        "",
        "False",
        {"gpu": "P40"},
    ),
    ("tf32-unsupported", "error", 1, TRAIN, "tf32=True", "", {"gpu": "T4"}),
    (
        "int8-unsupported",
        "warning",
        1,
        "BitsAndBytesConfig({})",
        "load_in_8bit=True",
        "load_in_4bit=True",
        {"gpu": "P40"},
    ),
    ("flash-unsupported", "error", 1, LLAMA, ", attn_implementation='flash_attention_2'", "", {"gpu": "T4"}),
    ("flash-unsupported", "error", 1, T5, ", attn_implementation='flash_attention_2'", "", {}),
    ("short-trial", "warning", 1, TRAIN, "fp16=True, max_steps=3", "fp16=True, max_steps=30", {}),
    (
        "wrong-task-type",
        "warning",
        2,
        PLAIN + LORA,
        "task_type=TaskType.SEQ_2_SEQ_LM",
        "task_type='CAUSAL_LM'",
        {},
    ),
    (
        "unused-adapter",
        "warning",
        2,
        PLAIN + "c = LoraConfig()\nSFTTrainer(model{})",
        "",
        ", peft_config=c",
        {},
    ),
    (
        *("quantized-without-adapter", "error", 2),
        "from transformers import Trainer\n" + FOUR_BIT + "{}" + TRAIN.format(""),
        *("", LORA.format(""), {}),
    ),
    (
        "no-input-gradients",
        "warning",
        3,
        ADAPTED + TRAIN.format("gradient_checkpointing=True, {}"),
        "no_cuda=False",
        "",
        {},
    ),
    (
        "quantized-merge",
        "warning",
        3,
        "{}" + LORA.format("") + "model.merge_and_unload()",
        FOUR_BIT,
        PLAIN,
        {},
    ),
    ("high-learning-rate", "warning", 3, ADAPTED + TRAIN, "learning_rate=2e-3", "learning_rate=3e-4", {}),
    (
        "high-learning-rate",
        "warning",
        2,
        PLAIN + "{}" + TRAIN.format("learning_rate=1e-3"),
        "",
        LORA.format(""),
        {},
    ),
    (
        *("pad-is-end-token", "warning", 1),
        "tok.pad_token = tok.{}\nDataCollatorForLanguageModeling(tok, mlm=False)\n" + PLAIN,
        *("eos_token", "unk_token", {}),
    ),
    (
        *("trained-padding", "warning", 1),
        "row = tokenizer(x, padding='max_length')\nrow['labels'] = row['input_ids'].copy()\n{}\n" + PLAIN,
        *("", "row['labels'][mask == 0] = -100", {}),
    ),
    (
        *("double-start-token", "warning", 3),
        PLAIN + TOKENIZER + "tokenizer(tokenizer.apply_chat_template(turns, tokenize=False){})",
        *("", ", add_special_tokens=False", {}),
    ),
    (
        "marker-search",
        "warning",
        2,
        PLAIN + "DataCollatorForCompletionOnlyLM({})",
        "'### Answer:'",
        "[1, 2]",
        {},
    ),
    (
        "token-out-of-range",
        "warning",
        2,
        PLAIN + "tok.add_tokens(['<x>'])\n{}",
        "",
        "model.resize_token_embeddings(9)",
        {},
    ),
    (
        "untrained-new-tokens",
        "warning",
        2,
        PLAIN + "tok.add_tokens(['<x>'])\n" + LORA,
        "",
        "modules_to_save=['lm_head']",
        {},
    ),
    ("t5-resize", "error", 2, "{}model.resize_token_embeddings(9)", T5.format(""), PLAIN, {}),
    ("device-map-with-data-parallel", "error", 1, LLAMA, ", device_map='auto'", "", {"processes": 2}),
    (
        "device-map-with-data-parallel",
        "error",
        1,
        LLAMA,
        ", device_map={'': 0}",
        ", device_map={'': rank}",
        {"processes": 2},
    ),
    ("idle-gpus", "warning", 1, LLAMA, ", device_map='auto'", "", {"gpu": "2xT4"}),
    (
        "data-parallel",
        "warning",
        2,
        "!{} train.py\n" + TRAIN.format(""),
        "python",
        "accelerate launch",
        {"gpu": "2xT4"},
    ),
    (
        "global-batch",
        "note",
        2,
        "{}\n" + TRAIN.format(""),
        "",
        "os.environ['CUDA_VISIBLE_DEVICES'] = '1'",
        {"gpu": "2xT4"},
    ),
    (
        "deepspeed-mismatch",
        "error",
        1,
        TRAIN.format("bf16=True, deepspeed={'bf16': {'enabled': {}}}"),
        "False",
        "'auto'",
        {},
    ),
    (
        *("eval-memory", "warning", 2),
        PLAIN + "Trainer(model, TrainingArguments(eval_strategy='epoch'), compute_metrics=score{})",
        *("", ", preprocess_logits_for_metrics=best", {}),
    ),
    (
        "generation-length",
        "note",
        1,
        TRAIN.format("do_eval=True, predict_with_generate=True{}"),
        "",
        ", generation_max_length=64",
        {},
    ),
    ("renamed-option", "note", 1, TRAIN, "evaluation_strategy='no'", "eval_strategy='no'", {}),
    ("unresolved", "note", 1, TRAIN, "learning_rate=sweep.next()", "learning_rate=1e-5", {}),
]


@pytest.mark.parametrize(
    ("code", "severity", "line", "script", "fault", "cure", "flags"), FAULTS, ids=[each[0] for each in FAULTS]
)
def test_a_fault_is_found_and_its_cure_is_accepted(write, code, severity, line, script, fault, cure, flags):
    def found(text):
        findings = snugtune.diagnose(
            write("import os, torch; " * ("!" not in script) + script.replace("{}", text, 1)), **flags
        ).findings
        return [(each.severity, each.line) for each in findings if each.code == code]

    assert found(fault) == [(severity, line)]
    assert found(cure) == []


LOGS = {
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.": "out-of-memory",
    "RuntimeError: No executable batch size found, reached zero.": "out-of-memory",
    "RuntimeError: module must have its parameters and buffers on device cuda:0": "device-map-with-data-parallel",
    "found at least two devices, cuda:1 and cuda:0!": "device-map-with-data-parallel",
    "Expected all tensors to be on the same device, but found at least two devices, cpu and cuda:0!": "wrong-device",
    "RuntimeError: probability tensor contains either `inf`, `nan` or element < 0": "nan-outputs",
    "{'loss': 0.0, 'grad_norm': nan, 'epoch': 0.1}": "nan-outputs",
    "ValueError: Attempting to unscale FP16 gradients.": "fp16-weights",
    "CUDA error: no kernel image is available for execution on the device": "torch-lacks-card",
    "Killed": "host-ram",
    "run.sh: line 3: 4242 Killed                  python train.py": "host-ram",
    "failed (exitcode: -9) local_rank: 0": "host-ram",
    "TypeError: __init__() got an unexpected keyword argument 'evaluation_strategy'": "renamed-option",
    "RuntimeError: element 0 of tensors does not require grad and does not have a grad_fn": "no-input-gradients",
}


@pytest.mark.parametrize(("line", "code"), LOGS.items())
def test_a_failure_in_a_log_is_explained(write, line, code):
    findings = snugtune.diagnose(
        write(f"Loading İİİ\n 10%|\x1b[32m#\r 20%|##\n{line}\nDone\n", "run.log")
    ).findings
    assert [(each.code, each.line) for each in findings if each.severity == "error"] == [(code, 3)]


def test_nan_in_a_log_is_put_down_to_fp16_for_a_t5_alone(write):
    log = write("RuntimeError: probability tensor contains either `inf`, `nan` or element < 0", "run.log")
    for script, code in ((T5, "t5-fp16"), (LLAMA, "nan-outputs")):
        findings = snugtune.diagnose(write(script.format("")), log).findings
        assert [each.code for each in findings if each.file == str(log)] == [code]


def test_a_script_that_only_speaks_of_a_failure_has_not_failed(write):
    script = write(
        '# Avoids "CUDA out of memory".\nprint("No executable batch size found")\n' + TRAIN.format("")
    )
    assert {each.severity for each in snugtune.diagnose(script).findings} == {"note"}


@pytest.mark.parametrize(
    ("mention", "severity"),
    [
        ("I have 2x Tesla V100-SXM2-32GB cards.", "warning"),
        ("#SBATCH --gres=gpu:v100:2\nsrun it", "warning"),
        ("# on a V100", "note"),
    ],
)
def test_a_card_that_the_files_name_is_used(write, mention, severity):
    findings = snugtune.diagnose(write(f"{mention}\n{TRAIN.format('bf16=True')}", "post.txt")).findings
    assert [each.severity for each in findings if each.code == "bf16-unsupported"] == [severity]
    assert ("global-batch" in {each.code for each in findings}) == (severity == "warning")
