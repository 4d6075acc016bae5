"""Exporting an adapter alone, and what keeps other programs from loading one."""

import json
import math
import re
from pathlib import Path, PureWindowsPath

from snugtune.inference.export.files import scales_rope, write_usage
from snugtune.inference.export.json_files import write_json
from snugtune.inference.export.tokenizer_files import write_tokenizer
from snugtune.inference.saved import Saved
from snugtune.models.adapter import KEY_PREFIX, WEIGHTS_FILE, SavedAdapter
from snugtune.models.adapter_config import CONFIG_FILE
from snugtune.models.weights.merging import copied
from snugtune.models.weights.publishing import Writable
from snugtune.models.weights.saving import write_safetensors
from snugtune.ops.device import TORCH_DTYPES
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding

MERGE_INSTEAD = "Leave out --adapter-only, to export the merged model."
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def last_name(path: str) -> str:
    """On any system, since a run may have been made on another."""
    return PureWindowsPath(path).name


def public_base(saved: Saved) -> tuple[str, bool]:
    """The base model's name with no path of this machine in it, and whether it is known only as a folder."""
    name = saved.base_name
    if cached := re.search(r"/models--([^/]+)/snapshots/\w+$", PureWindowsPath(name).as_posix()):
        return cached[1].replace("--", "/"), False
    if Path(name).is_dir():
        return Path(name).absolute().name, True
    return (name, False) if _HUB_NAME.fullmatch(name) else (last_name(name), True)


def adapter_of(saved: Saved) -> SavedAdapter:
    if saved.adapter is None:
        message = f"{saved.run} trained all of the model's weights, so it has no adapter."
        raise InputError(message, "Leave out --adapter-only.")
    return saved.adapter


def beyond_lora(saved: Saved) -> str | None:
    """What the run changed apart from LoRA's matrices, which is all that vLLM and llama.cpp take from an adapter."""
    adapter = adapter_of(saved)
    if adapter.config.use_dora:
        return "it was trained with DoRA"
    if whole := [key.removeprefix(KEY_PREFIX) for key in adapter.checkpoint.entries if ".lora_" not in key]:
        return f"it holds {whole[0]} whole{', since rows of it were trained' * adapter.has_new_rows}"
    # vLLM takes PEFT's stacked matrices for only a few models.
    if adapter.parameters(saved.source.skeleton()):
        return "it adapts experts or their routers"
    return "it needs the base model's rotary positions to be scaled" if scales_rope(saved) else None


def unfit_for_vllm(saved: Saved) -> str | None:
    """vLLM gives every layer the scale of `lora_alpha` and `r`, whatever the patterns say."""
    adapter = adapter_of(saved)
    scales = map(adapter.config.scale, adapter.layers(saved.source.skeleton()))
    is_even = all(math.isclose(each, adapter.alpha / adapter.rank) for each in scales)
    return beyond_lora(saved) or (None if is_even else "its layers have scales of their own")


def adapter_tensors(saved: Saved) -> dict[str, Writable]:
    checkpoint = adapter_of(saved).checkpoint
    entries = checkpoint.entries.items()
    return {key: copied(key, checkpoint, entry, TORCH_DTYPES["fp32"]) for key, entry in entries}


def write_adapter(saved: Saved, folder: Path) -> list[Finding]:
    """In PEFT's form, with the tokenizer."""
    write_safetensors(adapter_tensors(saved), folder / WEIGHTS_FILE)
    config = saved.file(CONFIG_FILE)
    assert config is not None
    settings = json.loads(config.read_text(encoding="utf-8-sig"))
    write_json(settings | {"base_model_name_or_path": public_base(saved)[0]}, folder / CONFIG_FILE)
    if scales_rope(saved):
        write_json(saved.source.config.to_diff_dict(), folder / "base_config.json")
    write_tokenizer(saved, folder)
    write_usage(saved, saved.usage, folder)
    findings = []
    if reason := unfit_for_vllm(saved):
        message = f"PEFT loads this adapter, but vLLM may refuse it or get it wrong: {reason}."
        findings.append(
            Finding(code="adapter-needs-peft", severity="warning", message=message, fix=MERGE_INSTEAD)
        )
    name, is_local = public_base(saved)
    if is_local:
        message = f"The base model is a folder on this machine, so the adapter names it only as {name}."
        fix = f"Load the base yourself, or write its hub name into {CONFIG_FILE} as base_model_name_or_path."
        findings.append(Finding(code="base-is-local", severity="note", message=message, fix=fix))
    return findings
