"""The model that a job starts from, which may be where an earlier run ended."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from snugtune.data.objective import with_objective
from snugtune.data.sources import open_parts
from snugtune.inference.saved import Saved
from snugtune.models.adapter import starting_source
from snugtune.models.adapter_config import CONFIG_FILE
from snugtune.models.source import ModelSource
from snugtune.planner.defaults import with_model_defaults, with_time_defaults
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.sweep import refuse_sweep_folder


def open_model(job: Job, checks_base: bool = False) -> tuple[Job, ModelSource]:
    """The job names a commit from here on. `checks_base` reads the weights that an earlier run started from."""
    job = with_time_defaults(from_earlier_run(job, checks_base))
    source, dropout = starting_source(job), job.dropout
    if (job := with_objective(job)).dropout != dropout:
        source = starting_source(job.model_copy(update={"revision": source.commit}))
    return with_model_defaults(job.model_copy(update={"revision": source.commit}), source), source


def from_earlier_run(job: Job, checks_base: bool = False) -> Job:
    """MODEL may be a run folder. The job then takes what the run settled and it does not name itself."""
    refuse_sweep_folder(Path(job.model))
    is_run = any((Path(job.model) / name).is_file() for name in ("job.yaml", CONFIG_FILE))
    if not is_run and job.adapter is None:
        return job
    if is_run and job.adapter is not None:
        raise InputError(f"{job.model} is a run, and --adapter names one too.", "Leave --adapter out.")
    saved = replace(
        Saved.open(job.adapter or job.model),
        given_base=None if is_run else job.model,
        given_revision=job.revision,
        checks_base=checks_base,
    )
    changes: dict[str, Any] = _templates(job, saved)
    if saved.request:
        # Another seed or split would hold out rows that the run was trained on.
        changes |= saved.request.job.model_dump(include={"seed", "split"} - job.model_fields_set)
    if saved.adapter is None:
        if job.adapter is not None:
            raise InputError(
                f"{job.adapter} holds a whole model, not an adapter.", "Give it as MODEL instead."
            )
        return job.model_copy(update={**changes, "model": saved.name})
    for name, value in (settings := saved.adapter.settings_for(job)).items():
        asked = getattr(job, name)
        if asked and (set(asked) != set(value) if name == "targets" else asked != value):
            raise InputError(
                f"--{name.replace('_', '-')} differs from that of the adapter in {saved.name}, which has {value}.",
                "Leave it out, or run `snugtune export` and train the exported model.",
            )
    changes |= {
        **settings,
        "model": saved.source.name,
        "revision": saved.source.commit,
        "adapter": saved.name,
        "tokenizer": job.tokenizer or saved.tokenizer_home,
        "rope_scaling": job.rope_scaling or (saved.request and saved.request.job.rope_scaling),
    }
    if job.quantize == "auto" and saved.usage.quantize in ("nf4", "int8"):
        changes["quantize"] = saved.usage.quantize
    return job.model_copy(update=changes)


def _templates(job: Job, saved: Saved) -> dict[str, Any]:
    """The run's own, if the new data has their fields."""
    earlier = saved.request and saved.request.job
    if not earlier or job.data is None or job.prompt or job.response:
        return {}
    templates = {"prompt": earlier.prompt, "response": earlier.response}
    try:
        open_parts(job.model_copy(update={**templates, "eval": False, "held_out": None}))
    except InputError:
        return {}
    return templates
