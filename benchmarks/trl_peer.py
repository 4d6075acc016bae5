"""The peer's side of against_trl.py. It imports nothing of snugtune's, and reads the very token ids that that does."""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from peer import Stopwatch
from running import peak_bytes
from spread_reward import reward


class TokenizedDpo(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset


def main() -> None:
    task = json.loads(Path(sys.argv[1]).read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(task["model"], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(task["model"])
    is_dpo, rows, sampled = task["objective"] == "dpo", task["examples"], []
    settings = {
        "output_dir": task["out"],
        "per_device_train_batch_size": task["micro_batch"],
        # GRPO's batch counts answers.
        "gradient_accumulation_steps": task["batch_size"] * (1 if is_dpo else 8) // task["micro_batch"],
        "learning_rate": 1e-5,
        "num_train_epochs": 1,
        "gradient_checkpointing": False,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    common = {
        "processing_class": tokenizer,
        "peft_config": peft.LoraConfig(
            r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        "callbacks": [stopwatch := Stopwatch()],
    }

    def counting_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        sampled.extend(map(len, completion_ids))
        return reward(completion_ids)

    if is_dpo:
        arguments = trl.DPOConfig(**settings, max_length=None)
        trainer = TokenizedDpo(
            model, args=arguments, train_dataset=datasets.Dataset.from_list(rows), **common
        )
    else:
        prompts = [{"prompt": tokenizer.decode(each["prompt_ids"])} for each in rows]
        assert tokenizer(prompts[0]["prompt"])["input_ids"] == rows[0]["prompt_ids"]
        arguments = trl.GRPOConfig(**settings, num_generations=8, max_completion_length=task["answer_length"])
        trainer = trl.GRPOTrainer(
            model, counting_reward, arguments, datasets.Dataset.from_list(prompts), **common
        )
    # So that first uses are not timed, as in snugtune's check on loading.
    trainer.model(input_ids=(ids := torch.tensor([rows[0]["prompt_ids"]])), labels=ids).loss.backward()
    trainer.model.zero_grad()
    trainer.train()
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    span = stopwatch.times[0], stopwatch.times[-1]
    print(json.dumps({"span": span, "sampled": sum(sampled), "losses": losses, "peak_bytes": peak_bytes()}))


if __name__ == "__main__":
    main()
