"""Exporting a run to where models are used: transformers, vLLM, llama.cpp, Ollama and the hub."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from snugtune.api.inputs import passing_on
from snugtune.data.trained_rows import TrainedRows
from snugtune.inference.export import commands, ollama
from snugtune.inference.export.adapter import adapter_tensors, public_base, write_adapter
from snugtune.inference.export.card import model_card
from snugtune.inference.export.check import check_export
from snugtune.inference.export.files import MergedModel
from snugtune.inference.export.folder import require_free, whole_or_absent
from snugtune.inference.export.gguf.writing import GgufExport
from snugtune.inference.export.pushing import Repository, names_to_publish
from snugtune.inference.saved import Saved
from snugtune.inference.serving.loaded import deployment_of
from snugtune.inference.serving.planning import Deployment
from snugtune.models.hub import quiet_libraries
from snugtune.models.weights.publishing import size_of
from snugtune.monitor.peak import own_peak, peak_resident_bytes
from snugtune.spec.disk import require_disk
from snugtune.spec.errors import InputError
from snugtune.spec.machine import Machine
from snugtune.spec.options import Name, Options, as_name
from snugtune.spec.results import Emit, Event
from snugtune.spec.shipping import Export, Shipping, is_gguf
from snugtune.trainer.lineage import rows_of
from snugtune.trainer.signals import unwinding_on_sigterm

# What is uploaded, by its name on the hub.
Published = dict[str, Path | bytes]
# For the tokenizer and the settings.
_SPARE_BYTES = 2**25


def export(
    run: Name, out: Name, *, on_event: Callable[[Event], None] | None = None, **options: Any
) -> Export:
    """Write a run or a PEFT adapter as the new folder or .gguf file `out`, and measure that against the run."""
    with own_peak(), quiet_libraries(), unwinding_on_sigterm():
        given, path, emit = (
            Options("export", options, ("memory", *Shipping.model_fields)),
            Path(out),
            passing_on(on_event),
        )
        machine, asked = given.take(Machine), given.take(Shipping)
        asked.check(path)
        require_free(path)
        saved = Saved.open(as_name(run, "run"), needs_base=True)
        if asked.ollama is not None:
            ollama.require_new_name(asked.ollama)
        if asked.adapter_only and asked.push and asked.push.lower() == public_base(saved)[0].lower():
            message = f"--push {asked.push} would put the adapter in the place of the base that it needs."
            raise InputError(message, "Give another name.")
        repository = None if asked.push is None else Repository(asked.push, asked.public)
        write = _as_gguf if is_gguf(path) else _as_folder
        result, files = write(saved, rows_of(saved)[0], path, asked, deployment_of(saved, machine), emit)
        for finding in result.findings:
            emit("finding", finding=finding)
        if asked.ollama and result.modelfile:
            result = _in_ollama(result, asked.ollama, Path(result.modelfile), emit)
        if repository:
            emit("stage", phase="saving", stage=f"Uploading to {asked.push}")
            result = result.model_copy(update={"pushed": repository.push(files, path)})
        return result


def _as_folder(
    saved: Saved, trained: TrainedRows, folder: Path, asked: Shipping, deployment: Deployment, emit: Emit
) -> tuple[Export, Published]:
    merged = None if asked.adapter_only else MergedModel(saved, asked.dtype, deployment)
    size = merged.bytes if merged else sum(map(size_of, adapter_tensors(saved).values()))
    with whole_or_absent(folder) as draft:
        fix = "Free some space, or give another --out or --dtype."
        require_disk(folder, size + _SPARE_BYTES, "The export", fix)
        emit("stage", phase="saving", stage="Merging" if merged and saved.adapter else "Copying")
        if len(trained.contents):
            trained.save(draft)
        if merged:
            merged.write_weights(draft)
            merged.write_settings(draft)
            emit("stage", phase="checking", stage="Checking what was written")
            fields = check_export(saved, draft, merged.dtype, deployment)
            fields |= {"dtype": merged.dtype, "serve": commands.for_folder(saved, folder)}
        else:
            fields = {"findings": write_adapter(saved, draft), "dtype": "fp32"}
            fields["serve"] = commands.for_adapter(saved, folder)
        result = _result(saved, folder, asked, bytes=size, **fields)
        (draft / "README.md").write_text(model_card(saved, result), encoding="utf-8")
        # From the draft, since the user may put files of their own in the folder meanwhile.
        names = names_to_publish(draft)
    return result, {name: folder / name for name in names}


def _as_gguf(
    saved: Saved, trained: TrainedRows, file: Path, asked: Shipping, deployment: Deployment, emit: Emit
) -> tuple[Export, Published]:
    gguf = GgufExport(saved, trained, file, asked, deployment, emit)
    result = _result(saved, file, asked, **gguf.write())
    # Not the Modelfile, whose system prompt is from the rows.
    files: Published = {path.name: path for path in (file, gguf.template) if path}
    return result, files | {"README.md": model_card(saved, result).encode()}


def _in_ollama(result: Export, name: str, modelfile: Path, emit: Emit) -> Export:
    emit("stage", phase="saving", stage=f"Creating {name} in Ollama")
    absent = ollama.create(name, modelfile)
    findings = [absent] if absent else ollama.check_renderer(name)
    for finding in findings:
        emit("finding", finding=finding)
    created = {} if absent else {"ollama": name, "serve": f"ollama run {name}"}
    return result.model_copy(update={**created, "findings": (*result.findings, *findings)})


def _result(saved: Saved, out: Path, asked: Shipping, peak_bytes: int = 0, **fields: Any) -> Export:
    found, unjudged = (
        saved.evaluation,
        "No verdict: the model was not compared with its base when it was trained.",
    )
    return Export(
        out=str(out),
        adapter_only=asked.adapter_only,
        verdict=found.verdict if found else None,
        verdict_text=found.verdict_text if found else unjudged,
        peak_bytes=max(peak_bytes, peak_resident_bytes()),
        **fields,
    )
