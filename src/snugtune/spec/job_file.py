"""A job file's YAML, read within limits and written so that it works from any folder."""

import os
from pathlib import Path
from typing import Any

import yaml

from snugtune.spec.encodings import decoded
from snugtune.spec.errors import InputError

FORMAT_VERSION = 2
_MAX_FILE_BYTES, _MAX_DEPTH = 2**18, 4
_PATH_KEYS = ("model", "data", "tokenizer", "eval_data", "adapter")


def job_file_text(settings: dict[str, Any]) -> str:
    found = {
        key: _located(settings[key], Path(), is_absolute=True) for key in _PATH_KEYS if settings.get(key)
    }
    content = {"format_version": FORMAT_VERSION, **settings, **found}
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def read_job_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise InputError(
                f"{path} is over {_MAX_FILE_BYTES // 1024} KiB, too large for a job file.", "Check the name."
            )
        text = decoded(content, path, "Save the job file as UTF-8.")
        _check_structure(text, path)
        settings = yaml.safe_load(text)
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
    version = settings.pop("format_version", FORMAT_VERSION)
    if version not in (1, FORMAT_VERSION):
        raise InputError(
            f"{path} has a format_version that this snugtune does not know.", "Upgrade snugtune."
        )
    settings = {str(key).replace("-", "_"): value for key, value in settings.items()}
    if version == 1 and "setup" in settings:
        # Runs of format 1 split by shuffling, and must hold out the same rows when they are read again.
        settings.setdefault("split", "shuffle")
    if "setup" in settings:
        # A run's file that names no objective was supervised, whatever the shape of its data.
        settings.setdefault("objective", "sft")
    # A path is looked for beside the job file first, and then from the working folder.
    return settings | {key: _located(settings[key], path.parent) for key in _PATH_KEYS if key in settings}


def _located(value: Any, folder: Path, is_absolute: bool = False) -> Any:
    """A name, or each in a list, as a path if that folder has it."""
    if isinstance(value, list | tuple):
        return [_located(each, folder, is_absolute) for each in value]
    if isinstance(value, str) and value and os.path.exists(path := folder / value):  # noqa: PTH110
        return str(path.resolve() if is_absolute else path)
    return value


def _check_structure(text: str, path: Path) -> None:
    """Aliases can make a small file expand without bound, and deep nesting makes it slow to parse."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if isinstance(event, yaml.AliasEvent):
            raise InputError(f"{path} uses YAML aliases, which a job file may not.", "Write the values out.")
        if depth > _MAX_DEPTH:
            raise InputError(f"{path} is nested too deeply for a job file.", "Write one `key: value` a line.")
