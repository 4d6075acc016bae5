"""From options and job files to validated settings, and back to a job file."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from snugtune.spec.base import Spec
from snugtune.spec.errors import InputError, did_you_mean
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine
from snugtune.spec.saving import Saving
from snugtune.spec.setup import Setup
from snugtune.spec.torchrun import torchrun_place

FORMAT_VERSION = 1
_MAX_FILE_BYTES, _MAX_DEPTH = 2**18, 4
_PATH_KEYS = ("model", "data", "tokenizer", "eval_data", "adapter")
_KEYS = [*Job.model_fields, *Machine.model_fields, *Saving.model_fields, "out", "track"]
_TRACKERS = ("tensorboard", "wandb")
# A flag that changes one of these also drops the job file's settings that only suited the old value.
_SUPERSEDES = {
    "epochs": ("max_steps",),
    "method": ("rank", "alpha", "targets", "lora_dropout", "freeze_embeddings", "adapter"),
    "eval_data": ("eval",),
    "eval": ("eval_data",),
    "engine": ("engine", "zero_stage", "offload_optimizer", "offload_parameters", "bucket_size"),
}

SpecType = TypeVar("SpecType", bound=Spec)


@dataclass(frozen=True)
class Request:
    job: Job
    machine: Machine
    out: str | None = None
    # The setup of the run that wrote the job file. It is taken again if it still fits.
    earlier_setup: Setup | None = None
    saving: Saving = field(default_factory=Saving)
    track: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: str | os.PathLike[str], options: dict[str, Any]) -> "Request":
        """`model` may be a job file, which the options then override. None is an option not given."""
        model = os.fspath(model)
        given = {key: _path_as_text(value) for key, value in options.items() if value is not None}
        if given.get("resume") and Path(model, "job.yaml").is_file():
            model = str(Path(model, "job.yaml"))
        if (
            given.get("resume")
            and Path(model).name == "job.yaml"
            and Path(model).with_name("plan.json").exists()
        ):
            given.setdefault("out", str(Path(model).parent))
        is_file = model.lower().endswith((".yaml", ".yml")) and not Path(model).is_dir()
        saved = _read(Path(model)) if is_file else {"model": model}
        earlier = saved.pop("setup", None)
        saved = _without_superseded(saved, given)
        settings = {key: value for key, value in (saved | given).items() if value is not None}
        if isinstance(saved.get("set"), dict) and isinstance(given.get("set"), dict):
            settings["set"] = saved["set"] | given["set"]

        def place(key: str) -> str:
            return f"{key} in {model}" if is_file and key not in given else f"--{key.replace('_', '-')}"

        for key in (key for key in settings if key not in _KEYS):
            raise InputError(
                f"There is no such setting: {place(str(key))}.",
                f"{did_you_mean(str(key), _KEYS)}`snugtune train --help` lists them.",
            )
        job, machine, saving = (
            validated(kind, {key: settings[key] for key in kind.model_fields if key in settings}, place)
            for kind in (Job, Machine, Saving)
        )
        assert isinstance(job, Job) and isinstance(machine, Machine) and isinstance(saving, Saving)
        setup = None
        if earlier is not None and given.keys() <= {"out", "track", *Saving.model_fields}:
            setup = validated(Setup, earlier, lambda key: f"setup.{key} in {model}")
        track = _trackers(settings.get("track", ()), place("track"))
        return cls(job, machine, str(settings["out"]) if "out" in settings else None, setup, saving, track)


def job_file_text(job: Job, machine: Machine, saving: Saving, setup: Setup) -> str:
    settings = job.model_dump(mode="json") | machine.model_dump(mode="json", exclude_defaults=True)
    settings |= saving.model_dump(exclude_defaults=True, exclude={"resume"})
    for key in _PATH_KEYS:
        if settings[key] and Path(settings[key]).exists():
            settings[key] = str(Path(settings[key]).resolve())
    content = {"format_version": FORMAT_VERSION, **settings, "setup": setup.model_dump()}
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def _trackers(given: Any, place: str) -> tuple[str, ...]:
    words = given if isinstance(given, list | tuple) else str(given).split(",")
    names = tuple(dict.fromkeys(str(word).strip().lower() for word in words))
    for name in (name for name in names if name not in _TRACKERS):
        raise InputError(
            f"{place}: there is no tracker {name[:60]!r}.", f"Name one or both of: {','.join(_TRACKERS)}"
        )
    return names


def _without_superseded(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    usual = {name: each.default for name, each in (Job.model_fields | Machine.model_fields).items()} | saved
    changed = [key for key in _SUPERSEDES if key in given and given[key] != usual[key]]
    dropped = {name for key in changed for name in _SUPERSEDES[key]}
    if given.get("engine") == "local" or torchrun_place():
        dropped.add("processes")
    if given.get("processes") not in (None, 1) and saved.get("engine") == "local":
        dropped.add("engine")
    kept = {name: value for name, value in saved.items() if name not in dropped}
    if isinstance(pins := kept.get("set"), dict):
        kept["set"] = {name: value for name, value in pins.items() if name not in dropped}
    return kept


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def validated(kind: type[SpecType], settings: Any, place: Any, command: str = "train") -> SpecType:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        key, problem = (
            str(first["loc"][0]) if first["loc"] else "",
            first["msg"].removeprefix("Value error, "),
        )
        if first["type"] == "missing":
            raise InputError(f"There is no {place(key)}.", f"Add a line that starts with `{key}:`.") from None
        is_quotable = first["type"] != "value_error" and isinstance(first["input"], str | int | float)
        given = f", not {str(first['input'])[:60]}" if is_quotable else ""
        quote = "A template must be in quotes. " if key in ("prompt", "response") else ""
        raise InputError(
            f"{place(key)}: {problem}{given}.", f"{quote}`snugtune {command} --help` describes it."
        ) from None


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise InputError(
                f"{path} is over {_MAX_FILE_BYTES // 1024} KiB, too large for a job file.", "Check the name."
            )
        _check_structure(content, path)
        settings = yaml.safe_load(content)
    except OSError as error:
        raise InputError(
            f"The job file {path} cannot be read: {error.strerror}.", "Check its name."
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}," if mark else str(path)
        problem = getattr(error, "problem", None) or type(error).__name__
        raise InputError(f"{where} is not valid YAML: {problem}.", "Put templates in quotes.") from error
    if not isinstance(settings, dict):
        raise InputError(
            f"{path} is not a job file.", "It needs lines such as `model: google/flan-t5-small`."
        )
    if settings.pop("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(
            f"{path} has a format_version that this snugtune does not know.", "Upgrade snugtune."
        )
    settings = {str(key).replace("-", "_"): value for key, value in settings.items()}
    for key in _PATH_KEYS:
        # A path is looked for beside the job file first, and then from the working folder.
        if isinstance(value := settings.get(key), str) and value and os.path.exists(path.parent / value):  # noqa: PTH110
            settings[key] = str(path.parent / value)
    return settings


def _check_structure(content: bytes, path: Path) -> None:
    """Aliases can make a small file expand without bound, and deep nesting makes it slow to parse."""
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if isinstance(event, yaml.AliasEvent):
            raise InputError(f"{path} uses YAML aliases, which a job file may not.", "Write the values out.")
        if depth > _MAX_DEPTH:
            raise InputError(f"{path} is nested too deeply for a job file.", "Write one `key: value` a line.")
