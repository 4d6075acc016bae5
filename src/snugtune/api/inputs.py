"""What the functions do first with their arguments."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snugtune.data.reading.rows import ROWS_FOLDER, write_rows
from snugtune.spec.results import Emit, Event


def passing_on(on_event: Callable[[Event], None] | None) -> Emit:
    """For a command that keeps no log."""
    return lambda kind, **fields: on_event(Event(kind=kind, time=time.time(), **fields)) if on_event else None


def _are_names(data: Any) -> bool:
    names = data if isinstance(data, list | tuple) and data else [data]
    return data is None or all(isinstance(each, str | os.PathLike) for each in names)


@contextmanager
def rows_as_files(options: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Path]]]:
    keys = [key for key in ("data", "eval_data") if not _are_names(options.get(key))]
    if not keys:
        yield options, {}
        return
    with tempfile.TemporaryDirectory(prefix=ROWS_FOLDER) as folder:
        files = {key: Path(folder) / f"{key}.jsonl" for key in keys}
        for key, path in files.items():
            write_rows(options[key], path)
        yield options | files, files
