"""From a run to a GGUF file: the folder that llama.cpp's converter reads, the converter, and the quantizer."""

import errno
import os
import shutil
import sys
from pathlib import Path

import safetensors.torch
import torch

from snugtune.inference.export.adapter import MERGE_INSTEAD, adapter_of, public_base
from snugtune.inference.export.gguf import unigram
from snugtune.inference.export.gguf.llama_cpp import CONVERTER, LlamaCpp, complaint
from snugtune.inference.export.json_files import edited_json, write_json
from snugtune.inference.export.tokenizer_files import fix_in_templates
from snugtune.inference.saved import Saved
from snugtune.models.adapter import KEY_PREFIX, WEIGHTS_FILE
from snugtune.models.adapter_config import CONFIG_FILE
from snugtune.spec.disk import as_os_error
from snugtune.spec.errors import InputError, SnugtuneError

NEWER_LLAMA_CPP = "If a newer llama.cpp can do it, name its checkout with --llama-cpp DIR."
AS_A_FOLDER = "Or export a folder for vLLM or transformers, with --out DIR."
_QUESTION = [{"role": "user", "content": "Why?"}]
# A program that fails with less room than this has filled the disk, whatever it says.
_FULL_DISK_BYTES = 2**20


def architecture(saved: Saved) -> str:
    return (saved.source.raw.get("architectures") or [type(saved.source.whole_skeleton()).__name__])[0]


def adds_start_token(saved: Saved) -> bool:
    """Whether the run's prompts begin with the tokenizer's start token, which llama.cpp then puts there itself."""
    prompter = saved.prompter
    ids = prompter.prompt_ids(_QUESTION) if saved.usage.is_chat else prompter.opening_ids("Why?")
    return ids[:1] == [prompter.encoder.tokenizer.bos_token_id] == prompter.encoder.frame()[0]


def adapt_to_converter(saved: Saved, folder: Path) -> None:
    """Changes an exported folder so that llama.cpp will make the run's prompts of it."""
    encoder, source = saved.prompter.encoder, saved.source
    with edited_json(folder / "config.json") as config:
        config["architectures"] = [architecture(saved)]
    with edited_json(folder / "tokenizer_config.json") as settings:
        settings["add_bos_token"] = not source.is_seq2seq and adds_start_token(saved)
        settings["add_eos_token"] = source.is_seq2seq
    if source.is_seq2seq:
        (folder / "tokenizer.model").unlink(missing_ok=True)
        unigram.write_sentencepiece(encoder, source.facts.vocab_size, folder / "spiece.model")
    elif _thinks_only_if_asked(saved):
        fix_in_templates(folder, "enable_thinking", "false")


def _thinks_only_if_asked(saved: Saved) -> bool:
    """llama-server asks every model that can to think, so such a run's prompts would change."""
    tokenizer = saved.prompter.encoder.tokenizer
    if "enable_thinking" not in str(tokenizer.chat_template):
        return False
    usual, asked = (
        tokenizer.apply_chat_template(_QUESTION, tokenize=False, add_generation_prompt=True, **arguments)
        for arguments in ({}, {"enable_thinking": True})
    )
    return usual != asked


def convert(llama_cpp: LlamaCpp, saved: Saved, folder: Path, kind: str, name: str, out: Path) -> None:
    # llama.cpp knows Phi-3's way with spaces after special tokens only by the model's name.
    named = f"--model-name={name} ({public_base(saved)[0]})"
    command = [CONVERTER, folder, "--outfile", out, "--outtype", kind, named]
    # The layers that draft tokens were not tuned, and a text tower is saved without them.
    if architecture(saved).startswith("Qwen3_5") and llama_cpp.converter_knows("--no-mtp"):
        command.append("--no-mtp")
    _run_converter(llama_cpp, command, out, f"{NEWER_LLAMA_CPP} {AS_A_FOLDER}")
    if saved.source.is_seq2seq and (ids := unigram.byte_ids(saved.prompter.encoder)):
        unigram.mark_bytes(out, ids)


def convert_adapter(llama_cpp: LlamaCpp, saved: Saved, base: Path, kind: str, out: Path) -> None:
    """`base` holds the model's config. llama.cpp knows one scale, so the adapter is brought to that."""
    model, folder = saved.source.skeleton(), out.parent / "adapter"
    adapter = adapter_of(saved).on(model)
    tensors = {
        f"{KEY_PREFIX}{layer}.lora_{side}.weight": matrix.contiguous()
        for layer in adapter.layers(model)
        for side, matrix in zip("AB", adapter.pair(layer), strict=True)
    }
    folder.mkdir()
    with as_os_error():
        safetensors.torch.save_file(tensors, folder / WEIGHTS_FILE)
    write_json({"lora_alpha": adapter.alpha}, folder / CONFIG_FILE)
    command = ["convert_lora_to_gguf.py", folder, "--base", base, "--outfile", out, "--outtype", kind]
    _run_converter(llama_cpp, command, out, MERGE_INSTEAD)


def quantize(llama_cpp: LlamaCpp, whole: Path, kind: str, out: Path) -> None:
    log = out.with_name("quantize.log")
    if not llama_cpp.run(
        [llama_cpp.program("llama-quantize"), whole, out, kind, torch.get_num_threads()], log
    ):
        _raise_if_disk_is_full(out.parent)
        raise SnugtuneError(f"llama.cpp's quantizer failed: {complaint(log)}", "Try another --quant.")


def _run_converter(llama_cpp: LlamaCpp, command: list[object], out: Path, fix: str) -> None:
    log = out.with_name("convert.log")
    if llama_cpp.run([sys.executable, llama_cpp.checkout / str(command[0]), *command[1:]], log):
        return
    _raise_if_disk_is_full(out.parent)
    problem = complaint(log)
    if "pre-tokenizer was not recognized" in problem:
        problem = "it does not know how this tokenizer splits text into words"
    raise InputError(f"llama.cpp's converter refuses this model: {problem.rstrip('.')}.", fix)


def _raise_if_disk_is_full(folder: Path) -> None:
    if shutil.disk_usage(folder).free < _FULL_DISK_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
