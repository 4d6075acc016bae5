"""The peer's side of compare.py: Seq2SeqTrainer with PEFT for an encoder-decoder, TRL or Unsloth for a causal model.

It imports nothing of snugtune's, and reads the very token ids that snugtune trains on.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

# It changes the other libraries, and must come before them.
if "--unsloth" in sys.argv:
    # Or it would copy its source into the current folder.
    os.environ["UNSLOTH_COMPILE_LOCATION"] = str(Path(sys.argv[1]).with_name("unsloth"))
    import unsloth

import datasets
import peft
import torch
import transformers
from running import peak_bytes


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        # The first step's start, and each step's end.
        self.times: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.times = self.times or [time.time()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.time())


class WarmUp(transformers.TrainerCallback):
    """Passes that change no weight, like snugtune's rehearsal, so that first uses and compiling are not timed."""

    def __init__(self, trainer: Any, micro_batches: int | None) -> None:
        self._trainer, self._micro_batches = trainer, micro_batches
        self.span = (0.0, 0.0)

    def on_train_begin(self, *_: Any, **given: Any) -> None:
        trainer, started = self._trainer, time.time()
        trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
        for batch in itertools.islice(given["train_dataloader"], self._micro_batches):
            trainer.training_step(trainer.model_wrapped, batch, (batch["labels"] != -100).sum())
        trainer.model.zero_grad()
        self.span = (started, time.time())


def main() -> None:
    task = json.loads(Path(sys.argv[1]).read_text())
    is_seq2seq, dtype = task["is_seq2seq"], task["dtype"]
    transformers.set_seed(task["seed"])
    kind = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    loading: dict[str, Any] = {"dtype": torch.bfloat16 if dtype == "bf16" else torch.float32}
    if task["dropout"] is not None:
        loading["dropout_rate" if is_seq2seq else "attention_dropout"] = task["dropout"]
    if task["quantize"] == "nf4":
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.float16 if dtype == "fp16" else loading["dtype"],
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(task["model"])
    task_type = "SEQ_2_SEQ_LM" if is_seq2seq else "CAUSAL_LM"
    targets = task.get("lora", {"target_modules": "all-linear"})
    lora = peft.LoraConfig(r=16, lora_alpha=32, task_type=task_type, **targets)
    if task["tuning"] == "unsloth":
        how = {"use_gradient_checkpointing": False}
        model, _ = unsloth.FastLanguageModel.from_pretrained(
            task["model"], task["max_length"], loading["dtype"], task["quantize"] == "nf4", **how
        )
        # Its default targets are all the linear layers of a model like Llama.
        model, lora = unsloth.FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32, **how), None
    else:
        model = kind.from_pretrained(task["model"], **loading)
    settings = {
        "output_dir": task["out"],
        "per_device_train_batch_size": task["micro_batch"],
        "gradient_accumulation_steps": task["batch_size"] // task["micro_batch"],
        "learning_rate": task["lr"],
        "num_train_epochs": 1,
        "gradient_checkpointing": False,
        "train_sampling_strategy": "group_by_length" if "grouped" in task["tuning"] else "random",
        "torch_compile": "compiled" in task["tuning"],
        "bf16": dtype == "bf16" and torch.cuda.is_available(),
        "fp16": dtype == "fp16",
        "seed": task["seed"],
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    stopwatch = Stopwatch()
    common = {"train_dataset": datasets.Dataset.from_list(task["examples"]), "callbacks": [stopwatch]}
    if is_seq2seq:
        arguments = transformers.Seq2SeqTrainingArguments(**settings)
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        model = peft.get_peft_model(model, lora)
        trainer = transformers.Seq2SeqTrainer(model, arguments, data_collator=collator, **common)
    else:
        import trl

        arguments = trl.SFTConfig(**settings, max_length=None)
        trainer = trl.SFTTrainer(model, arguments, processing_class=tokenizer, peft_config=lora, **common)
    trainer.add_callback(warm_up := WarmUp(trainer, None if settings["torch_compile"] else 1))
    trainer.train()
    trainer.model.save_pretrained(Path(task["out"]) / "model")
    print(json.dumps({"step_times": stopwatch.times, "warm_up": warm_up.span, "peak_bytes": peak_bytes()}))


if __name__ == "__main__":
    main()
