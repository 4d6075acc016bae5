"""T5's tokenizer for llama.cpp, whose converter reads only SentencePiece's own file.

That file is made from the run's tokenizer and not copied from the base, so that a repair goes into the GGUF.
"""

import base64
import json
import mmap
import re
import struct
from pathlib import Path
from typing import Any

from sentencepiece import sentencepiece_model_pb2

from snugtune.data.tokens.encoder import Encoder
from snugtune.data.tokens.repair import added_ids

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_TYPES_KEY = b"tokenizer.ggml.token_type"
# GGUF's numbers for an array, for 32-bit integers, and for a token that is one byte.
_ARRAY, _INT32, _BYTE_TOKEN = 9, 5, 6


def is_unigram(encoder: Encoder) -> bool:
    return encoder.backend is not None and type(encoder.backend.model).__name__ == "Unigram"


def byte_ids(encoder: Encoder) -> set[int]:
    """The tokens with which a repaired tokenizer spells a character that it has no piece for."""
    return {
        each for each in added_ids(encoder) if _BYTE.fullmatch(encoder.tokenizer.convert_ids_to_tokens(each))
    }


def write_sentencepiece(encoder: Encoder, vocab_size: int, path: Path) -> None:
    assert encoder.backend is not None
    spec = json.loads(encoder.backend.to_str())
    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    kinds = type(model).SentencePiece
    added = {each["id"]: each["content"] for each in spec["added_tokens"]}
    pieces = dict(enumerate(spec["model"]["vocab"]))
    pieces = {row: (text, 0.0) for row, text in added.items()} | pieces
    for row in range(min(max(pieces) + 1, vocab_size)):
        text, score = pieces.get(row, (f"<unused_{row}>", 0.0))
        if row == spec["model"]["unk_id"]:
            kind = kinds.UNKNOWN
        elif text in encoder.control_tokens:
            kind = kinds.CONTROL
        elif row in added:
            kind = kinds.USER_DEFINED
        else:
            # SentencePiece refuses byte pieces unless it has all 256: see `mark_bytes`.
            kind = kinds.NORMAL if row in pieces and not _BYTE.fullmatch(text) else kinds.UNUSED
        model.pieces.add(piece=text, score=score, type=kind)
    model.normalizer_spec.remove_extra_whitespaces = not added_ids(encoder)
    model.normalizer_spec.precompiled_charsmap = _character_map(spec["normalizer"] or {})
    path.write_bytes(model.SerializeToString())


def _character_map(normalizer: dict[str, Any]) -> bytes:
    own = base64.b64decode(normalizer.get("precompiled_charsmap") or "")
    return own or b"".join(map(_character_map, normalizer.get("normalizers", ())))


def mark_bytes(gguf: Path, ids: set[int]) -> None:
    """Gives these tokens the type that makes llama.cpp write each as its byte."""
    head = struct.pack("<Q", len(_TYPES_KEY)) + _TYPES_KEY + struct.pack("<II", _ARRAY, _INT32)
    with gguf.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        at = content.find(head)
        assert at >= 0
        first = at + len(head) + struct.calcsize("<Q")
        for token in ids:
            struct.pack_into("<i", content, first + 4 * token, _BYTE_TOKEN)
