"""The peer's side of using.py: batched greedy `generate` with PEFT's adapter off and on. It computes no score."""

import json
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from running import peak_bytes


def main() -> None:
    folder, answers, batch_size = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    prompts = [json.loads(line)["prompt"] for line in answers.read_text(encoding="utf-8").splitlines()]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    base = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    )
    model = peft.PeftModel.from_pretrained(base, folder).to(device)
    limit = transformers.GenerationConfig.from_pretrained(folder).max_new_tokens
    result: dict[str, Any] = {"base": [], "tuned": [], "seconds": {}}
    for name, switch in (("base", model.disable_adapter), ("tuned", nullcontext)):
        started = time.perf_counter()
        with switch():
            for first in range(0, len(prompts), batch_size):
                inputs = tokenizer(prompts[first : first + batch_size], padding=True, return_tensors="pt")
                output = model.generate(**inputs.to(device), max_new_tokens=limit)
                result[name] += tokenizer.batch_decode(output, skip_special_tokens=True)
        result["seconds"][name] = round(time.perf_counter() - started, 1)
    print(json.dumps(result | {"peak_bytes": peak_bytes()}))


if __name__ == "__main__":
    main()
