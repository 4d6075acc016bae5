"""A whole model's tensors under the names, and in the forms, in which its base was published."""

import contextlib
import copy
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from snugtune.models.configs import every_config
from snugtune.models.source import ModelSource
from snugtune.models.targets import head_name
from snugtune.models.towers import left_out
from snugtune.models.weights.conversion import Conversion
from snugtune.models.weights.named import StoredWeights
from snugtune.models.weights.packed import weight_name
from snugtune.models.weights.stored import Pieces, Stored, cut
from snugtune.spec.errors import InputError
from snugtune.spec.hub import fetch

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


class Writable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def pieces(self) -> Iterator[Tensor]:
        """Its numbers in order, contiguous and on the host."""


def size_of(tensor: Writable) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


@dataclass(frozen=True)
class _Copied:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Pieces]

    def pieces(self) -> Iterator[Tensor]:
        return (piece.contiguous() for _, piece in self.read())


def published(stored: StoredWeights, tensors: Mapping[str, Writable]) -> dict[str, Writable]:
    """From the text model's tensors, by their names in it. The other towers come from the base's files."""
    model = copy.copy(stored.skeleton)
    model._weight_conversions = stored.map.used_transforms
    groups: dict[str, dict[str, Writable]] = {}
    for name, tensor in tensors.items():
        conversion: Conversion | None = stored.map.converted.get(name, (None,))[0]
        groups.setdefault(conversion.first_name if conversion else name, {})[name] = tensor
    found: dict[str, Writable] = {}
    for first_name, group in groups.items():
        if first_name in stored.map.renamed:
            found[weight_name(stored.checkpoint, stored.map.renamed[first_name].name)] = group[first_name]
        else:
            found |= _Reversal(model, group).results()
    for entry in stored.map.unused if left_out(model) else ():
        tower = Stored.of(stored.checkpoint, entry)
        found[tower.name] = _Copied(tower.shape, tower.dtype, tower.pieces)
    return found


class _Reversal:
    """Undoes one conversion as `save_pretrained` does, and holds each result only until it is written."""

    def __init__(self, model: Any, tensors: dict[str, Writable]) -> None:
        self._model, self._tensors = model, tensors
        self._unwritten: dict[str, Tensor] = {}

    def results(self) -> dict[str, Writable]:
        empty = {
            name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in self._tensors.items()
        }
        made = revert_weight_conversion(self._model, dict(empty))
        same = {name: old for name, each in made.items() for old, other in empty.items() if each is other}
        return {
            name: self._tensors[same[name]]
            if name in same
            else _Copied(tuple(each.shape), each.dtype, partial(self._read, name))
            for name, each in made.items()
        }

    def _read(self, name: str) -> Pieces:
        if name not in self._unwritten:
            whole = {key: _gathered(each) for key, each in self._tensors.items()}
            self._unwritten = revert_weight_conversion(self._model, whole)
        return cut(self._unwritten.pop(name))


def _gathered(tensor: Writable) -> Tensor:
    flat, start = torch.empty(math.prod(tensor.shape), dtype=tensor.dtype), 0
    for piece in tensor.pieces():
        flat[start : start + piece.numel()] = piece.view(-1)
        start += piece.numel()
    return flat.view(tensor.shape)


def may_untie(model: Any) -> bool:
    """Whether a config can say that the head is its own. It has one switch for all that it ties."""
    return set(model.all_tied_weights_keys) == {f"{head_name(model)}.weight"}


def saved_config(source: ModelSource, model: Any, dtype: torch.dtype, has_own_head: bool) -> Any:
    config = copy.deepcopy(source.config)
    config.architectures = [type(model).__name__]
    for each in every_config(config):
        each.dtype = dtype
        vars(each).pop("quantization_config", None)
        if has_own_head and may_untie(model) and (each is config or "tie_word_embeddings" in vars(each)):
            each.tie_word_embeddings = False
    return config


def copy_processor(source: ModelSource, model: Any, folder: Path) -> None:
    """What prepares a multimodal model's images and sound. The tokenizer is in `folder` already."""
    # A processor would prefer its own older file to the template that the model was tuned with.
    template = () if (folder / "chat_template.jinja").exists() else ("chat_template.json",)
    for name in (*_PROCESSOR_FILES, *template) if left_out(model) else ():
        # A hub that is out of reach is no reason to lose the weights.
        with contextlib.suppress(InputError):
            if path := fetch(source.name, name, source.commit):
                shutil.copyfile(path, folder / name)
