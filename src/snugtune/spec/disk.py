"""Writing files that survive a crash, telling whether one has changed, and looking at a place before writing there."""

import contextlib
import errno
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from snugtune.spec.errors import InputError
from snugtune.spec.units import format_size


def replace_file(path: Path, text: str) -> None:
    """Whatever happens, the file is either as it was or whole."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    flush_to_disk(partial)
    partial.replace(path)


def flush_to_disk(path: Path) -> None:
    is_folder = path.is_dir()
    # Windows cannot open a folder, and some file systems cannot flush one.
    with contextlib.suppress(*[OSError] * is_folder):
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def reserve(path: Path, size: int) -> None:
    """Makes a file that takes this much room, which also meets quotas and limits on a file's size."""
    with path.open("wb") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except (AttributeError, OSError) as error:
            if getattr(error, "errno", None) not in (None, errno.EINVAL, errno.EOPNOTSUPP):
                raise
            file.truncate(size)


@contextlib.contextmanager
def as_os_error() -> Iterator[None]:
    """Libraries that are written in Rust report a failed write as a bare `Exception`."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        raise


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path.absolute(), *path.absolute().parents) if os.path.lexists(each))


def require_disk(path: Path, needed: int, purpose: str, fix: str) -> None:
    free = shutil.disk_usage(nearest_existing(path)).free
    if free < needed:
        raise InputError(
            f"{purpose} needs {format_size(needed)} in {path}, where {format_size(free)} is free.", fix
        )


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
