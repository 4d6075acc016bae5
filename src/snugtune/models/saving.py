"""Writing what was trained, as stock PEFT or transformers reads it, with no second copy in memory."""

import copy
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from snugtune.models.hub import fetch
from snugtune.models.network import Network
from snugtune.models.source import ModelSource
from snugtune.models.targets import lora_settings
from snugtune.spec.errors import SnugtuneError

_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_PIECE = 2**22

# From a parameter, which may be one process's shard, to all of it.
Whole = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Saved:
    part: Tensor
    whole: Whole
    # Ids of rows, and what to add to them.
    changed_rows: tuple[Tensor, Tensor] | None = None

    @property
    def tensor(self) -> Tensor:
        return self.whole(self.part)

    @cached_property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.changed_rows else self.part.dtype

    def pieces(self) -> Iterator[Tensor]:
        tensor = torch.atleast_1d(self.tensor.detach())
        rows = max(1, _PIECE // max(1, math.prod(tensor.shape[1:])))
        for start in range(0, len(tensor), rows):
            piece = tensor[start : start + rows].to("cpu", self.dtype, copy=True).contiguous()
            if self.changed_rows:
                ids, change = (each.detach().cpu() for each in self.changed_rows)
                inside = (ids >= start) & (ids < start + rows)
                piece.index_add_(0, ids[inside] - start, change[inside])
            yield piece


def save_model(
    network: Network, source: ModelSource, stop_ids: tuple[int, ...], folder: Path, whole: Whole
) -> None:
    model, job, new_rows = network.model, network.kit.job, network.kit.new_rows
    head = model.get_output_embeddings()
    head_name = next(name for name, module in model.named_modules() if module is head)
    tensors: dict[str, _Saved] = {}
    if new_rows is not None:
        tensors[f"{head_name}.weight"] = _Saved(
            head.weight, whole, (new_rows.ids_N, whole(new_rows.change_ND).float() * new_rows.gain)
        )
        if getattr(head, "bias", None) is not None:
            tensors[f"{head_name}.bias"] = _Saved(head.bias, whole)

    config = copy.deepcopy(source.config)
    if job.method == "lora":
        for name, (down, up) in network.adapters().items():
            tensors |= {
                f"{name}.lora_A.weight": _Saved(down, whole),
                f"{name}.lora_B.weight": _Saved(up, whole),
            }
        _write_safetensors(
            {f"base_model.model.{name}": each for name, each in tensors.items()},
            folder / "adapter_model.safetensors",
        )
        base = str(Path(source.name).resolve()) if Path(source.name).is_dir() else source.name
        settings = {
            "peft_type": "LORA",
            "base_model_name_or_path": base,
            "inference_mode": True,
            "bias": "none",
        }
        settings |= lora_settings(model, job) | {"modules_to_save": [head_name] if new_rows else None}
        (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        if job.rope_scaling not in (None, 1):
            # Under the name config.json, it would make transformers take the folder for a whole model.
            config.to_json_file(folder / "base_config.json")
    else:
        state = model.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(state.items())}
        tensors = {name: _Saved(state[name], whole) for name in reversed(first_names.values())} | tensors
        _write_safetensors(tensors, folder / "model.safetensors")
        config.dtype, config.architectures = head.weight.dtype, [type(model).__name__]
        if f"{head_name}.weight" in tensors and not source.is_seq2seq:
            config.tie_word_embeddings = False
        config.save_pretrained(folder)
    _generation_settings(source, model, stop_ids).to_json_file(folder / "generation_config.json")


def _generation_settings(
    source: ModelSource, model: Any, stop_ids: tuple[int, ...]
) -> transformers.GenerationConfig:
    published = fetch(source.name, "generation_config.json")
    if published is None:
        settings = transformers.GenerationConfig.from_model_config(model.config)
    else:
        settings = transformers.GenerationConfig.from_dict(
            json.loads(published.read_text(encoding="utf-8-sig"))
        )
    settings.eos_token_id, settings._from_model_config = list(stop_ids), False
    return settings


def _write_safetensors(tensors: dict[str, _Saved], path: Path) -> None:
    """The library's writer wants every tensor in host memory at once."""
    # Wider dtypes first keeps every tensor aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, saved in tensors.items():
        end = offset + saved.shape.numel() * saved.dtype.itemsize
        header[name] = {
            "dtype": _DTYPE_NAMES[saved.dtype],
            "shape": saved.shape,
            "data_offsets": [offset, end],
        }
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, saved in tensors.items():
            for piece in saved.pieces():
                if not piece.isfinite().all():
                    raise SnugtuneError(
                        f"Training left {name} with values that are not finite.", "Lower --lr."
                    )
                file.write(piece.view(-1).view(torch.uint8).numpy().data)
