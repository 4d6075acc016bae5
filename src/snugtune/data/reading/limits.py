"""What one record may be, and the error for a row that cannot be used."""

from typing import Any

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 100
MAX_TREE_DEPTH = 500
# A compressed file is a bomb when it passes both. Real text shrinks about fivefold.
MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 64 * 2**20

TOO_LONG = f"it is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters for one record"
TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"


class BadRow(Exception):
    """Why a row cannot be used, as a clause that follows its file and line.

    Readers yield it in place of a row or a cell, since raising would end the stream.
    """


def is_bomb(stored_bytes: int, expanded_bytes: int) -> bool:
    return expanded_bytes > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored_bytes)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True
