"""A model's weight files, read a tensor at a time without mapping them into memory."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from snugtune.models.hub import DOWNLOAD_AGAIN
from snugtune.models.weights.old_pickle import places_in
from snugtune.spec.errors import InputError
from snugtune.spec.hub import fetch, is_cached, resolve_commit

# Casting goes through a buffer of this size, so loading peaks no higher than the loaded model.
READ_PIECE_BYTES = 2**24
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


@dataclass(frozen=True)
class Entry:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    # Of the tensor's bytes in the file; None in torch's zip format, which is mapped.
    offset: int | None
    # Where the numbers do not lie row by row.
    stride: tuple[int, ...] | None = None


class Checkpoint:
    def __init__(self, model: str, files: list[Path] | None = None, commit: str | None = None) -> None:
        """Downloads the files if they are not cached."""
        self.model, self.files = model, files or _weight_files(model, commit or resolve_commit(model))
        self.entries: dict[str, Entry] = {}
        # The rows and columns that share a scale in FP8, which only the config tells for certain.
        self.fp8_block: tuple[int, int] | None = None
        for file in self.files:
            self.entries.update(
                _list_safetensors(file) if file.suffix == ".safetensors" else _list_pickle(file)
            )

    def read(self, entry: Entry) -> Tensor:
        tensor = torch.empty(entry.shape, dtype=entry.dtype)
        self.read_into(entry, tensor)
        return tensor

    def read_rows(self, entry: Entry, rows: range) -> Tensor:
        if entry.offset is None or entry.stride is not None:
            whole = self.read(entry) if entry.stride else _map_zip(entry.file)[entry.name].detach()
            return whole[rows.start : rows.stop : rows.step].clone()
        if rows.step > 1:
            return torch.cat([self.read_rows(entry, range(row, row + 1)) for row in rows])
        offset = entry.offset + rows.start * math.prod(entry.shape[1:]) * entry.dtype.itemsize
        return self.read(replace(entry, shape=(len(rows), *entry.shape[1:]), offset=offset))

    def read_one(self, index: int, entry: Entry) -> Tensor:
        """Of the tensors that an entry stacks."""
        return self.read_rows(entry, range(index, index + 1))[0]

    def samples(self, entry: Entry, count: int, size: int) -> list[bytes]:
        """`count` stretches of `size` bytes, from the tensor's start to its end."""
        total = math.prod(entry.shape) * entry.dtype.itemsize
        starts = sorted({max(0, total - size) * number // (count - 1) for number in range(count)})
        if entry.offset is None or entry.stride is not None:
            tensor = self.read(entry) if entry.stride else _map_zip(entry.file)[entry.name].detach()
            data = tensor.reshape(-1).view(torch.uint8).numpy()
            return [data[start : start + size].tobytes() for start in starts]
        with entry.file.open("rb") as file:
            return [file.read(min(size, total)) for start in starts if file.seek(entry.offset + start)]

    def read_into(self, entry: Entry, target: Tensor) -> None:
        """Fill a contiguous tensor of any dtype, on any device."""
        if entry.offset is None:
            # Opened anew each time, so that the pages of the mapping are given back.
            target.copy_(_map_zip(entry.file)[entry.name].reshape(target.shape))
            return
        if entry.stride is not None:
            span = 1 + sum((size - 1) * step for size, step in zip(entry.shape, entry.stride, strict=True))
            flat = self.read(replace(entry, shape=(span,), stride=None))
            target.copy_(flat.as_strided(entry.shape, entry.stride).reshape(target.shape))
            return
        is_direct = target.dtype == entry.dtype and target.device.type == "cpu"
        piece_size = READ_PIECE_BYTES // entry.dtype.itemsize
        buffer = (
            None if is_direct else torch.empty(min(piece_size, math.prod(entry.shape)), dtype=entry.dtype)
        )
        with entry.file.open("rb") as file:
            file.seek(entry.offset)
            for piece in target.view(-1).split(piece_size):
                landing = piece if buffer is None else buffer[: len(piece)]
                if file.readinto(landing.view(torch.uint8).numpy().data) != landing.nbytes:
                    raise InputError(f"{entry.file} ends in the middle of {entry.name}.", DOWNLOAD_AGAIN)
                if landing is not piece:
                    piece.copy_(landing)


def is_downloaded(model: str, commit: str | None) -> bool:
    """For a model in several files, it is enough that the download has begun."""
    return Path(model).is_dir() or any(is_cached(model, name, commit) for name in _WEIGHT_FILES)


def _weight_files(model: str, commit: str | None) -> list[Path]:
    # What is cached comes first, so that it needs no hub.
    for name in sorted(_WEIGHT_FILES, key=lambda name: not (commit and is_cached(model, name, commit))):
        if path := fetch(model, name, commit):
            is_index = name.endswith(".json")
            return [_shard(model, shard, commit) for shard in _shard_names(path)] if is_index else [path]
    raise InputError(
        f"The model {model} has no weights here: neither model.safetensors nor pytorch_model.bin was found.",
        "Give a folder that holds them, or a hub name that can be reached. `snugtune plan` needs no weights.",
    )


def _shard_names(index: Path) -> list[str]:
    try:
        return sorted({Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} does not list the model's files.", DOWNLOAD_AGAIN) from error


def _shard(model: str, name: str, commit: str | None) -> Path:
    if path := fetch(model, name, commit):
        return path
    raise InputError(
        f"The model {model} lacks its file {name}, or it could not be downloaded.", DOWNLOAD_AGAIN
    )


def read_header(file: Path) -> tuple[int, dict[str, Any]]:
    """Where a safetensors file's data starts, and what it says of each tensor."""
    try:
        # The library checks the header against the file, but does not tell where tensors lie.
        with safe_open(file, framework="np"), file.open("rb") as stream:
            size = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(size))
    except (SafetensorError, OSError) as error:
        raise InputError(f"{file} is damaged or incomplete: {error}", DOWNLOAD_AGAIN) from error
    header.pop("__metadata__", None)
    return 8 + size, header


def _list_safetensors(file: Path) -> dict[str, Entry]:
    start, header = read_header(file)
    return {
        name: Entry(file, name, tuple(item["shape"]), DTYPES[item["dtype"]], start + item["data_offsets"][0])
        for name, item in header.items()
        if item["dtype"] in DTYPES
    }


def _list_pickle(file: Path) -> dict[str, Entry]:
    try:
        with file.open("rb") as stream:
            is_zip = stream.read(2) == b"PK"
        if is_zip:
            tensors = {name: value for name, value in _map_zip(file).items() if isinstance(value, Tensor)}
            return {
                name: Entry(file, name, tuple(each.shape), each.dtype, None) for name, each in tensors.items()
            }
        entries = {}
        for name, (shape, stride, dtype, offset) in places_in(file).items():
            is_plain = torch.empty_strided(shape, stride, device="meta").is_contiguous()
            entries[name] = Entry(file, name, shape, dtype, offset, None if is_plain else stride)
        return entries
    except Exception as error:
        raise InputError(
            f"{file} is damaged, or holds more than tensors, and such a file is never unpickled.",
            "Use the model's safetensors version.",
        ) from error


def _map_zip(file: Path) -> dict[str, Tensor]:
    return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=True))
