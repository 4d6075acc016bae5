"""One side of card_work.py, on an emulated card: TOOL TASK_FILE. The peers import nothing of snugtune's."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

_TARGETS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def snugtune_side(task: dict[str, Any]) -> dict[str, Any]:
    from counted_steps import StepsDoneError, _leave_weights_unread
    from work_meter import Meter

    import snugtune

    _leave_weights_unread()
    meter, plans, codes = Meter(), [], []

    def hear(event: snugtune.Event) -> None:
        plans.extend([event.plan] if event.plan else [])
        codes.extend([event.finding.code] if event.finding else [])
        if event.kind == "step":
            meter.step_done()
        if event.phase == "saving":
            raise StepsDoneError

    options = {name: task[name] for name in ("out", "batch_size", "max_length", "quantize")} | task["options"]
    with contextlib.suppress(StepsDoneError):
        snugtune.train(task["model"], task["rows"], on_event=hear, eval=False, epochs=1, rank=16, **options)
    return meter.result() | {"plan": plans[0].model_dump(mode="json"), "findings": codes}


def peer_side(task: dict[str, Any], is_unsloth: bool) -> dict[str, Any]:
    if is_unsloth:
        # It changes the other libraries, and must come before them.
        from unsloth import FastLanguageModel
    import datasets
    import peft
    import torch
    import transformers
    import trl
    from work_meter import Meter

    is_nf4, checkpoints = task["quantize"] == "nf4", task["peers_checkpoint"]
    lora = {"r": 16, "lora_alpha": 32, "target_modules": _TARGETS}
    if is_unsloth:
        how = {"use_gradient_checkpointing": "unsloth" if checkpoints else False}
        model, _ = FastLanguageModel.from_pretrained(
            task["model"], task["max_length"], load_in_4bit=is_nf4, **how
        )
        model = FastLanguageModel.get_peft_model(model, **lora, **how)
    else:
        nf4 = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
        loading = {
            "dtype": torch.bfloat16,
            "device_map": "cuda",
            "quantization_config": nf4 if is_nf4 else None,
        }
        model = transformers.AutoModelForCausalLM.from_pretrained(task["model"], **loading)
    meter, tokenizer = Meter(), transformers.AutoTokenizer.from_pretrained(task["model"])

    class Counting(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            meter.step_done()

    examples = [
        {"input_ids": [*tokenizer.encode(row["text"]), tokenizer.eos_token_id]} for row in task["rows"]
    ]
    arguments = trl.SFTConfig(
        task["out"],
        per_device_train_batch_size=task["batch_size"],
        gradient_accumulation_steps=1,
        num_train_epochs=1,
        max_length=task["max_length"],
        gradient_checkpointing=checkpoints,
        optim="adamw_torch_fused",
        bf16=True,
        logging_steps=100,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trl.SFTTrainer(
        model=model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(examples),
        processing_class=tokenizer,
        peft_config=None if is_unsloth else peft.LoraConfig(**lora, task_type="CAUSAL_LM"),
        callbacks=[Counting()],
    ).train()
    return meter.result()


if __name__ == "__main__":
    tool, task = sys.argv[1], json.loads(Path(sys.argv[2]).read_text())
    print(json.dumps(snugtune_side(task) if tool == "snugtune" else peer_side(task, tool == "unsloth")))
