"""The same job for snugtune: what the script learns, without how it runs."""

import math
from pathlib import Path
from typing import Any

from snugtune.doctor.case import Case
from snugtune.doctor.targets import reach
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.job_file import job_file_text

_HEADER = (
    "# The script's job, from `snugtune doctor`. Precision, quantization, the optimizer, checkpointing and\n"
    "# micro-batches are left to the planner.\n"
)
_NO_DATA = "# Name the data here, or after this file on the command line.\n# data: train.jsonl\n"


def job_of(case: Case, given: dict[str, Any], examples: int | None) -> Job:
    """`given` has the model, and whatever else of the data the user named or the script's paths lead to."""
    script = case.script
    settings: dict[str, Any] = {
        "method": script.method,
        "lr": script.lr,
        "batch_size": min(script.batch_size, 10**9),
        "schedule": next((kind for kind in ("cosine", "constant") if kind in script.schedule), "linear"),
        "weight_decay": script.weight_decay,
        "label_smoothing": script.label_smoothing,
        "seed": script.seed,
        "max_length": script.max_length,
        "max_target_length": script.max_target_length if case.is_seq2seq else None,
        "rope_scaling": script.rope_scaling,
        **({"max_steps": script.max_steps} if script.max_steps > 0 else {"epochs": script.epochs}),
    }
    # Given explicitly, it would rule out updating during backward.
    if script.max_grad_norm != 1 or "max_grad_norm" in script.places:
        settings["max_grad_norm"] = script.max_grad_norm
    steps = settings.get("max_steps") or (
        examples and script.epochs * math.ceil(examples / script.batch_size)
    )
    if script.warmup < 1:
        settings["warmup"] = script.warmup
    elif steps:
        settings["warmup"] = min(0.99, round(script.warmup / steps, 4))
    if script.adapter:
        settings |= {"rank": script.rank, "alpha": script.alpha, "lora_dropout": script.lora_dropout}
        settings["targets"] = _targets(case)
    else:
        settings["freeze_embeddings"] = script.frozen_embeddings
    facts = case.anatomy.facts if case.anatomy else None
    if facts and facts.positions_are_learned and facts.max_positions:
        for name in ("max_length", "max_target_length"):
            settings[name] = settings[name] and min(settings[name], facts.max_positions)
    return Job(**{name: value for name, value in (settings | given).items() if value is not None})


def _targets(case: Case) -> tuple[str, ...] | None:
    targets = case.script.targets
    if case.anatomy is None:
        return targets if isinstance(targets, tuple) and targets else None
    return reach(targets or case.anatomy.usual_targets, case.anatomy).targets


def check_is_new(path: Path) -> None:
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"--emit {path} is no name for a job file.", "End it in .yaml.")
    if path.exists():
        raise InputError(f"--emit {path} would overwrite a file.", "Choose another name, or remove it.")


def emit(job: Job, path: Path) -> None:
    text = job_file_text(job.model_dump(mode="json", exclude_unset=True))
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(_HEADER + text + ("" if job.data else _NO_DATA))
    except OSError as error:
        raise InputError(
            f"--emit {path} cannot be written: {error.strerror}.", "Choose another place."
        ) from error
