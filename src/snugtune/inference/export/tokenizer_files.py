"""An export's tokenizer, with what other programs need beyond the files that transformers saves."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import sentencepiece

from snugtune.data.tokens.repair import added_ids
from snugtune.inference.export.json_files import edited_json
from snugtune.inference.saved import Saved
from snugtune.spec.disk import as_os_error
from snugtune.spec.errors import InputError
from snugtune.spec.hub import fetch

TEMPLATE_FILE = "chat_template.jinja"
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model")
# Publishers rename a few spare pieces in the tokenizer's other files.
_SHARE_OF_SAME_PIECES = 0.99


def write_tokenizer(saved: Saved, folder: Path) -> None:
    tokenizer = saved.prompter.encoder.tokenizer
    with as_os_error():
        tokenizer.save_pretrained(folder)
    with edited_json(folder / "tokenizer_config.json") as settings:
        # It names code that the run never used, and llama.cpp's converter would fetch and run that unasked.
        settings.pop("auto_map", None)
        if _copy_sentencepiece(saved, folder):
            # Beside that file, llama.cpp looks only here for the tokens that were added to it.
            added = tokenizer.added_tokens_decoder
            settings["added_tokens_decoder"] = {str(row): each.__getstate__() for row, each in added.items()}
        if saved.stop_ids[0] != tokenizer.eos_token_id:
            settings["eos_token"] = tokenizer.convert_ids_to_tokens(saved.stop_ids[0])
            # The template must go on writing what it wrote in training.
            fix_in_templates(folder, "eos_token", json.dumps(tokenizer.eos_token, ensure_ascii=False))


def fix_in_templates(folder: Path, name: str, value: str) -> None:
    """Gives a variable this Jinja value in each chat template that has it."""
    for path in folder.rglob("*.jinja"):
        if name in (template := path.read_text(encoding="utf-8")):
            path.write_text(f"{{% set {name} = {value} %}}\n{template}", encoding="utf-8", newline="\n")


def _copy_sentencepiece(saved: Saved, folder: Path) -> bool:
    """transformers no longer saves it, and llama.cpp converts Gemma, Phi-3 and T5 only from it."""
    encoder, job = saved.prompter.encoder, saved.request.job if saved.request else None
    # The published file would undo a repair.
    if encoder.backend is None or added_ids(encoder) or _is_byte_level(encoder.backend):
        return False
    homes = {saved.name: saved.commit} | ({job.tokenizer: None} if job and job.tokenizer else {})
    homes[saved.base_name] = saved.source.commit if saved.adapter or not job else job.revision
    for home, name in ((home, name) for home in homes for name in _SENTENCEPIECE_FILES):
        # A base model that is gone, or a file of another kind under this name, is no reason to stop.
        with suppress(InputError, RuntimeError):
            if (path := fetch(home, name, homes[home])) and _has_same_pieces(path, encoder.backend):
                shutil.copyfile(path, folder / name)
                return True
    return False


def _is_byte_level(backend: Any) -> bool:
    return type(backend.decoder).__name__ == "ByteLevel"


def _has_same_pieces(path: Path, backend: Any) -> bool:
    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    same = sum(model.id_to_piece(row) == backend.id_to_token(row) for row in range(len(model)))
    return same >= _SHARE_OF_SAME_PIECES * len(model)
