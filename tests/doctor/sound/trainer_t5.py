# --gpu A100-40GB --model flan-t5-large
import torch
from datasets import load_dataset
from peft import LoraConfig, TaskType, get_peft_model
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

NAME = "google/flan-t5-large"
tokenizer = AutoTokenizer.from_pretrained(NAME)


def encode(rows):
    inputs = tokenizer(rows["dialogue"], max_length=256, truncation=True)
    inputs["labels"] = tokenizer(text_target=rows["summary"], max_length=64, truncation=True)["input_ids"]
    return inputs


data = (
    load_dataset("json", data_files="dialogues.jsonl")["train"]
    .select(range(12_000))
    .map(encode, batched=True)
)
model = AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.bfloat16)
model = get_peft_model(model, LoraConfig(r=16, target_modules=["q", "v"], task_type=TaskType.SEQ_2_SEQ_LM))
arguments = Seq2SeqTrainingArguments("out", per_device_train_batch_size=32, learning_rate=1e-3, bf16=True)
Seq2SeqTrainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), data).train()
