"""Save rows held in Python as a file that `open_source` reads."""

import datetime
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np

from snugtune.data.reading.arrow_files import from_arrow
from snugtune.data.reading.limits import MAX_NESTING, TOO_DEEP, BadRow
from snugtune.spec.errors import InputError

_KINDS = "Give a list of dicts, a pandas DataFrame, a datasets.Dataset, or the path of a file."
# Begins the name of the temporary folder that holds rows from memory.
ROWS_FOLDER = "snugtune-rows-"


def shown_name(name: str) -> str:
    """What messages call some data. Rows from memory go by their argument, as in `<eval_data>`."""
    return f"<{Path(name).stem}>" if Path(name).parent.name.startswith(ROWS_FOLDER) else name


def write_rows(rows: object, path: Path) -> None:
    """Write JSON Lines in which line N is row N."""
    source = _iterate(rows)
    number = 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for number, row in enumerate(source, 1):
            if not isinstance(row, Mapping):
                raise InputError(f"Row {number} of the data is of the type {type(row).__name__}.", _KINDS)
            try:
                # Escapes read the same under any --encoding, and a lone surrogate is reported when it is read.
                file.write(json.dumps(_jsonable(row, 1)) + "\n")
            except (BadRow, ValueError) as reason:
                fix = "Turn that value into text, or drop its column."
                raise InputError(f"Row {number} of the data cannot be saved: {reason}.", fix) from None
    if not number:
        raise InputError("The data has no rows.", _KINDS)


def _is_instance(value: object, module: str, *classes: str) -> bool:
    """A library that was never imported cannot have made the value."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, name) for name in classes))


def _iterate(rows: Any) -> Iterator[Any]:
    if _is_instance(rows, "pandas", "DataFrame"):
        if not rows.columns.is_unique:
            raise InputError("The DataFrame has two columns with the same name.", "Rename or drop one.")
        return (dict(zip(rows.columns, row, strict=True)) for row in rows.itertuples(index=False, name=None))
    if _is_instance(rows, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise InputError(
            f"The data has the parts {', '.join(rows)}.", 'Give one of them, as in data["train"].'
        )
    if _is_instance(rows, "datasets", "Dataset", "IterableDataset"):
        has_transform = getattr(rows, "format", {}).get("type") == "custom"
        features = None if has_transform or not rows.features else rows.features.to_dict()
        return (from_arrow(row, features) for row in (rows if has_transform else rows.with_format(None)))
    if isinstance(rows, str | bytes | Mapping | os.PathLike) or not isinstance(rows, Iterable):
        raise InputError(f"Data of the type {type(rows).__name__} cannot be read as rows.", _KINDS)
    return iter(rows)


def _jsonable(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float | np.floating):
        # Through its text, so that a float32 0.1 does not become 0.10000000149.
        return None if math.isnan(value) else float(str(value))
    if isinstance(value, Mapping | list | tuple | np.ndarray) and depth > MAX_NESTING:
        raise BadRow(TOO_DEEP)
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [_jsonable(item, depth + 1) for item in value]
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, np.generic | np.ndarray):
        return _jsonable(value.item(), depth)
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal | UUID | os.PathLike):
        return str(value)
    raise BadRow(f"it holds a value of the type {type(value).__name__}")
