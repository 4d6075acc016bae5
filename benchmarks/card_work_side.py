"""One side of card_work.py: TOOL TASK_FILE. The peers import nothing of snugtune's.

A task that gives `steps` is timed, and any other has its work counted by the emulator.
"""

import contextlib
import json
import sys
import time
from pathlib import Path
from typing import Any

_TARGETS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
# snugtune plans for a run this many times as long as the one that is timed, and so for its steady pace.
_PLANNED_EPOCHS = 50


class Stopwatch:
    """It waits for the card only before and after the timed steps, so that a tool may run ahead between them."""

    def __init__(self, warm_steps: int, timed_steps: int) -> None:
        self._warm_steps, self._timed_steps = warm_steps, timed_steps
        self._steps, self._times, self._allocated = 0, list[float](), 0

    def step_done(self) -> None:
        import torch

        self._steps += 1
        if self._steps - self._warm_steps in (0, self._timed_steps):
            torch.cuda.synchronize()
            self._times.append(time.perf_counter())
            self._allocated = torch.cuda.max_memory_allocated()

    def result(self) -> dict[str, float]:
        start, end = self._times
        return {"step_seconds": (end - start) / self._timed_steps, "allocated": self._allocated}


def meter_for(task: dict[str, Any]) -> Any:
    if "steps" in task:
        return Stopwatch(*task["steps"])
    from work_meter import Meter

    return Meter()


def snugtune_side(task: dict[str, Any]) -> dict[str, Any]:
    from counted_steps import StepsDoneError, _leave_weights_unread

    import snugtune

    is_timed = "steps" in task
    if not is_timed:
        _leave_weights_unread()
    meter, plans, codes = meter_for(task), [], []

    def hear(event: snugtune.Event) -> None:
        plans.extend([event.plan] if event.plan else [])
        codes.extend([event.finding.code] if event.finding else [])
        if event.kind == "step":
            meter.step_done()
            if event.step * task["batch_size"] == len(task["rows"]):
                raise StepsDoneError

    options = {name: task[name] for name in ("out", "batch_size", "max_length", "quantize")} | task["options"]
    options |= {"eval": False, "epochs": _PLANNED_EPOCHS if is_timed else 1, "rank": 16}
    with contextlib.suppress(StepsDoneError):
        snugtune.train(task["model"], task["rows"], on_event=hear, **options)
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

    is_nf4, checkpoints = task["quantize"] == "nf4", task["peers_checkpoint"]
    is_bf16 = task.get("dtype", "bf16") == "bf16"
    dtype = torch.bfloat16 if is_bf16 else torch.float16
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
            bnb_4bit_compute_dtype=dtype,
        )
        loading = {
            "dtype": dtype,
            "device_map": "cuda",
            "quantization_config": nf4 if is_nf4 else None,
        }
        model = transformers.AutoModelForCausalLM.from_pretrained(task["model"], **loading)
    meter, tokenizer = meter_for(task), transformers.AutoTokenizer.from_pretrained(task["model"])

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
        bf16=is_bf16,
        fp16=not is_bf16,
        logging_steps=100,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = trl.SFTTrainer(
        model=model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(examples),
        processing_class=tokenizer,
        peft_config=None if is_unsloth else peft.LoraConfig(**lora, task_type="CAUSAL_LM"),
        callbacks=[Counting()],
    )
    # TRL gives a quantized model bf16 adapters, whose gradients fp16's scaler refuses.
    for each in () if is_bf16 else trainer.model.parameters():
        each.data = each.data.float() if each.requires_grad else each.data
    trainer.train()
    return meter.result()


if __name__ == "__main__":
    tool, task = sys.argv[1], json.loads(Path(sys.argv[2]).read_text())
    if tool == "rate":
        from compare import matmul_rate

        print(json.dumps({"rate": matmul_rate(task["dtype"])}))
    else:
        print(json.dumps(snugtune_side(task) if tool == "snugtune" else peer_side(task, tool == "unsloth")))
