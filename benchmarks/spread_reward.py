"""A reward that differs inside every group, so that snugtune can skip no answer as having no advantage."""

import zlib
from typing import Any


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]
