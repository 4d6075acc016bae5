"""Writing what was trained, as stock PEFT or transformers reads it, with no second copy in memory."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from snugtune.data.prepare import Prepared
from snugtune.data.prompting import answer_limit
from snugtune.data.tokens.encoder import Encoder
from snugtune.data.tokens.translating import has_language_tokens
from snugtune.models.adapter import KEY_PREFIX, WEIGHTS_FILE, SavedAdapter
from snugtune.models.adapter_config import CONFIG_FILE
from snugtune.models.generation_config import language_settings, write_generation_config
from snugtune.models.network import Network
from snugtune.models.peft_settings import lora_settings
from snugtune.models.source import ModelSource
from snugtune.models.targets import adapted_parameters, head_name, linear_layers, matches
from snugtune.models.towers import left_out
from snugtune.models.weights.checkpoint import DTYPE_NAMES, Checkpoint
from snugtune.models.weights.merging import copied
from snugtune.models.weights.named import StoredWeights, names_by_tensor
from snugtune.models.weights.older_names import with_older_rope_names
from snugtune.models.weights.publishing import Writable, copy_processor, published, saved_config, size_of
from snugtune.spec.disk import as_os_error
from snugtune.spec.errors import InputError, SnugtuneError
from snugtune.spec.job import Job
from snugtune.spec.setup import DTYPE_BYTES, Setup
from snugtune.spec.using import USAGE_FILE, BaseIdentity, Usage

_PIECE, _HEADER_BYTES_PER_TENSOR = 2**22, 256

# From a parameter, which may be one process's shard, to all of it.
Whole = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Saved:
    name: str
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
            # A buffer may hold infinite bounds.
            if isinstance(self.part, nn.Parameter) and not piece.isfinite().all():
                raise SnugtuneError(
                    f"Training left {self.name} with values that are not finite.", "Lower --lr."
                )
            yield piece


def save_weights(network: Network, source: ModelSource, folder: Path, whole: Whole) -> None:
    """The weights with their config."""
    model, job, new_rows = network.model, network.runtime.job, network.new_rows
    head, head_key = model.get_output_embeddings(), head_name(model)
    tensors: dict[str, Writable] = {
        name: copied(name, Checkpoint(str(entry.file), [entry.file]), entry, torch.float32)
        for name, entry in source.replaced.items()
    }
    own: list[_Saved] = []
    if new_rows is not None:
        change = new_rows.ids_N, whole(new_rows.change_ND).float() * new_rows.gain
        own.append(_Saved(f"{head_key}.weight", head.weight, whole, change))
        if getattr(head, "bias", None) is not None:
            own.append(_Saved(f"{head_key}.bias", head.bias, whole))
    tensors |= {each.name: each for each in own}
    save = _save_adapter if job.method == "lora" else _save_model
    save(network, source, folder, whole, tensors)


def _save_adapter(
    network: Network, source: ModelSource, folder: Path, whole: Whole, tensors: dict[str, Writable]
) -> None:
    job, skeleton = network.runtime.job, source.skeleton()
    modules = sorted({name.rpartition(".")[0] for name in tensors})
    for layer, pair in network.adapters().items():
        for side, matrix in zip("AB", pair, strict=True):
            name = f"{layer}.lora_{side}.weight"
            tensors[name] = _Saved(name, matrix, whole)
    tensors |= {name: _Saved(name, each, whole) for name, each in network.magnitudes().items()}
    base = str(Path(source.name).resolve()) if Path(source.name).is_dir() else source.name
    settings: dict[str, object] = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "revision": source.commit,
        "inference_mode": True,
        "bias": "none",
    }
    settings |= lora_settings(skeleton, job) | {"modules_to_save": modules or None}
    (folder / CONFIG_FILE).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    if job.rope_scaling not in (None, 1):
        # Under the name config.json, it would make transformers take the folder for a whole model.
        source.config.to_json_file(folder / "base_config.json")
    write_safetensors({KEY_PREFIX + name: each for name, each in tensors.items()}, folder / WEIGHTS_FILE)
    try:
        SavedAdapter.open(str(folder)).layers(skeleton)
    except InputError as error:
        raise SnugtuneError(
            f"Saving failed. {error.message}", "Please report this, with the run's plan.json."
        ) from error


def _save_model(
    network: Network, source: ModelSource, folder: Path, whole: Whole, tensors: dict[str, Writable]
) -> None:
    model, stored = network.model, StoredWeights(source, source.checkpoint())
    state = model.state_dict(keep_vars=True)
    firsts = (names[0] for names in names_by_tensor(model, state))
    tensors = {name: _Saved(name, state[name], whole) for name in firsts} | tensors
    dtype, has_own_head = model.get_output_embeddings().weight.dtype, f"{head_name(model)}.weight" in tensors
    saved_config(source, stored.skeleton, dtype, has_own_head).save_pretrained(folder)
    config = with_older_rope_names(json.loads((folder / "config.json").read_bytes()))
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    copy_processor(source, stored.skeleton, folder)
    write_safetensors(published(stored, tensors), folder / "model.safetensors")


def save_usage(
    source: ModelSource,
    base: BaseIdentity,
    data: Prepared,
    setup: Setup,
    folder: Path,
    labels: tuple[str, ...],
    least_limit: int,
) -> None:
    """The tokenizer, and how to prompt and stop the model. None of it depends on training."""
    with as_os_error():
        data.tokenizer.save_pretrained(folder)
    limit = max(answer_limit(data.train), least_limit) if data.is_chat else None
    limit = data.max_target_length if data.report.objective == "grpo" else limit
    settings = source.generation
    if has_language_tokens(data.tokenizer):
        settings = settings | language_settings(source.config, Encoder(data.tokenizer).frame(as_target=True))
    write_generation_config(settings, source.config, data.stop_ids, limit, folder)
    usage = Usage(
        base=base,
        replaces_weights=bool(source.replaced),
        quantize=setup.quantize,
        is_chat=data.is_chat,
        prompt=data.prompt_form,
        labels=labels,
    )
    (folder / USAGE_FILE).write_text(usage.model_dump_json(indent=2) + "\n", encoding="utf-8")


def weights_file_bytes(source: ModelSource, job: Job, setup: Setup, has_new_rows: bool) -> int:
    """At least the size of the largest file that `save_weights` writes."""
    model = source.skeleton()
    sizes = [4 * math.prod(entry.shape) for entry in source.replaced.values()]
    sizes += [4 * each.numel() for each in model.get_output_embeddings().parameters() if has_new_rows]
    if job.method == "lora":
        adapted = (each for name, each in linear_layers(model).items() if matches(name, job.targets or ()))
        sizes += [4 * ((job.rank or 0) + job.dora) * side for each in adapted for side in each.weight.shape]
        for _, experts, shape in adapted_parameters(model, job.targets or ()).values():
            sizes += [
                4 * (experts * (job.expert_rank or 0) if experts else job.rank or 0) * side for side in shape
            ]
    else:
        sizes += [DTYPE_BYTES[setup.storage] * each.numel() for each in model.parameters()]
        # The other towers are copied as the base has them.
        towers = source.whole_skeleton().state_dict().items() if left_out(model) else ()
        own = model.state_dict().keys()
        sizes += [DTYPE_BYTES[source.saved_dtype] * each.numel() for name, each in towers if name not in own]
    return sum(sizes) + _HEADER_BYTES_PER_TENSOR * len(sizes)


def write_safetensors(tensors: Mapping[str, Writable], path: Path) -> None:
    """The library's writer wants every tensor in host memory at once."""
    # Wider dtypes first keeps every tensor aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, saved in tensors.items():
        end = offset + size_of(saved)
        header[name] = {
            "dtype": DTYPE_NAMES[saved.dtype],
            "shape": saved.shape,
            "data_offsets": [offset, end],
        }
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for saved in tensors.values():
            for piece in saved.pieces():
                file.write(piece.view(-1).view(torch.uint8).numpy().data)
