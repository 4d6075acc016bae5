"""Writing a merged model's files."""

import copy
from pathlib import Path
from typing import Any

from snugtune.inference.export.json_files import write_json
from snugtune.inference.export.tokenizer_files import write_tokenizer
from snugtune.inference.saved import Saved
from snugtune.inference.serving.planning import Deployment
from snugtune.models.configs import text_stacks
from snugtune.models.generation_config import write_generation_config
from snugtune.models.probe.probing import traits_by_kind
from snugtune.models.source import token_ids
from snugtune.models.weights.merging import has_own_head, merged_tensors
from snugtune.models.weights.named import Weights
from snugtune.models.weights.older_names import with_older_rope_names
from snugtune.models.weights.publishing import Writable, copy_processor, may_untie, size_of
from snugtune.models.weights.saving import write_safetensors
from snugtune.ops.device import TORCH_DTYPES
from snugtune.spec.errors import InputError
from snugtune.spec.setup import Dtype
from snugtune.spec.using import USAGE_FILE, Usage

SHARD_BYTES = 2 * 10**9
# For a model with no last position.
_ANY_LENGTH = 2**15
# Of a config, what describes the base model's files and not the export's.
_STALE_KEYS = ("quantization_config", "torch_dtype", "_name_or_path", "auto_map", "transformers_weights")


class MergedModel:
    """Nothing is read until it is written."""

    def __init__(
        self, saved: Saved, dtype: Dtype | None, deployment: Deployment, with_adapter: bool = True
    ) -> None:
        self._saved, self.dtype = saved, _export_dtype(saved, dtype)
        # An adapter that goes alone is used on the base as it was published, however training quantized that.
        self._base = Weights(saved.source, saved.usage.quantize if with_adapter else "none")
        is_stock = deployment.pins.get("path") == "stock"
        adapter = saved.adapter if with_adapter else None
        self.tensors = merged_tensors(self._base, adapter, TORCH_DTYPES[self.dtype], is_stock)
        self.bytes = sum(map(size_of, self.tensors.values()))

    def write_weights(self, folder: Path) -> None:
        write_shards(self.tensors, folder)

    def write_settings(self, folder: Path) -> None:
        saved = self._saved
        write_json(_config(saved, self.dtype, self._base), folder / "config.json")
        write_tokenizer(saved, folder)
        copy_processor(saved.source, self._base.skeleton, folder)
        write_usage(saved, Usage(**saved.usage.model_dump(include={"is_chat", "prompt", "labels"})), folder)


def write_usage(saved: Saved, usage: Usage, folder: Path) -> None:
    """How to prompt and stop the model. transformers stops at 20 tokens unless it is told of some limit."""
    source, limit = saved.source, saved.answer_limit
    length = limit + 1 if source.is_seq2seq else source.facts.max_positions or _ANY_LENGTH
    settings = saved.generation | {"max_new_tokens": None, "max_length": length}
    write_generation_config(settings, source.config, saved.stop_ids, None, folder)
    usage = usage.model_copy(update={"answer_limit": limit})
    write_json(usage.model_dump(mode="json"), folder / USAGE_FILE)


def scales_rope(saved: Saved) -> bool:
    """Whether the adapter was trained on other positions than its base's config has."""
    return bool(saved.adapter and saved.request and saved.request.job.rope_scaling not in (None, 1))


def _export_dtype(saved: Saved, asked: Dtype | None) -> Dtype:
    setup = saved.request and saved.request.earlier_setup
    overflows = traits_by_kind(saved.source).overflows or bool(setup and setup.fp32_residual)
    if asked == "fp16" and overflows:
        message = "This model overflows fp16 in other programs, and transformers would load it so."
        raise InputError(message, "Use --dtype bf16 or fp32.")
    plan, published = saved.summary.get("plan") or {}, saved.source.saved_dtype
    # 16 bits would round most of a small adapter away, so they are for runs that a GPU computed in them.
    is_narrow = setup and setup.dtype != "fp32" and (plan.get("hardware") or {}).get("kind") == "cuda"
    return asked or (published if is_narrow and not (published == "fp16" and overflows) else "fp32")


def write_shards(tensors: dict[str, Writable], folder: Path) -> None:
    shards: list[dict[str, Writable]] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or size_of(tensor) > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = tensor
        room -= size_of(tensor)
    if len(shards) == 1:
        write_safetensors(tensors, folder / "model.safetensors")
        return
    files = {
        f"model-{number:05}-of-{len(shards):05}.safetensors": each for number, each in enumerate(shards, 1)
    }
    for file, shard in files.items():
        write_safetensors(shard, folder / file)
    index = {
        "metadata": {"total_size": sum(map(size_of, tensors.values()))},
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    write_json(index, folder / "model.safetensors.index.json")


def _config(saved: Saved, dtype: Dtype, base: Weights) -> dict[str, Any]:
    # As it was published: transformers would write every T5's head down as tied, which older versions believe.
    config = copy.deepcopy(saved.source.raw)
    is_untied = has_own_head(base, saved.adapter) and may_untie(base.skeleton)
    stacks = text_stacks(saved.source.config)
    for path in dict.fromkeys([(), *stacks]):
        settings = config
        for key in path:
            # Some configs spell a text model's settings out at the top.
            settings = settings.get(key) or settings
        for key in _STALE_KEYS:
            settings.pop(key, None)
        settings["dtype"] = str(TORCH_DTYPES[dtype]).removeprefix("torch.")
        ends, end = settings.get("eos_token_id"), saved.stop_ids[0]
        if end not in token_ids(ends) and (ends is not None or path in stacks):
            settings["eos_token_id"] = [end, *ends] if isinstance(ends, list) else end
        if is_untied:
            settings["tie_word_embeddings"] = False
        if scales_rope(saved) and path in stacks:
            settings.pop("rope_scaling", None)
            settings |= {
                key: getattr(stacks[path], key) for key in ("rope_parameters", "max_position_embeddings")
            }
    return with_older_rope_names(config)
