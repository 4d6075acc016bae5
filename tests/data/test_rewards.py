import json
import sys
import time

import pytest

from snugtune.data.records import Record
from snugtune.data.rewards.builtin import BUILT_IN
from snugtune.data.rewards.reward import Answer, Reward, naming_reward
from snugtune.data.rewards.sql_process import Case, agreements
from snugtune.spec.errors import RewardError

TABLE = "CREATE TABLE books (title TEXT, genre TEXT, pages REAL)"
KNOWN = 'SELECT title FROM books WHERE genre = "poetry" AND pages > 90'


def record(prompt, answer, /, **row):
    turns = {"role": "user", "content": prompt}, {"role": "assistant", "content": answer}
    return Record("rows.jsonl", 7, turns, row=row)


def sql_scores(row, *queries):
    return BUILT_IN["sql"].scores([row] * len(queries), queries)


@pytest.mark.parametrize(
    ("expected", "answer", "is_right"),
    [
        ("48 + 24 = 72\n#### 72!!!", "So it is 72.", True),
        ("#### 1200", "That makes $1,200.00", True),
        ("#### 72", "72, or perhaps 73", False),
        ("#### -3", "It is 3", False),
        ("#### -3", "It falls to −3.", True),
        ("#### 4", "pages 3-4", True),
        ("#### 0.5", "about .5", True),
        ("#### 3", "1,2,3", True),
        ("#### 0", "none", False),
    ],
)
def test_number(expected, answer, is_right):
    assert BUILT_IN["number"].score(record("?", expected), answer) is is_right


@pytest.mark.parametrize(
    ("query", "is_right"),
    [
        ("select title from books where pages > 90 and genre = 'poetry';", True),
        ("Here:\n```sql\nSELECT b.title FROM books b WHERE NOT pages <= 90 AND genre = 'poetry'\n```", True),
        (KNOWN.replace(">", ">="), False),
        (KNOWN.replace("title", "genre", 1), False),
        (KNOWN.replace("poetry", "prose"), False),
        (KNOWN.partition(" AND")[0], False),
        ("SELECT title FROM books WHERE 0", False),
        ("no query at all\0", False),
    ],
)
@pytest.mark.parametrize(
    "row",
    [
        record("Which?", KNOWN, context=TABLE),
        record(f"Given {TABLE}; which (if any) are long?", KNOWN),
        record("Write SQL for books(title, genre, pages): Which?", KNOWN),
    ],
)
def test_sql_compares_rows_on_tables_that_it_fills(row, query, is_right):
    assert sql_scores(row, query) == [is_right]


def test_sql_uses_the_rows_that_the_data_gives():
    row = record(
        "Which?",
        KNOWN,
        context=f"{TABLE}; INSERT INTO books VALUES ('Odes; (new)', 'poetry', 99), ('B', '', 1);",
    )
    assert sql_scores(row, "SELECT 'Odes; (new)'") == [True]


def test_sql_can_only_read(tmp_path):
    file = tmp_path / "made.db"
    row = record("Which?", KNOWN, context=f"{TABLE}; INSERT INTO none VALUES (1); ATTACH '{file}' AS other")
    queries = [
        f"ATTACH '{file}' AS other",
        f"VACUUM INTO '{file}'",
        "DELETE FROM books WHERE genre = 'poetry' AND pages > 90 RETURNING title",
        f"{KNOWN}; DROP TABLE books",
        f"{KNOWN} AND (SELECT count(*) FROM pragma_database_list)",
        f"{KNOWN} AND load_extension('{file}') IS NULL",
    ]
    assert sql_scores(row, *queries, KNOWN.lower()) == [False] * len(queries) + [True]
    assert not file.exists()


COUNTING = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT {}) "


@pytest.mark.parametrize(
    ("query", "little", "much"),
    [
        (COUNTING + "SELECT max(i) > 0 FROM n", 9, 10**6),
        ("SELECT length(zeroblob({}) || 'x') >= 0", 9, 10**8),
        (COUNTING + "SELECT 1 FROM n ORDER BY zeroblob(4000 - i % 2)", 9, 30_000),
        (COUNTING + "SELECT hex(zeroblob(2000)) FROM n", 9, 10**4),
    ],
    ids=["instructions", "one value", "SQLite's memory", "the result"],
)
def test_a_query_that_takes_too_much_is_wrong(query, little, much):
    queries = [query.format(each) for each in (much, little)]
    assert agreements([Case((TABLE,), each, each) for each in queries]) == [False, True]


@pytest.mark.slow
def test_a_query_that_sqlite_cannot_interrupt_is_ended_and_the_others_are_judged():
    slow, started = " || ".join(["ifnull(printf('%.*c', 1000000000, 'x'), '')"] * 9), time.monotonic()
    # Each level has eight copies of the one before, once SQLite has flattened them.
    levels = ", ".join(f"t{n + 1}(x) AS (SELECT {'+'.join('x' * 8)} FROM t{n})" for n in range(9))
    huge = f"WITH t0(x) AS (SELECT pages FROM books), {levels} SELECT x FROM t9"
    right, row = KNOWN.lower(), record(TABLE, KNOWN)
    assert sql_scores(row, right, f"SELECT {slow}", right, huge, right) == [True, False, True, False, True]
    assert time.monotonic() - started < 10


def test_a_judge_that_fails_is_not_taken_for_wrong_answers(monkeypatch):
    monkeypatch.setattr(
        "snugtune.data.rewards.sql_process._COMMAND", [sys.executable, "-c", "exit('Broken')"]
    )
    with pytest.raises(RewardError, match="ended: Broken"):
        sql_scores(record(TABLE, KNOWN), "SELECT 1")


def test_sql_runs_nearly_all_the_answers_of_real_data(shared):
    rows = list(map(json.loads, (shared / "data/sql/validation.jsonl").read_text().splitlines()))[:100]
    found = [
        (record(row["question"], row["answer"], **row), query)
        for row in rows
        for query in (row["answer"] + " ;", row["answer"].partition(" WHERE ")[0] + " WHERE 0")
    ]
    scores = BUILT_IN["sql"].scores(*zip(*found, strict=True))
    assert sum(scores[::2]) >= 95 and not any(scores[1::2])


class Letters:
    def written(self, ids):
        return "".join(map(chr, ids))


def reward_of(function):
    with naming_reward({"reward": function}) as options:
        return Reward(options["reward"])


def test_a_function_is_called_as_trl_calls_it():
    calls = []

    async def judge(**arguments):
        calls.append(arguments)
        return [1, 0.5]

    chat = [{"role": "user", "content": "Q"}]
    for prompt in ("Q", chat):
        answers = [Answer(record("Q", "", prompt=prompt, level=2), ids) for ids in ([65], [66, 67])]
        assert reward_of(judge)(answers, Letters()).tolist() == [1, 0.5]
    assert [(each["prompts"], each["completions"][1]) for each in calls] == [
        (["Q", "Q"], "BC"),
        ([chat, chat], [{"role": "assistant", "content": "BC"}]),
    ]
    assert (calls[0]["level"], calls[0]["completion_ids"]) == ([2, 2], [[65], [66, 67]])


@pytest.mark.parametrize("result", [1.0, [], [None], ["high"], [float("inf")]])
def test_a_result_that_is_no_list_of_numbers_names_the_row(result):
    with pytest.raises(RewardError, match=r"rows\.jsonl line 7"):
        reward_of(lambda **_: result)([Answer(record("Q", "A"), [65])], Letters())
