"""The command that serves an export with an OpenAI-compatible API."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from snugtune.inference.export.adapter import adapter_of, unfit_for_vllm
from snugtune.inference.saved import Saved

# vLLM takes no other limits on an adapter's rank.
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def shell_line(*words: object) -> str:
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)(list(map(str, words)))


def for_folder(saved: Saved, folder: Path) -> str | None:
    """None for an encoder-decoder, which neither server runs."""
    if saved.source.is_seq2seq:
        return None
    return shell_line("vllm" if shutil.which("vllm") else "transformers", "serve", as_argument(folder))


def for_adapter(saved: Saved, folder: Path) -> str | None:
    rank = next((each for each in _VLLM_RANKS if each >= adapter_of(saved).rank), None)
    if saved.source.is_seq2seq or unfit_for_vllm(saved) or rank is None:
        return None
    path = str(folder.absolute())
    # vLLM cannot read the short form if the path has one of its separators.
    module = json.dumps({"name": "tuned", "path": path}) if set(path) & set("=,") else f"tuned={path}"
    revision = ["--revision", saved.source.commit] if saved.source.commit else []
    # vLLM would take the base's tokenizer, which may lack the run's template.
    return shell_line(
        *("vllm", "serve", saved.base_name, *revision, "--tokenizer", as_argument(folder), "--enable-lora"),
        *("--max-lora-rank", rank, "--lora-modules", module),
    )


def program_for(saved: Saved) -> str:
    """llama-server does not run an encoder. The other answers one prompt."""
    return "llama-completion" if saved.source.is_seq2seq else "llama-server"


def template_beside(saved: Saved, file: Path, is_adapter: bool) -> Path | None:
    """An adapter's GGUF has no place for the chat template."""
    has_one = saved.prompter.encoder.tokenizer.chat_template and not saved.source.is_seq2seq
    return file.with_suffix(".jinja") if is_adapter and has_one else None


def for_gguf(saved: Saved, file: Path, is_adapter: bool, program: str | None = None) -> str:
    """`program` is the whole path of the one that was used, which is printed unless PATH leads to it."""
    name, file = program_for(saved), as_argument(file)
    words = [program if program and shutil.which(name) != program else name]
    words += ["-m", *(["BASE.gguf", "--lora", _as_csv_field(str(file))] if is_adapter else [str(file)])]
    if saved.source.is_seq2seq:
        return shell_line(*words, "-no-cnv", "--no-escape", "--temp", 0, "-p", "PROMPT")
    template = template_beside(saved, file, is_adapter)
    return shell_line(*words, "--jinja", *(["--chat-template-file", template] if template else []))


def _as_csv_field(text: str) -> str:
    """llama.cpp reads --lora as a row of CSV."""
    return '"' + text.replace('"', '""') + '"' if set(text) & set(',"') else text


def as_argument(path: Path) -> Path:
    """So that it is not read as a flag."""
    return path.absolute() if str(path).startswith("-") else path
