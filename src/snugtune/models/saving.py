"""Writing what was trained, as stock PEFT or transformers reads it, with no second copy in memory."""

import copy
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor

from snugtune.data.prepare import Prepared
from snugtune.data.prompting import answer_limit
from snugtune.models.adapter import CONFIG_FILE, KEY_PREFIX, WEIGHTS_FILE, SavedAdapter
from snugtune.models.checkpoint import Checkpoint
from snugtune.models.families.t5 import decoder_start_id
from snugtune.models.network import Network
from snugtune.models.source import ModelSource
from snugtune.models.targets import head_name, lora_settings
from snugtune.models.weights import fingerprint
from snugtune.spec.errors import InputError, SnugtuneError
from snugtune.spec.using import USAGE_FILE, Usage

_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_PIECE = 2**22

# From a parameter, which may be one process's shard, to all of it.
Whole = Callable[[Tensor], Tensor]


class Writable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def pieces(self) -> Iterator[Tensor]:
        """Its numbers in order, contiguous and on the host."""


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


def save_model(network: Network, source: ModelSource, data: Prepared, folder: Path, whole: Whole) -> None:
    """The weights, the tokenizer, and how to prompt and stop the model."""
    model, job, new_rows = network.model, network.kit.job, network.kit.new_rows
    head, head_key = model.get_output_embeddings(), head_name(model)
    tensors: dict[str, _Saved] = {}
    if new_rows is not None:
        tensors[f"{head_key}.weight"] = _Saved(
            head.weight, whole, (new_rows.ids_N, whole(new_rows.change_ND).float() * new_rows.gain)
        )
        if getattr(head, "bias", None) is not None:
            tensors[f"{head_key}.bias"] = _Saved(head.bias, whole)

    config = copy.deepcopy(source.config)
    if job.method == "lora":
        for name, (down, up) in network.adapters().items():
            tensors |= {
                f"{name}.lora_A.weight": _Saved(down, whole),
                f"{name}.lora_B.weight": _Saved(up, whole),
            }
        write_safetensors({KEY_PREFIX + name: each for name, each in tensors.items()}, folder / WEIGHTS_FILE)
        base = str(Path(source.name).resolve()) if Path(source.name).is_dir() else source.name
        settings = {
            "peft_type": "LORA",
            "base_model_name_or_path": base,
            "inference_mode": True,
            "bias": "none",
        }
        settings |= lora_settings(model, job) | {"modules_to_save": [head_key] if new_rows else None}
        (folder / CONFIG_FILE).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        _check_adapter(folder, source)
        if job.rope_scaling not in (None, 1):
            # Under the name config.json, it would make transformers take the folder for a whole model.
            config.to_json_file(folder / "base_config.json")
    else:
        state = model.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(state.items())}
        tensors = {name: _Saved(state[name], whole) for name in reversed(first_names.values())} | tensors
        write_safetensors(tensors, folder / "model.safetensors")
        config.dtype, config.architectures = head.weight.dtype, [type(model).__name__]
        if f"{head_key}.weight" in tensors and not source.is_seq2seq:
            config.tie_word_embeddings = False
        config.save_pretrained(folder)
    data.tokenizer.save_pretrained(folder)
    limit = answer_limit(data.train) if data.is_chat else None
    generation_settings(model.config, data.stop_ids, limit).to_json_file(folder / "generation_config.json")
    usage = Usage(
        base_fingerprint=fingerprint(Checkpoint(source.name)),
        quantize=network.kit.setup.quantize,
        is_chat=data.is_chat,
        prompt=data.prompt_form,
    )
    (folder / USAGE_FILE).write_text(usage.model_dump_json(indent=2) + "\n", encoding="utf-8")


def generation_settings(
    config: Any, stop_ids: tuple[int, ...], limit: int | None
) -> transformers.GenerationConfig:
    """Plain and greedy. A base model's own penalties and sampling would change the answers that were scored."""
    pad_id = getattr(config, "pad_token_id", None)
    return transformers.GenerationConfig(
        max_new_tokens=limit,
        eos_token_id=list(stop_ids),
        bos_token_id=getattr(config, "bos_token_id", None),
        pad_token_id=stop_ids[0] if pad_id is None or pad_id < 0 else pad_id,
        decoder_start_token_id=decoder_start_id(config) if config.is_encoder_decoder else None,
    )


def _check_adapter(folder: Path, source: ModelSource) -> None:
    try:
        SavedAdapter.open(str(folder)).layers(source.skeleton())
    except InputError as error:
        raise SnugtuneError(
            f"Saving failed. {error.message}", "Please report this, with the run's plan.json."
        ) from error


def write_safetensors(tensors: Mapping[str, Writable], path: Path) -> None:
    """The library's writer wants every tensor in host memory at once."""
    # Wider dtypes first keeps every tensor aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, saved in tensors.items():
        end = offset + math.prod(saved.shape) * saved.dtype.itemsize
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
