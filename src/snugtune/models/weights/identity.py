"""Telling whether a base model is the one that a run started from."""

import contextlib
import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

from snugtune.models.configs import is_dropout, parse_config
from snugtune.models.hub import DOWNLOAD_AGAIN
from snugtune.models.source import ModelSource
from snugtune.models.weights.checkpoint import DTYPES, Checkpoint, Entry, read_header
from snugtune.models.weights.stored import pieces
from snugtune.spec.cache import cache_folder
from snugtune.spec.disk import replace_file
from snugtune.spec.errors import InputError
from snugtune.spec.using import BaseIdentity

_BLOCK_BYTES, _MOST_THREADS = 2**20, 8
# The coarsest clock of a file system. A file that is younger could change again and keep its times.
_SETTLED_SECONDS = 2
_SAMPLES, _SAMPLE_BYTES = 16, 4096
# Digests that runs have recorded spell these types as torch does, and the others as the file does.
_SPELLED = {name: DTYPES[name] for name in ("F64", "F32", "F16", "BF16", "I8", "U8")}
# Settings of a config that change no logit.
_INERT = {
    *("transformers_version", "architectures", "auto_map", "dtype", "torch_dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "tokenizer_class", "task_specific_params"),
    *(
        "initializer_range",
        "initializer_factor",
        "init_std",
        "id2label",
        "label2id",
        "gradient_checkpointing",
    ),
}


def identify(source: ModelSource) -> BaseIdentity:
    config = {key: value for key, value in source.raw.items() if not key.startswith("_")}
    # Strict JSON has no infinity, so it is written as transformers writes it.
    config = json.loads(json.dumps(config), parse_constant=lambda word: {"__float__": word})
    return BaseIdentity(weights=weights_digest(source.checkpoint()), config=config)


def what_changed(then: BaseIdentity, source: ModelSource, is_training: bool = False) -> str | None:
    """A clause for a message, or None. transformers parses both configs, so a spelled-out default is no change."""
    before, now = (_settings(parse_config(source.name, raw).to_dict()) for raw in (then.config, source.raw))
    changes = [
        f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key) and (is_training or not is_dropout(key))
    ]
    if changes:
        return f"in its config.json, {'; '.join(changes[:3])}"
    return None if weights_digest(source.checkpoint()) == then.weights else "its weights differ"


def weights_digest(checkpoint: Checkpoint) -> str:
    """Of every tensor's name, type, shape and bytes, however they are spread over files.

    A file is read once, and is then known by its size and times.
    """
    tensors: dict[str, str] = {}
    for file in checkpoint.files:
        try:
            tensors |= _remembered(checkpoint, file)
        except OSError as error:
            raise InputError(f"{file} cannot be read: {error.strerror}.", DOWNLOAD_AGAIN) from error
    return hashlib.sha256(json.dumps(tensors, sort_keys=True).encode()).hexdigest()


def sampled_fingerprint(checkpoint: Checkpoint) -> str:
    """All that a run of format 1 knows of its base."""
    samples = (
        checkpoint.samples(entry, _SAMPLES, _SAMPLE_BYTES)
        for entry in checkpoint.entries.values()
        if entry.dtype in _SPELLED.values() or entry.file.suffix != ".safetensors"
    )
    digests = {hashlib.sha256(b"".join(each)).digest() for each in samples}
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]


def _settings(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    ignored = _INERT | transformers.GenerationConfig().to_dict().keys() - {"decoder_start_token_id"}
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if key not in ignored and not str(key).startswith("_"):
            flat |= (
                _settings(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
            )
    return flat


def _remembered(checkpoint: Checkpoint, file: Path) -> dict[str, str]:
    # The time of the last change of status also moves when a copy is told to keep the other time.
    status = file.stat()
    stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    memo = cache_folder("weights") / f"{hashlib.sha256(bytes(file.resolve())).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if (saved := json.loads(memo.read_bytes()))["stamp"] == stamp:
            return dict(saved["tensors"])
    is_settled = time.time() - status.st_ctime > _SETTLED_SECONDS
    tensors = _tensor_digests(checkpoint, file)
    if is_settled:
        with contextlib.suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            replace_file(memo, json.dumps({"stamp": stamp, "tensors": tensors}))
    return tensors


def _tensor_digests(checkpoint: Checkpoint, file: Path) -> dict[str, str]:
    if file.suffix != ".safetensors":
        entries = (entry for entry in checkpoint.entries.values() if entry.file == file)
        return {entry.name: _pickled_digest(checkpoint, entry) for entry in entries}
    start, header = read_header(file)

    def digest_of(item: dict[str, Any]) -> str:
        digest = hashlib.sha256(f"{_SPELLED.get(item['dtype'], item['dtype'])} {item['shape']}".encode())
        first, end = item["data_offsets"]
        # Read, not mapped: mapped pages would count as the process's memory.
        with file.open("rb") as stream:
            stream.seek(start + first)
            for place in range(first, end, _BLOCK_BYTES):
                digest.update(stream.read(min(_BLOCK_BYTES, end - place)))
        return digest.hexdigest()

    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        return dict(zip(header, pool.map(digest_of, header.values()), strict=True))


def _pickled_digest(checkpoint: Checkpoint, entry: Entry) -> str:
    digest = hashlib.sha256(f"{entry.dtype} {list(entry.shape)}".encode())
    for _, piece in pieces(checkpoint, entry):
        digest.update(piece.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
