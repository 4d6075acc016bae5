import json
import time

import pytest

from snugtune.data.records import Record
from snugtune.data.rewards.builtin import BUILT_IN
from snugtune.data.rewards.reward import Answer, Reward, RewardError, naming_reward

TABLE = "CREATE TABLE books (title TEXT, genre TEXT, pages REAL)"
KNOWN = 'SELECT title FROM books WHERE genre = "poetry" AND pages > 90'


def record(prompt, answer, /, **row):
    turns = {"role": "user", "content": prompt}, {"role": "assistant", "content": answer}
    return Record("rows.jsonl", 7, turns, row=row)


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
    assert BUILT_IN["sql"].score(row, query) is is_right


def test_sql_uses_the_rows_that_the_data_gives():
    row = record(
        "Which?",
        KNOWN,
        context=f"{TABLE}; INSERT INTO books VALUES ('Odes; (new)', 'poetry', 99), ('B', '', 1);",
    )
    assert BUILT_IN["sql"].score(row, "SELECT 'Odes; (new)'")


def test_sql_can_only_read_and_not_for_long(tmp_path):
    file, started = tmp_path / "made.db", time.monotonic()
    row = record("Which?", KNOWN, context=f"{TABLE}; INSERT INTO none VALUES (1); ATTACH '{file}' AS other")
    for query in (
        f"ATTACH '{file}' AS other",
        f"VACUUM INTO '{file}'",
        "DELETE FROM books RETURNING title",
        f"{KNOWN}; DROP TABLE books",
        "PRAGMA database_list",
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n",
        "SELECT zeroblob(900000000) || 'x'",
    ):
        assert not BUILT_IN["sql"].score(row, query)
    assert BUILT_IN["sql"].score(row, KNOWN.lower())
    assert not file.exists() and time.monotonic() - started < 30


def test_sql_runs_nearly_all_the_answers_of_real_data(shared):
    rows = list(map(json.loads, (shared / "data/sql/validation.jsonl").read_text().splitlines()))[:100]
    records = [record(row["question"], row["answer"], **row) for row in rows]
    score = BUILT_IN["sql"].score
    assert sum(score(each, each.row["answer"] + " ;") for each in records) >= 95
    assert not any(score(each, each.row["answer"].partition(" WHERE ")[0] + " WHERE 0") for each in records)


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
