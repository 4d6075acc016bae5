"""Seconds for one prompt at a time: `generate`, a model that stays loaded, and stock transformers with PEFT."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from running import print_header, print_row

import snugtune


def timed(answer: Callable[[str], str], prompts: list[str]) -> tuple[float, list[str]]:
    """The median, after a first call that is not counted."""
    answer(prompts[0])
    seconds, texts = [], []
    for prompt in prompts:
        started = time.perf_counter()
        texts.append(answer(prompt).strip())
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), texts


def compare(run: Path, count: int) -> None:
    lines = (run / "predictions.jsonl").read_text(encoding="utf-8").splitlines()[:count]
    prompts = [json.loads(line)["prompt"] for line in lines]
    # Stock transformers knows no labels, so no side is held to them.
    found = {"generate": timed(lambda text: snugtune.generate(run, text, hold_to_labels=False).text, prompts)}
    with snugtune.load(run, hold_to_labels=False) as model:
        found["load"] = timed(lambda text: model.generate(text).text, prompts)
    stock, tokenizer = snugtune.load_stock(run)

    def by_stock(text: str) -> str:
        output = stock.generate(**tokenizer(text, return_tensors="pt").to(stock.device))
        return tokenizer.decode(output[0], skip_special_tokens=True)

    found["load_stock"] = timed(by_stock, prompts)
    print_header("Way", "Seconds a prompt", "Answers that are stock's")
    for name, (seconds, texts) in found.items():
        same = sum(map(str.__eq__, texts, found["load_stock"][1]))
        print_row([name, f"{seconds:.2f}", f"{same} of {len(prompts)}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="An evaluated run of an encoder-decoder.")
    parser.add_argument("--prompts", type=int, default=7)
    arguments = parser.parse_args()
    compare(arguments.run, arguments.prompts)
