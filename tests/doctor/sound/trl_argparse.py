# --gpu T4 --model Llama-2-7b-hf
import argparse

import peft
import torch
import transformers
import trl


def options():
    parser = argparse.ArgumentParser()
    parser.add_argument("--base", default="meta-llama/Llama-2-7b-hf")
    parser.add_argument("-b", "--batch-size", type=int, default=4)
    parser.add_argument("--lr", type=float, default="2e-4")
    parser.add_argument("--no-quantize", dest="quantize", action="store_false")
    return parser.parse_args()


def train(args, rows):
    is_modern = torch.cuda.get_device_capability()[0] >= 8
    dtype = torch.bfloat16 if is_modern else torch.float16
    loading = {"dtype": dtype}
    if args.quantize:
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(args.base, **loading)
    config = trl.SFTConfig(
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.lr,
        max_length=512,
        bf16=is_modern,
        fp16=not is_modern,
    )
    adapter = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trl.SFTTrainer(model, config, train_dataset=rows, peft_config=adapter).train()


if __name__ == "__main__":
    from my_data import rows

    train(options(), rows)
