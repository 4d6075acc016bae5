"""Tokenized examples in flat files, written once and memory-mapped afterwards."""

import contextlib
import hashlib
import io
import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from snugtune.data.corpus import Corpus
from snugtune.spec.cache import cache_folder

_FORMAT_VERSION = 1
_UNUSED_SECONDS = 30 * 24 * 3600
_ABANDONED_SECONDS = 24 * 3600


class Kind(IntEnum):
    CONVERSATION = 0
    DOCUMENT = 1
    PAIR = 2
    PAIR_WITH_HISTORY = 3


# `opening`, `content` and `group` are hashes: of the first question, the whole record and its group (or 0).
# `prompt_length` and `fork` are 0 but in a preference pair: see `Corpus.forks`.
ROW = np.dtype(
    [
        ("length", "<i4"),
        ("source_length", "<i4"),
        ("trained_count", "<i4"),
        ("prompt_length", "<i4"),
        ("fork", "<i4"),
        ("kind", "<i2"),
        ("is_bad", "<i2"),
        ("line", "<i8"),
        ("opening", "<i8"),
        ("content", "<i8"),
        ("group", "<i8"),
    ]
)
_ARRAYS: dict[str, np.dtype[Any]] = {"tokens": np.dtype("<i4"), "trained": np.dtype(np.bool_), "table": ROW}


@dataclass(frozen=True)
class Store:
    key: str
    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]
    table: NDArray[Any]
    # How often each id is trained, for the ids that are.
    trained_ids: dict[int, int]
    largest_id: int
    # What the builder returned, as JSON data.
    notes: dict[str, Any]

    def corpus(self) -> Corpus:
        offsets = np.concatenate([[0], np.cumsum(self.table["length"], dtype=np.int64)])
        sources, counts = np.array(self.table["source_length"]), np.array(self.table["trained_count"])
        table, rows = self.table, np.arange(len(counts), dtype=np.int64)
        forks = np.stack([table["prompt_length"], table["fork"]], axis=1) if table["fork"].any() else None
        is_bad = table["is_bad"] > 0 if table["is_bad"].any() else None
        return Corpus(self.tokens, self.trained, offsets, sources, counts, rows, forks, is_bad)


class Writer:
    def __init__(self, files: dict[str, BinaryIO]) -> None:
        self._files = files
        self.checksums = dict.fromkeys(files, 0)
        self.trained_ids = np.zeros(0, dtype=np.int64)
        self.largest_id = 0

    def add(self, tokens: NDArray[np.int32], trained: NDArray[np.bool_], table: NDArray[Any]) -> None:
        """Append whole examples."""
        for name, array in (("tokens", tokens), ("trained", trained), ("table", table)):
            data = array.astype(_ARRAYS[name], copy=False).tobytes()
            self._files[name].write(data)
            self.checksums[name] = zlib.crc32(data, self.checksums[name])
        # `bincount` would widen a copy of them all.
        counts = np.zeros(int(tokens.max(initial=0)) + 1, np.int64)
        np.add.at(counts, tokens[trained], 1)
        if len(counts) > len(self.trained_ids):
            self.trained_ids = np.pad(self.trained_ids, (0, len(counts) - len(self.trained_ids)))
        self.trained_ids[: len(counts)] += counts
        self.largest_id = max(self.largest_id, int(tokens.max(initial=0)))


Builder = Callable[[Writer], dict[str, Any]]


@cache
def _code_version() -> int:
    """Changes with the code that reads and tokenizes, so that a mended fault never lives on in the cache."""
    here = Path(__file__).parent
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(here.parent.glob("*/**/*.py"))))


def key_of(*parts: Any) -> str:
    return hashlib.sha256(
        json.dumps([_FORMAT_VERSION, _code_version(), *parts], sort_keys=True, default=str).encode()
    ).hexdigest()[:32]


def cached(key: str, build: Builder) -> Store:
    """The store under this key: built if absent or damaged, and kept in memory if it cannot be saved."""
    folder = cache_folder("tokens") / key
    store = _load(folder)
    if store is None:
        with contextlib.suppress(OSError):
            _save(folder, build)
            store = _load(folder)
    return store or _in_memory(key, build)


def joined(stores: list[Store]) -> Store:
    def write(writer: Writer) -> dict[str, Any]:
        for store in stores:
            for start in range(0, len(store.tokens), 1 << 20):
                piece = slice(start, start + (1 << 20))
                writer.add(store.tokens[piece], store.trained[piece], store.table[: 0 if start else None])
        return {}

    return cached(key_of("joined", [store.key for store in stores]), write)


def _run(build: Builder, files: dict[str, BinaryIO]) -> str:
    writer = Writer(files)
    notes = build(writer)
    trained_ids = [
        [int(token), int(writer.trained_ids[token])] for token in np.flatnonzero(writer.trained_ids)
    ]
    return json.dumps([writer.checksums, trained_ids, writer.largest_id, notes])


def _in_memory(key: str, build: Builder) -> Store:
    buffers = {name: io.BytesIO() for name in _ARRAYS}
    _, trained_ids, largest_id, notes = json.loads(_run(build, dict(buffers)))
    tokens, trained, table = (
        np.frombuffer(buffers[name].getbuffer(), kind) for name, kind in _ARRAYS.items()
    )
    return Store(key, tokens, trained, table, dict(trained_ids), largest_id, notes)


def _save(folder: Path, build: Builder) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    _remove_unused(folder.parent)
    draft = Path(tempfile.mkdtemp(prefix="draft-", dir=folder.parent))
    try:
        with contextlib.ExitStack() as stack:
            index = _run(build, {name: stack.enter_context((draft / name).open("wb")) for name in _ARRAYS})
        (draft / "index").write_text(f"{zlib.crc32(index.encode())}\n{index}", encoding="utf-8")
        # Another process may have finished the same work meanwhile, and be reading it.
        if _load(folder) is None:
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _load(folder: Path) -> Store | None:
    try:
        checksum, _, index = (folder / "index").read_text(encoding="utf-8").partition("\n")
        if int(checksum) != zlib.crc32(index.encode()):
            return None
        checksums, trained_ids, largest_id, notes = json.loads(index)
        if any(_checksum(folder / name) != checksums[name] for name in _ARRAYS):
            return None
        tokens, trained, table = (_mapped(folder / name, kind) for name, kind in _ARRAYS.items())
    except (OSError, ValueError):
        return None
    with contextlib.suppress(OSError):
        os.utime(folder)
    return Store(folder.name, tokens, trained, table, dict(trained_ids), largest_id, notes)


def _checksum(path: Path) -> int:
    # Read, not mapped: mapped pages would count as the process's memory.
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _mapped(path: Path, kind: np.dtype[Any]) -> NDArray[Any]:
    # An empty file cannot be mapped, and a plain view is sliced much faster than a `memmap`.
    return np.asarray(np.memmap(path, kind, mode="r")) if path.stat().st_size else np.zeros(0, kind)


def _remove_unused(root: Path) -> None:
    for entry in root.iterdir():
        with contextlib.suppress(OSError):
            patience = _ABANDONED_SECONDS if entry.name.startswith("draft-") else _UNUSED_SECONDS
            if time.time() - entry.stat().st_mtime > patience:
                shutil.rmtree(entry)
