"""Whether a query gives the same rows as a known one, in an SQLite that is in memory and can only be read.

Data sets seldom have rows in their tables, and on empty tables every query agrees. So an empty table is filled with
made-up rows, many of which hold the values that the known query looks for, or values just beside them.

SQLite cannot be interrupted while it compiles a query or calls a function, and its limit on memory is for a whole
process. So this file runs as a program of its own, and imports only the standard library.
"""

import faulthandler
import json
import random
import re
import sqlite3
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import lru_cache
from itertools import islice
from typing import Any

# The count ends a query at the same point on every machine. The clock is for steps that are each slow.
_MOST_INSTRUCTIONS, _MOST_SECONDS = 2_000_000, 2.0
_MOST_ROWS, _MOST_PAGES, _LONGEST_VALUE = 10_000, 4096, 4096
_MOST_HEAP_BYTES, _MOST_RESULT_BYTES = 2**26, 2**24
_MADE_UP_ROWS, _DATABASES, _TRIES = 24, 2, 6
_FAILURES = (sqlite3.Error, ValueError, MemoryError, OverflowError)
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_BUILDING = _READING | {
    *(sqlite3.SQLITE_CREATE_TABLE, sqlite3.SQLITE_CREATE_INDEX, sqlite3.SQLITE_CREATE_VIEW),
    *(sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE),
}
_STATEMENT = re.compile(r"\b(?:CREATE\s+(?:TABLE|VIEW)|INSERT\s+INTO)\b", re.IGNORECASE)
_BARE_TABLE = re.compile(r"\b(\w+) ?\((\w+(?:, ?\w+)*)\)")
_TOKEN = re.compile(r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`|-?\d+(?:\.\d+)?(?!\w)|\w+""")
_FENCED = re.compile(r"```(?:sql\w*)?(.*?)(?:```|$)", re.IGNORECASE | re.DOTALL)

Rows = list[tuple[Any, ...]]


# The answers to one prompt come together.
@lru_cache(maxsize=1)
def _judge_for(texts: tuple[str, ...], known: str) -> Callable[[str], bool] | None:
    """`texts` describe the tables. None if the known query fails on them, or finds nothing."""
    known, statements = _bare(known), _schema(texts)
    is_ordered = bool(re.search(r"\border\s+by\b", known, re.IGNORECASE))
    cases: list[tuple[bytes, Rows]] = []
    for seed in range(_TRIES):
        if len(cases) < _DATABASES and (database := _built(statements, known, random.Random(seed))):
            rows = _result(database, known)
            cases += [(database, rows)] if rows and any(map(any, rows)) else []

    def agrees(query: str, database: bytes, expected: Rows) -> bool:
        rows = _result(database, query) or []
        return rows == expected if is_ordered else Counter(rows) == Counter(expected)

    return (lambda query: all(agrees(_bare(query), *case) for case in cases)) if cases else None


def _bare(text: str) -> str:
    """A chat model puts its query in a code block."""
    return (fenced[1] if (fenced := _FENCED.search(text)) else text).strip()


def _schema(texts: tuple[str, ...]) -> list[str]:
    for text in texts:
        if starts := [each.start() for each in _STATEMENT.finditer(text)]:
            return [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    tables = (each for text in texts for each in _BARE_TABLE.findall(text))
    return [f"CREATE TABLE {name} ({columns})" for name, columns in tables]


def _connect(allowed: set[int], database: bytes | None = None) -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", isolation_level=None)
    if database:
        connection.deserialize(database)
    # With no room to attach a database, and with sorting done in memory, nothing can open a file.
    connection.executescript(f"PRAGMA temp_store = MEMORY; PRAGMA max_page_count = {_MOST_PAGES}")
    connection.execute(f"PRAGMA hard_heap_limit = {_MOST_HEAP_BYTES}")
    connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _LONGEST_VALUE)
    connection.set_authorizer(
        lambda action, *_: sqlite3.SQLITE_OK if action in allowed else sqlite3.SQLITE_DENY
    )
    thousands = iter(range(_MOST_INSTRUCTIONS // 1000))
    connection.set_progress_handler(lambda: next(thousands, None) is None, 1000)
    # It ends the process from a thread of its own, whatever SQLite is doing.
    faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
    return connection


def _result(database: bytes, query: str) -> Rows | None:
    with closing(_connect(_READING, database)) as connection, suppress(*_FAILURES):
        rows: Rows = []
        room = _MOST_RESULT_BYTES
        for row in islice(connection.execute(query), _MOST_ROWS):
            if (room := room - sum(map(sys.getsizeof, row))) < 0:
                return None
            # A sum in another order rounds differently.
            rows.append(tuple(round(each, 6) if isinstance(each, float) else each for each in row))
        return rows
    return None


def _built(statements: list[str], known: str, chance: random.Random) -> bytes | None:
    with closing(_connect(_BUILDING)) as connection, suppress(*_FAILURES):
        for statement in statements:
            _execute_start(connection, statement)
        for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            table = '"' + name.replace('"', '""') + '"'
            if (found := connection.execute(f"SELECT * FROM {table}")).fetchone() is None:
                columns = [each[0] for each in found.description]
                for row in _made_up_rows(columns, known, chance):
                    with suppress(sqlite3.IntegrityError):
                        connection.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", row)
        connection.set_authorizer(None)
        return connection.serialize()
    return None


def _execute_start(connection: sqlite3.Connection, text: str) -> None:
    """Prose may follow a statement, so it is taken up to the last semicolon or bracket at which it runs."""
    ends = [each.end() for each in re.finditer(r"[;)]", text)]
    for end in (len(text), *ends[:-50:-1]):
        with suppress(sqlite3.Error):
            connection.execute(text[:end])
            return


def _made_up_rows(columns: list[str], known: str, chance: random.Random) -> Iterator[list[Any]]:
    sought: dict[str, list[Any]] = {column.casefold(): [] for column in columns}
    latest: list[Any] = []
    # A value in a query belongs to the column that was named last before it.
    for token in _TOKEN.findall(known):
        is_quoted = token[0] in "'\"`"
        word = token[1:-1].replace(token[0] * 2, token[0]) if is_quoted else token
        if token[0] != "'" and word.casefold() in sought:
            latest = sought[word.casefold()]
        elif is_quoted:
            latest.append(word.replace("%", ""))
        elif re.fullmatch(r"-?[\d.]+", word):
            number = float(word) if "." in word else int(word)
            latest += [number - 1, number, number + 1]
    for _ in range(_MADE_UP_ROWS):
        # Small numbers elsewhere, so that keys join and groups have several rows.
        yield [
            chance.choice(values) if values and chance.random() < 0.7 else chance.randint(1, _MADE_UP_ROWS)
            for values in (sought[column.casefold()] for column in columns)
        ]


def _main() -> None:
    for texts, known, query in json.load(sys.stdin):
        judge = _judge_for(tuple(texts), known)
        print(int(bool(judge and judge(query))), flush=True)


if __name__ == "__main__":
    _main()
