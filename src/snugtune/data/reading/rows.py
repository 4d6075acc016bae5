"""Save rows held in Python as a file that `open_source` reads."""

import json
from pathlib import Path


def write_rows(rows: object, path: Path) -> None:
    assert isinstance(rows, list)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
