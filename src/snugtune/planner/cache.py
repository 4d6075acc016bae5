"""Plans, traces and calibrations kept between commands. A cache that is missing, damaged or read-only is no error."""

import contextlib
import functools
import hashlib
import json
import os
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from snugtune.spec.cache import cache_folder


def key(kind: str, *parts: Any) -> Path:
    """Any change to snugtune's code or to the libraries gives another key."""
    text = json.dumps([_code_version(), *parts], sort_keys=True, default=str)
    return cache_folder(kind) / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.json"


def load(path: Path, max_age_seconds: float = float("inf")) -> Any:
    with contextlib.suppress(OSError, ValueError):
        if time.time() - path.stat().st_mtime < max_age_seconds:
            return json.loads(path.read_bytes())
    return None


def save(path: Path, content: Any) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        partial.write_text(json.dumps(content), encoding="utf-8")
        partial.replace(path)


version_of = functools.cache(metadata.version)


@functools.cache
def _code_version() -> str:
    digest = hashlib.sha256(" ".join(map(version_of, ("torch", "transformers", "peft"))).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
