"""An export's JSON files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def write_json(content: dict[str, Any], path: Path) -> None:
    """Exports get published, so the places that libraries note having loaded things from are left out."""
    path.write_text(json.dumps(_without_origins(content), indent=2) + "\n", encoding="utf-8")


@contextmanager
def edited_json(path: Path) -> Iterator[dict[str, Any]]:
    content = json.loads(path.read_bytes())
    yield content
    write_json(content, path)


def _without_origins(content: Any) -> Any:
    if not isinstance(content, dict):
        return content
    return {
        key: _without_origins(value)
        for key, value in content.items()
        if key not in ("_name_or_path", "name_or_path") and not key.endswith("_file")
    }
