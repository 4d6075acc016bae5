"""The doctor's estimate of tensor memory against the allocator's peak, for scripts that really run on a CPU."""

import argparse
import json
import runpy
from itertools import accumulate

from running import print_header, print_row, python_json, scratch_folder

_START = """
import datasets, peft, torch, transformers, trl
tokens = torch.randint(3, 30000, (8, {length})).tolist()
options = dict(output_dir={out!r}, max_steps=2, use_cpu=True, save_strategy="no", disable_tqdm=True)
"""
_TRAINER = """
model = transformers.{kind}.from_pretrained({model!r}, dtype=torch.float32)
{adapt}
rows = datasets.Dataset.from_dict(dict(input_ids=tokens, labels=tokens))
trainer = transformers.Trainer(model, transformers.TrainingArguments(**options, {arguments}), train_dataset=rows)
"""
_TRL = """
rows = datasets.Dataset.from_dict(dict(input_ids=tokens))
model = transformers.AutoModelForCausalLM.from_pretrained({model!r}, dtype=torch.float32)
arguments = trl.SFTConfig(**options, bf16=False, max_length={length}, {arguments})
trainer = trl.SFTTrainer(model, arguments, train_dataset=rows, peft_config={adapt})
"""
_LORA = "peft.LoraConfig(r=16, target_modules='all-linear', lora_dropout=0.05)"
_T5, _GPT2, _SMOL = "google/flan-t5-small", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_BATCH = "per_device_train_batch_size={}".format

# For each: the script's body, its model, the length, its adapter and its other arguments.
SCRIPTS = {
    "Trainer, flan-t5-small, LoRA": (
        _TRAINER,
        _T5,
        128,
        f"model = peft.get_peft_model(model, {_LORA})",
        _BATCH(4),
    ),
    "Trainer, GPT-2, full, accumulating": (
        _TRAINER,
        _GPT2,
        128,
        "",
        f"{_BATCH(1)}, gradient_accumulation_steps=2",
    ),
    "Trainer, GPT-2, full, unfused AdamW": (_TRAINER, _GPT2, 32, "", f"{_BATCH(1)}, optim='adamw_torch'"),
    "Trainer, SmolLM2-135M, LoRA": (
        _TRAINER,
        _SMOL,
        256,
        f"model = peft.get_peft_model(model, {_LORA})",
        _BATCH(1),
    ),
    "TRL, SmolLM2-135M, LoRA": (_TRL, _SMOL, 256, _LORA, _BATCH(2)),
    "TRL, SmolLM2-135M, full, no checkpointing": (
        _TRL,
        _SMOL,
        256,
        None,
        f"{_BATCH(1)}, gradient_checkpointing=False",
    ),
}


def measure(script: str) -> int:
    """The model's tensors, and the most that torch's allocator holds beside them during training."""
    from torch.profiler import ProfilerActivity, profile

    trainer = runpy.run_path(script)["trainer"]
    resident = sum(each.nbytes for each in (*trainer.model.parameters(), *trainer.model.buffers()))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        trainer.train()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    return resident + max(
        accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the scripts whose names hold this")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure)))
        return
    import snugtune

    print_header("Script", "Measured MiB", "Predicted MiB", "Error")
    for name, (body, model, length, adapt, arguments) in SCRIPTS.items():
        if options.only not in name:
            continue
        with scratch_folder() as folder:
            kind = "AutoModelForSeq2SeqLM" if model == _T5 else "AutoModelForCausalLM"
            fields = {"model": model, "length": length, "adapt": adapt, "arguments": arguments, "kind": kind}
            script = folder / "train.py"
            script.write_text((_START + body).format(out=str(folder), **fields), encoding="utf-8")
            measured = python_json(__file__, "--measure", script)
            estimate = snugtune.diagnose(
                script, max_length=length, max_target_length=length, examples=8
            ).estimate
        predicted = estimate.peak_tensor_bytes
        print_row(
            [name, f"{measured / 2**20:.0f}", f"{predicted / 2**20:.0f}", f"{predicted / measured - 1:+.1%}"]
        )


if __name__ == "__main__":
    main()
