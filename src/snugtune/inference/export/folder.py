"""An export's folder or file, which ends whole or absent. What a killed export leaves, the next one clears away."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from snugtune.spec.disk import flush_to_disk, replace_file
from snugtune.spec.errors import InputError
from snugtune.spec.folder_lock import LOCK_FILE, locked
from snugtune.spec.shipping import is_gguf

_DRAFT, _MOVING = ".snugtune.export", "moving.json"
_CONFIGS = {"config.json", "adapter_config.json"}
_FILE_ENDINGS = (".ggml", ".safetensors", ".bin", ".pt", ".pth", ".onnx", ".zip", ".tar", ".gz")


def require_free(folder: Path) -> None:
    if (ending := folder.suffix.lower()) in _FILE_ENDINGS and not folder.is_dir():
        raise InputError(
            f"--out {folder} names a {ending} file, and an export is a folder of safetensors or a GGUF file.",
            f"Give a folder, such as --out {folder.with_suffix('')}, or a name that ends in .gguf.",
        )
    if not os.path.lexists(folder):
        return
    if is_gguf(folder):
        raise InputError(f"{folder} already exists.", "Remove it, or give another --out.")
    if not folder.is_dir():
        raise InputError(f"{folder} already exists, and is not a folder.", "Give another --out.")
    if others := sorted(
        {path.name for path in folder.iterdir()} - {_DRAFT, LOCK_FILE, *_being_moved(folder)}
    ):
        raise InputError(f"{folder} already exists, and holds {others[0]}.", "Give a new or empty --out.")


@contextmanager
def whole_or_absent(folder: Path) -> Iterator[Path]:
    """Gives the folder to write in."""
    files = folder / _DRAFT / "files"
    with _writing(folder, folder):
        require_free(folder)
        try:
            _clear(folder)
            files.mkdir(parents=True)
            yield files
            # Until it has its config, nothing takes the folder for a model.
            names = sorted((path.name for path in files.iterdir()), key=lambda name: name in _CONFIGS)
            replace_file(folder / _DRAFT / _MOVING, json.dumps(names))
            for name in names:
                (files / name).rename(folder / name)
            shutil.rmtree(folder / _DRAFT)
        finally:
            _clear(folder)


@contextmanager
def draft_beside(file: Path) -> Iterator[tuple[Path, Callable[[Path, Path], None]]]:
    """Gives a folder to work in, and a function that moves a finished file out of it. A failure takes those back."""
    hidden, placed = file.absolute().with_name(f".{file.name}{_DRAFT}"), list[Path]()

    def place(made: Path, path: Path) -> None:
        flush_to_disk(made)
        if os.path.lexists(path):
            raise InputError(f"{path} was made by something else during the export.", "Give another --out.")
        placed.append(made.rename(path))

    try:
        with _writing(hidden, file):
            try:
                shutil.rmtree(hidden / "files", ignore_errors=True)
                (hidden / "files").mkdir()
                yield hidden / "files", place
                placed.clear()
            finally:
                shutil.rmtree(hidden / "files", ignore_errors=True)
                for path in placed:
                    path.unlink()
    finally:
        # The lock removes only a folder that it made, and not that of a killed export.
        with suppress(OSError):
            hidden.rmdir()


@contextmanager
def _writing(folder: Path, out: Path) -> Iterator[None]:
    try:
        with locked(folder, f"Another command is writing {out}."):
            yield
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}.", "Give another --out.") from error


def _being_moved(folder: Path) -> list[str]:
    """What an export had moved into place when it ended. With the config there, the model is whole and stays."""
    with suppress(OSError, ValueError, TypeError):
        listed = json.loads((folder / _DRAFT / _MOVING).read_bytes())
        names = [path.name for path in folder.iterdir() if path.name in listed]
        return [] if _CONFIGS & set(names) else names
    return []


def _clear(folder: Path) -> None:
    for path in (folder / name for name in _being_moved(folder)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.rmtree(folder / _DRAFT, ignore_errors=True)
