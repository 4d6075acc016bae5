"""What `train` or `plan` is asked to do, by its options over a job file."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.job_file import job_file_text, read_job_file
from snugtune.spec.machine import Machine
from snugtune.spec.options import SpecType, as_name, given_among, validated
from snugtune.spec.other_names import hint_for
from snugtune.spec.saving import Saving
from snugtune.spec.setup import Setup
from snugtune.spec.torchrun import torchrun_place
from snugtune.spec.using import Answering

# These change neither what is learned nor the setup.
_NEUTRAL_KEYS = (*Saving.model_fields, "out", "track", "answers")
_KEYS = [*Job.model_fields, *Machine.model_fields, *_NEUTRAL_KEYS]
_TRACKERS = ("tensorboard", "wandb")
# A flag that changes one of these also drops the job file's settings that only suited the old value.
_SUPERSEDES = {
    "epochs": ("max_steps",),
    "time": ("epochs", "max_steps", "resized"),
    "rank": ("expert_rank",),
    "targets": ("expert_rank",),
    "method": (
        *("rank", "expert_rank", "alpha", "targets", "lora_dropout", "freeze_embeddings", "adapter"),
        *("rslora", "dora", "lora_plus"),
    ),
    "rslora": ("alpha",),
    "data": ("weights", "encoding"),
    "objective": ("beta", "preference_loss", "sft_weight", "undesirable_weight", "reward", "generations"),
    "eval_data": ("eval", "held_out"),
    "held_out": ("eval", "eval_data"),
    "eval": ("eval_data", "held_out"),
    "engine": ("engine", "zero_stage", "offload_optimizer", "offload_parameters", "bucket_size"),
}


@dataclass(frozen=True)
class Request:
    job: Job
    machine: Machine
    out: str | None = None
    # The setup of the run that wrote the job file. It is taken again if it still fits.
    earlier_setup: Setup | None = None
    saving: Saving = field(default_factory=Saving)
    track: tuple[str, ...] = ()
    answers: int | None = None
    # `--lr auto`, under which the job has no rate of its own.
    finds_lr: bool = field(default=False, kw_only=True)
    # As it was given, and not yet loaded. It is never written to a job file, nor read from one.
    metric: Any = None

    @classmethod
    def of(cls, model: str | os.PathLike[str], options: dict[str, Any]) -> "Request":
        """`model` may be a job file, which the options then override. None is an option not given."""
        model = as_name(model)
        given = given_among(options)
        metric = given.pop("metric", None) or None
        if given.get("resume") and _is_run_to_resume(model, given):
            model = str(Path(model, "job.yaml"))
        if (
            given.get("resume")
            and Path(model).name == "job.yaml"
            and Path(model).with_name("plan.json").exists()
        ):
            given.setdefault("out", str(Path(model).parent))
        is_file = model.lower().endswith((".yaml", ".yml")) and not Path(model).is_dir()
        saved = read_job_file(Path(model)) if is_file else {"model": model}
        if "metric" in saved:
            raise InputError(
                f"{model} names a metric, but a job file is not allowed to run code.",
                "Remove that line, and add to the command: --metric FILE.py:FUNCTION",
            )
        earlier = saved.pop("setup", None)
        saved = _without_superseded(saved, given, is_of_a_run=bool(earlier or saved.get("resized")))
        settings = {key: value for key, value in (saved | given).items() if value is not None}
        if isinstance(saved.get("set"), dict) and isinstance(given.get("set"), dict):
            settings["set"] = saved["set"] | given["set"]

        if finds_lr := str(settings.get("lr")).strip().lower() == "auto":
            del settings["lr"]

        def place(key: str) -> str:
            return f"{key} in {model}" if is_file and key not in given else f"--{key.replace('_', '-')}"

        for key in (key for key in settings if key not in _KEYS):
            raise InputError(
                f"There is no such setting: {key if key in given else place(str(key))}.",
                f"{hint_for(str(key), [*_KEYS, 'metric'])}`snugtune train --help` lists them.",
            )

        def take(kind: type[SpecType]) -> SpecType:
            return validated(
                kind, {key: settings[key] for key in kind.model_fields if key in settings}, place
            )

        job, machine, saving = take(Job), take(Machine), take(Saving)
        setup = None
        if earlier is not None and given.keys() <= set(_NEUTRAL_KEYS):
            setup = validated(Setup, earlier, lambda key: f"setup.{key} in {model}")
        track = _trackers(settings.get("track", ()), place("track"))
        out = str(settings["out"]) if "out" in settings else None
        answers = take(Answering).answers
        if metric and (answers == 0 or not job.eval):
            raise InputError(
                f"--metric scores answers, and with {'--answers 0' if job.eval else '--no-eval'} there are none.",
                "Leave one out.",
            )
        return cls(job, machine, out, setup, saving, track, answers, metric, finds_lr=finds_lr)

    def text(self, setup: Setup) -> str:
        """The job file of a run with this setup."""
        settings = self.job.model_dump(mode="json")
        settings |= self.machine.model_dump(mode="json", exclude_defaults=True)
        settings |= {} if self.answers is None else {"answers": self.answers}
        settings |= self.saving.model_dump(exclude_defaults=True, exclude={"resume"})
        return job_file_text(settings | {"setup": setup.model_dump()})


def _is_run_to_resume(model: str, given: dict[str, Any]) -> bool:
    """Given with data and another --out, a run is only where a new one starts from."""
    if not Path(model, "job.yaml").is_file():
        return False
    return "data" not in given or Path(str(given.get("out", model))).resolve() == Path(model).resolve()


def _trackers(given: Any, place: str) -> tuple[str, ...]:
    words = given if isinstance(given, list | tuple) else str(given).split(",")
    names = tuple(dict.fromkeys(str(word).strip().lower() for word in words))
    for name in (name for name in names if name not in _TRACKERS):
        raise InputError(
            f"{place}: there is no tracker {name[:60]!r}.", f"Name one or both of: {','.join(_TRACKERS)}"
        )
    return names


def _without_superseded(saved: dict[str, Any], given: dict[str, Any], is_of_a_run: bool) -> dict[str, Any]:
    usual = {name: each.default for name, each in (Job.model_fields | Machine.model_fields).items()} | saved
    changed = [key for key in _SUPERSEDES if key in given and given[key] != usual[key]]
    if "time" in changed and (saved.get("time") or not is_of_a_run):
        # The user wrote these epochs or steps, so they stay as limits. Only those that a run settled give way.
        changed.remove("time")
    dropped = {name for key in changed for name in _SUPERSEDES[key]}
    if (
        saved.get("drop_long") == "all"
        and given.get("max_length", usual["max_length"]) != usual["max_length"]
    ):
        dropped.add("drop_long")
    if given.get("engine") == "local" or torchrun_place():
        dropped.add("processes")
    if given.get("processes") not in (None, 1) and saved.get("engine") == "local":
        dropped.add("engine")
    kept = {name: value for name, value in saved.items() if name not in dropped}
    if isinstance(pins := kept.get("set"), dict):
        kept["set"] = {name: value for name, value in pins.items() if name not in dropped}
    return kept
