"""Where snugtune keeps what it can work out again."""

import os
from pathlib import Path

import platformdirs


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cached result. It may not exist yet, and may not be writable."""
    root = os.environ.get("SNUGTUNE_CACHE") or platformdirs.user_cache_dir("snugtune", appauthor=False)
    return Path(root) / kind
