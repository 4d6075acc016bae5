"""What a GGUF export needs of the model and of memory, found out before the work."""

import psutil

from snugtune.inference.export.adapter import MERGE_INSTEAD, beyond_lora
from snugtune.inference.export.gguf import unigram
from snugtune.inference.export.gguf.converting import AS_A_FOLDER, NEWER_LLAMA_CPP, architecture
from snugtune.inference.export.gguf.llama_cpp import LlamaCpp
from snugtune.inference.export.gguf.prompts import Prompt
from snugtune.inference.export.gguf.proof import KEEP_ANYWAY
from snugtune.inference.saved import Saved
from snugtune.inference.serving.planning import Deployment
from snugtune.spec.errors import DoesNotFitError, InputError
from snugtune.spec.findings import Finding
from snugtune.spec.units import format_size

# The converter imports torch and transformers. It holds one tensor at a time, in several forms.
_CONVERTER_BYTES, _CONVERTER_BYTES_PER_NUMBER = 500 * 2**20, 10
_SERVER_BYTES, _STATE_TOKENS = 250 * 2**20, 256


def require_convertible(saved: Saved, llama_cpp: LlamaCpp, is_adapter: bool) -> None:
    if is_adapter and (reason := beyond_lora(saved)):
        raise InputError(f"llama.cpp cannot load this adapter: {reason}.", MERGE_INSTEAD)
    if not llama_cpp.converter_knows(name := architecture(saved)):
        raise InputError(
            f"llama.cpp does not support the architecture {name}.", f"{NEWER_LLAMA_CPP} {AS_A_FOLDER}"
        )
    if saved.source.is_seq2seq and not unigram.is_unigram(saved.prompter.encoder):
        raise InputError(
            "llama.cpp runs T5 only with a SentencePiece tokenizer, and this run has another.", AS_A_FOLDER
        )


def check_characters(saved: Saved, prompts: list[Prompt]) -> list[Finding]:
    """llama.cpp has all of a T5's repaired tokenizer, except that it cannot spell a prompt's character in bytes."""
    encoder = saved.prompter.encoder
    as_bytes = unigram.byte_ids(encoder) if saved.source.is_seq2seq else set()
    limit = "llama.cpp reads a character that T5 has no token for as <unk>, where the run reads its bytes"
    for prompt in prompts:
        if ids := [each for each in prompt.ids if each in as_bytes]:
            message = f"{limit}. The prompt in {prompt.where} has {encoder.decode(ids)[:1]!r}."
            raise InputError(message, f"{KEEP_ANYWAY} {AS_A_FOLDER}")
    message = f"In a prompt, {limit}. ASCII, and every character of an answer, are not affected."
    fix = "For prompts in other scripts, export a folder and use transformers."
    return [Finding(code="gguf-unknown-characters", severity="warning", message=message, fix=fix)] * bool(
        as_bytes
    )


def require_memory_to_convert(saved: Saved, deployment: Deployment) -> None:
    needed = _resident_bytes() + _CONVERTER_BYTES + _CONVERTER_BYTES_PER_NUMBER * _largest_tensor(saved)
    if needed > (given := _host_bytes(deployment)):
        raise DoesNotFitError(
            f"Converting to GGUF needs about {format_size(needed)} of memory, and there is {format_size(given)}.",
            "Allow more with --memory, or close other programs.",
        )


def slots_that_fit(saved: Saved, deployment: Deployment, file_bytes: int, tokens: int) -> int:
    """How many prompts of so many tokens llama.cpp can hold beside the model. It widens one matrix at a time."""
    room = (
        _host_bytes(deployment) - _resident_bytes() - _SERVER_BYTES - file_bytes - 4 * _largest_tensor(saved)
    )
    # Keys and values in 16 bits, as wide as the model at most. A hybrid's state is as large as a few hundred.
    width = saved.source.skeleton().get_input_embeddings().weight.shape[1]
    return max(0, room // (4 * (tokens + _STATE_TOKENS) * saved.source.layer_count * width))


def _largest_tensor(saved: Saved) -> int:
    return max(each.numel() for each in saved.source.skeleton().parameters())


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def _host_bytes(deployment: Deployment) -> int:
    hardware = deployment.devices[0]
    return hardware.memory_bytes if hardware.kind == "cpu" else hardware.ram_bytes or 2**62
