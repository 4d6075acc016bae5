"""A run folder. Nothing in it is ever overwritten."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from snugtune.spec.errors import InputError, SnugtuneError
from snugtune.spec.results import Event
from snugtune.spec.units import format_size

_OWN_NAMES = ("job.yaml", "plan.json", "events.jsonl", "summary.json", "model", "model.partial", "given-data")


class RunFolder:
    def __init__(self, out: str | None, model: str) -> None:
        """Checks that the folder can be used, and makes nothing yet."""
        self.path = Path(out) if out else _free_name(model)
        self._is_open = False
        self._waiting: list[Event] = []
        if taken := [name for name in _OWN_NAMES if os.path.lexists(self.path / name)]:
            what = "a run" if "job.yaml" in taken else taken[0]
            raise InputError(
                f"{self.path} already holds {what}.", "Give another --out, or delete that folder."
            )
        nearest = nearest_existing(self.path)
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(
                f"{self.path} cannot be made: {nearest} is not a writable folder.", "Give another --out."
            )

    def open(self, job_text: str, plan_json: str) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be made: {error.strerror}.", "Give another --out."
            ) from error
        self.write("job.yaml", job_text)
        self.write("plan.json", plan_json)
        self._is_open = True
        for event in self._waiting:
            self.log(event)

    def write(self, name: str, text: str) -> None:
        with self._writing(name), (self.path / name).open("x", encoding="utf-8") as file:
            file.write(text.rstrip("\n") + "\n")

    def log(self, event: Event) -> None:
        if not self._is_open:
            self._waiting.append(event)
            return
        with self._writing("events.jsonl"), (self.path / "events.jsonl").open("a", encoding="utf-8") as file:
            file.write(event.model_dump_json(exclude_none=True) + "\n")

    @contextmanager
    def new_model_folder(self) -> Iterator[Path]:
        """It gets its name only once it is whole."""
        partial = self.path / "model.partial"
        with self._writing("model"):
            partial.mkdir()
            try:
                yield partial
            except BaseException:
                shutil.rmtree(partial, ignore_errors=True)
                raise
            partial.rename(self.path / "model")

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileExistsError as error:
            raise InputError(f"Another run has taken {self.path}.", "Give another --out.") from error
        except OSError as error:
            raise SnugtuneError(
                f"{self.path / name} cannot be written: {error.strerror}.", "Check the disk."
            ) from error


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path.absolute(), *path.absolute().parents) if os.path.lexists(each))


def require_disk(path: Path, needed: int, purpose: str, fix: str) -> None:
    free = shutil.disk_usage(nearest_existing(path)).free
    if free < needed:
        raise InputError(
            f"{purpose} needs {format_size(needed)} in {path}, where {format_size(free)} is free.", fix
        )


def _free_name(model: str) -> Path:
    stem = re.sub(r"[^\w.-]", "-", Path(model).absolute().name)
    return next(
        path for number in itertools.count(1) if not (path := Path("runs") / f"{stem}-{number}").exists()
    )
