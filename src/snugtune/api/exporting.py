"""Exporting a run as a model that needs only transformers."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugtune.api.inputs import Name, passing_on
from snugtune.api.loaded import Usable, free_memory, venue_of
from snugtune.data.packing import Batch
from snugtune.models.families.registry import FAMILIES, why_no_fast_path
from snugtune.models.hub import quiet_libraries
from snugtune.models.merging import Merged, merged_tensors
from snugtune.models.saving import generation_settings, write_safetensors
from snugtune.models.weights import Weights
from snugtune.ops.device import TORCH_DTYPES
from snugtune.planner import host
from snugtune.planner.footprint import Demand
from snugtune.planner.serving import Venue
from snugtune.spec.errors import InputError, SnugtuneError
from snugtune.spec.findings import Finding
from snugtune.spec.machine import Machine
from snugtune.spec.options import Options
from snugtune.spec.results import Event
from snugtune.spec.setup import Dtype
from snugtune.spec.using import USAGE_FILE, Export
from snugtune.trainer.folder import nearest_existing, require_disk
from snugtune.use.card import model_card
from snugtune.use.losses import trained_logits
from snugtune.use.saved import Saved

SHARD_BYTES = 2 * 10**9
# Of a config, what describes the base model's files and not the export's.
_STALE_KEYS = ("quantization_config", "torch_dtype", "_name_or_path", "auto_map", "transformers_weights")
_PROBE = "The committee met on 12 May, and agreed that x < 5 in all but three of the cases that it had seen."
_PROBE_TOKENS = 32
# As shares of the largest logit. Rounding stays far below them, and a wrong merge does not.
_TOLERANCES: dict[Dtype, float] = {"fp32": 2e-3, "fp16": 0.1, "bf16": 0.25}


def export(
    run: Name,
    out: Name,
    *,
    dtype: Dtype | None = None,
    on_event: Callable[[Event], None] | None = None,
    **options: Any,
) -> Export:
    """Merge a run into its base model in the new folder `out`, reload that, and measure how far it is from the run."""
    with quiet_libraries():
        machine, folder, emit = (
            Options("export", options, ("memory",)).take(Machine),
            Path(out),
            passing_on(on_event),
        )
        if dtype not in (None, *TORCH_DTYPES):
            raise InputError(f"--dtype is {dtype}.", f"Give one of: {', '.join(TORCH_DTYPES)}.")
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} already exists, and is not an empty folder.", "Give another --out.")
        saved = Saved.open(os.fspath(run), needs_run=True)
        dtype = dtype or _usual_dtype(saved)
        if (
            dtype == "fp16"
            and (family := FAMILIES.get(saved.source.config.model_type))
            and family.overflowing
        ):
            message = "This model overflows fp16 in other programs, and transformers would load it so."
            raise InputError(message, "Use --dtype bf16 or fp32.")
        base = Weights(saved.source, saved.usage.quantize)
        venue = venue_of(saved, machine)
        tensors = merged_tensors(base, saved.adapter, TORCH_DTYPES[dtype], venue.pins.get("path") == "stock")
        size = sum(map(_size, tensors.values()))
        require_disk(folder, size + 2**25, "The export", "Free some space, or give another --out or --dtype.")
        with _whole_or_absent(folder) as draft:
            emit("stage", stage="Merging" if saved.adapter else "Copying")
            _write_shards(tensors, draft)
            _write_settings(saved, dtype, f"{base.head_name}.weight" in tensors, draft)
            emit("stage", stage="Checking what was written")
            measured = _measure(saved, draft, dtype, venue)
            result = Export(
                out=str(folder), dtype=dtype, bytes=size, peak_bytes=host.peak_resident_bytes(), **measured
            )
            (draft / "README.md").write_text(model_card(saved, result), encoding="utf-8")
        for finding in result.findings:
            emit("finding", finding=finding)
        return result


def _usual_dtype(saved: Saved) -> Dtype:
    """16 bits would round most of a small adapter away, so they are for runs that a GPU computed in them."""
    plan, published = saved.summary.get("plan") or {}, saved.source.saved_dtype
    setup = saved.request and saved.request.earlier_setup
    is_narrow = setup and setup.dtype != "fp32" and (plan.get("hardware") or {}).get("kind") == "cuda"
    family = FAMILIES.get(saved.source.config.model_type)
    return published if is_narrow and not (published == "fp16" and family and family.overflowing) else "fp32"


@contextmanager
def _whole_or_absent(folder: Path) -> Iterator[Path]:
    existing, draft = nearest_existing(folder), folder / "unfinished"
    made = [each for each in (folder.absolute(), *folder.absolute().parents) if existing in each.parents]
    moved: list[Path] = []
    try:
        draft.mkdir(parents=True)
        yield draft
        # Until it has its config, nothing takes the folder for a model.
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
            moved.append(path.rename(folder / path.name))
        draft.rmdir()
    except BaseException as error:
        if not isinstance(error, FileExistsError):
            shutil.rmtree(draft, ignore_errors=True)
        for path in moved:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path in made:
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()
        if isinstance(error, OSError):
            raise InputError(
                f"{folder} cannot be written: {error.strerror}.", "Give another --out."
            ) from error
        raise


def _size(tensor: Merged) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _write_shards(tensors: dict[str, Merged], folder: Path) -> None:
    shards: list[dict[str, Merged]] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or _size(tensor) > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = tensor
        room -= _size(tensor)
    if len(shards) == 1:
        write_safetensors(tensors, folder / "model.safetensors")
        return
    files = {
        f"model-{number:05}-of-{len(shards):05}.safetensors": each for number, each in enumerate(shards, 1)
    }
    for file, shard in files.items():
        write_safetensors(shard, folder / file)
    index = {
        "metadata": {"total_size": sum(map(_size, tensors.values()))},
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    _write_json(index, folder / "model.safetensors.index.json")


def _write_settings(saved: Saved, dtype: Dtype, has_own_head: bool, folder: Path) -> None:
    source = saved.source
    # As it was published: transformers would write every T5's head down as tied, which older versions believe.
    config = {key: value for key, value in source.raw.items() if key not in _STALE_KEYS}
    config["dtype"] = str(TORCH_DTYPES[dtype]).removeprefix("torch.")
    if has_own_head and not source.is_seq2seq:
        config["tie_word_embeddings"] = False
    if saved.adapter and saved.request and saved.request.job.rope_scaling not in (None, 1):
        config = {key: value for key, value in config.items() if key != "rope_scaling"}
        config |= {key: getattr(source.config, key) for key in ("rope_parameters", "max_position_embeddings")}
    _write_json(config, folder / "config.json")
    saved.prompter.encoder.tokenizer.save_pretrained(folder)
    settings = generation_settings(source.config, saved.stop_ids, saved.answer_limit)
    settings.to_json_file(folder / "generation_config.json")
    usage = saved.usage.model_copy(update={"base_fingerprint": None, "quantize": "none"})
    _write_json(usage.model_dump(mode="json"), folder / USAGE_FILE)


def _write_json(content: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _measure(saved: Saved, folder: Path, dtype: Dtype, venue: Venue) -> dict[str, Any]:
    """Both models in turn, in fp32, and a layer at a time where they can be."""
    ids = np.array(saved.prompter.opening_ids(_PROBE)[:_PROBE_TOKENS] + list(saved.stop_ids[:1]), np.int64)
    source, lengths = ids[: len(ids) * saved.source.is_seq2seq], np.array([len(ids)])
    batch = Batch(ids, lengths, np.arange(0 if len(source) else 1, len(ids)), source, lengths[: len(source)])
    demand = Demand(np.array([[batch.token_count, len(source), batch.trained_count]]), np.zeros(0, np.int64))
    pins: dict[str, Any] = {"dtype": "fp32", "path": "stock"}
    if venue.pins.get("path") != "stock" and why_no_fast_path(saved.source.config, len(ids)) is None:
        pins = {"dtype": "fp32", "streamed_layers": saved.source.layer_count, "stream_from": "disk"}
    logits: list[torch.Tensor] = []
    for model in (saved, Saved.open(str(folder))):
        usable = Usable.plan(model, demand, replace(venue, pins=pins, is_warm=bool(logits)))
        if not usable.serving.fits:
            message = "The export could not be compared with the run, since the model does not fit in memory."
            finding = Finding(
                code="export-unchecked", severity="warning", message=message, fix="Raise --memory."
            )
            return {"max_logit_difference": None, "same_top_token": None, "findings": (finding,)}
        with usable.loaded() as generator:
            usable.switch_on(generator)
            logits.append(trained_logits(generator.network, batch))
            del generator
        free_memory()
    difference = (logits[0] - logits[1]).abs().max().item()
    if not difference <= _TOLERANCES[dtype] * logits[0].abs().max().item():
        raise SnugtuneError(
            f"The export's logits differ from the run's by {difference:.3g}, so it was removed.",
            "Please report the model." if dtype == "fp32" else "Add: --dtype fp32",
        )
    same = (logits[0].argmax(1) == logits[1].argmax(1)).float().mean().item()
    return {"max_logit_difference": difference, "same_top_token": same, "findings": ()}
