"""The commands and Python snippets in the README and the manual work as they are written.

A page is run from top to bottom in a folder of its own, where each hub name is a folder that holds a tiny model.
"""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import transformers
import typer
from feedback import labelled, pairs
from peft import PeftModel

import snugtune
from snugtune.cli.main import app

ROOT = Path(__file__).resolve().parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

# How each other command starts, and why it is not run.
NOT_RUN = {
    "snugtune export": "to GGUF or a hub: see `is_run`",
    "pip install": "it changes the environment; benchmarks/installs.py does it in new ones",
    "python3 -m venv": "it makes an environment",
    "source": "it enters that environment",
    "ollama run": "it needs an export to GGUF",
    "make": "it installs, or runs these tests",
    "torchrun --nnodes": "it needs several hosts; benchmarks/two_machines.py makes two",
    "tensorboard": "it serves until it is stopped",
    "python benchmarks/": "it takes minutes, on real models and data",
}
# Every other command must end with 0.
EXIT_CODES = {"error.log": 1}

MODELS = {
    "MODEL": "llama",
    "google/flan-t5-small": "flan-t5",
    "google/flan-t5-base": "flan-t5",
    "google/flan-t5-large": "flan-t5",
    "google/flan-ul2": "ul2",
    "google-t5/t5-11b": "t5",
    "HuggingFaceTB/SmolLM2-135M": "llama",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "Qwen/Qwen3-8B": "llama",
    "Qwen/Qwen3.5-9B": "llama",
    "Qwen/Qwen3.5-35B-A3B": "qwen3-moe",
    "meta-llama/Llama-2-7b-hf": "llama",
    "stabilityai/stablelm-2-1_6b": "stablelm",
}
DATA_FILES = ("DATA", "train.jsonl", "test.jsonl", "more.jsonl", "sql.jsonl", "examples/sql.jsonl")
SCRIPT = """
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

model = get_peft_model(AutoModelForCausalLM.from_pretrained("MODEL"), LoraConfig(task_type="CAUSAL_LM"))
Trainer(model, TrainingArguments("out", max_steps=2), train_dataset=rows).train()
"""
FILES = {
    "train.py": SCRIPT,
    "notebook.ipynb": json.dumps({"nbformat": 4, "cells": [{"cell_type": "code", "source": SCRIPT}]}),
    "ds_config.json": json.dumps({"zero_optimization": {"stage": 2}}),
    "run.sh": "torchrun --nproc_per_node 8 train.py\n",
    "error.log": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n",
}
# What a page takes its reader to have already.
PAGE_FILES = {
    "coming-from.md": {
        "axolotl.yaml": re.split("```(?:yaml)?", PAGES["coming-from.md"].read_text(encoding="utf-8"))[1]
    },
    "preferences.md": {
        "pairs.jsonl": "".join(json.dumps(row) + "\n" for row in pairs(70)),
        "labelled.jsonl": "".join(json.dumps(row) + "\n" for row in labelled(12)),
    },
    "watching.md": {
        "train.py": "",
        "Makefile": "all:\n",
        "job.yaml": "model: MODEL\ndata: DATA\nmax_steps: 2\n",
    },
}
EARLIER_COMMANDS = {
    "memory.md": ["train MODEL DATA --rope-scaling 4 --max-steps 2 --no-eval --out RUN"],
    "shipping.md": ["train examples/sql.yaml --out runs/mine"],
    "using.md": ["train examples/sql.yaml --out runs/sql"],
    "watching.md": ["train job.yaml --out runs/first", "train job.yaml --lr 0.001 --out runs/second"],
}
PYTHON_NAMES = {
    "snugtune": snugtune,
    "AutoConfig": transformers.AutoConfig,
    "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
    "PeftModel": PeftModel,
    "BASE": "MODEL",
    "schema": "books(language)",
    "questions": ["How many books are Dutch?"],
}


def steps_of(page):
    """In order, each shell command as a list of words and each Python snippet as text."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.M | re.S)
    for language, block in blocks:
        if language == "python":
            yield block
        elif language in ("sh", "console"):
            lines = block.replace("\\\n", " ").splitlines()
            if language == "console":
                lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
            for part in (part for line in lines for part in line.split(" && ")):
                if words := shlex.split(part, comments=True):
                    yield words[: words.index(">")] if ">" in words else words


def is_run(step):
    # tests/inference/export runs these, with tokenizers that llama.cpp knows and a hub on loopback.
    ships = any(word.endswith(".gguf") or word == "--push" for word in step)
    return isinstance(step, str) or (step[0] == "snugtune" and not ships)


def write_stand_ins(folder, page, tiny_model):
    shutil.copytree(ROOT / "examples", folder / "examples")
    for name, family in MODELS.items():
        shutil.copytree(tiny_model(family), folder / name)
    rows = (ROOT / "examples/sql.jsonl").read_text(encoding="utf-8").splitlines(keepends=True)[:12]
    for name, text in (dict.fromkeys(DATA_FILES, "".join(rows)) | FILES | PAGE_FILES.get(page, {})).items():
        (folder / name).write_text(text, encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if any(steps_of(page))])
def test_every_command_parses(page):
    commands = typer.main.get_command(app).commands
    for step in steps_of(page):
        if isinstance(step, str):
            compile(step, page, "exec")
            continue
        assert is_run(step) or " ".join(step).startswith(tuple(NOT_RUN)), f"add {step} to NOT_RUN"
        if step[:1] == ["python"] and step[1].endswith(".py"):
            assert (ROOT / step[1]).is_file()
        if "snugtune" in step:
            name, *arguments = step[step.index("snugtune") + 1 :]
            commands[name].make_context(name, arguments)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=() if page == "README.md" else pytest.mark.slow)
        for page in PAGES
        if any(map(is_run, steps_of(page)))
    ],
)
def test_the_page_runs(page, command, tiny_model, tmp_path, monkeypatch):
    write_stand_ins(tmp_path, page, tiny_model)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("WANDB_MODE", "offline")
    earlier = [["snugtune", *shlex.split(line)] for line in EARLIER_COMMANDS.get(page, ())]
    names = dict(PYTHON_NAMES)
    for step in filter(is_run, [*earlier, *steps_of(page)]):
        if isinstance(step, str):
            exec(compile(step, page, "exec"), names)
            continue
        code, _, errors = command(*step[1:])
        assert code == max(EXIT_CODES.get(word, 0) for word in step), f"{shlex.join(step)}\n{errors}"
