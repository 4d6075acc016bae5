import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugtune.data.reading.json_cursor import Cursor
from snugtune.data.reading.source import open_source

ROWS = [{"question": "Café\u2028?", "answer": "007"}, {"question": "b", "answer": " NA"}]
EXAMPLES = [("Café\u2028?", "007"), ("b", " NA")]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
COLUMNS = {key: [row[key] for row in ROWS] for key in ROWS[0]}


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl", "rows.csv", "rows.txt"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\r".join(LINES),
        "\ufeff" + "\r\n \r\n\ufeff".join(LINES),
        ",\n".join(LINES) + ",\n",
        "".join(LINES),
        "// made today\n" + "\n".join(LINES),
        "```json\n" + "\n".join(LINES) + "\n```",
        "[\n" + ",\n".join(LINES) + ",\n]",
        "[" + ",\n".join(LINES) + "]",
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=0),
        json.dumps({"version": 1, "authors": [{"name": name} for name in "abc"], "data": ROWS}, indent=1),
        json.dumps({"result": {"count": 2, "hits": ROWS}}),
        '{"data": [\n' + ",\n".join(LINES) + "\n]}",
        json.dumps(COLUMNS),
        json.dumps({key: dict(enumerate(values)) for key, values in COLUMNS.items()}),
        json.dumps({"columns": list(COLUMNS), "data": EXAMPLES}),
        json.dumps({"first": ROWS[0], "second": ROWS[1]}),
        LINES[0] + "\n" + LINES[1].replace("question", " QUESTION"),
    ],
)
def test_json_reads_the_same_however_it_is_laid_out(save, texts, name, text):
    assert texts(save(name, text)) == EXAMPLES


def test_one_object_is_one_row_even_if_it_holds_lists(save, texts):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    row = {"messages": turns, "tools": [{"name": "f"}]}
    assert texts(save("chat.json", json.dumps(row, indent=2))) == [("a", "b")]
    assert texts(save("pair.jsonl", [{**ROWS[1], "tags": [{"name": "x"}]}])) == EXAMPLES[1:]
    assert texts(save("text.jsonl", [{"text": "t", "spans": [{"start": 0}]}])) == ["t"]


def test_parts_inside_one_document(save, texts):
    source = open_source(save("rows.json", json.dumps({"test": ROWS, "dev": ROWS[1:], "train": ROWS[:1]})))
    assert (texts(source), texts(source.held_out)) == (EXAMPLES[:1], EXAMPLES[1:])


def test_numbers_keep_their_written_form(save, texts):
    answers = ["1.50", "1e3", "0", "12345678901234567890123", "false", '{"x": [1.10, null]}']
    path = save("rows.jsonl", "".join(f'{{"prompt": "p", "answer": {answer}}}\n' for answer in answers))
    assert [answer for _, answer in texts(path)] == answers


def test_split_accents_are_joined_only_in_a_file_saved_that_way(save, texts):
    assert texts(save("split.jsonl", [{"text": "cafe\u0301"}])) == ["café"]
    assert texts(save("mixed.jsonl", [{"text": "café"}, {"text": "cafe\u0301"}])) == ["café", "cafe\u0301"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"question": "a", "answer": "b"', "ends too soon"),
        ('{"question": "a", "answer": "b",}', "trailing comma"),
        ("{'question': 'a', 'answer': 'b'}", "single quotes"),
        ('{"question": "a"}', "'answer' is missing"),
        ('{"question": "a", "answer": " "}', "is empty"),
        ('{"question": "a", "answer": NaN}', "is empty"),
        ('{"question": "a", "answer": "\\ud800"}', "lone surrogate"),
        ('{"question": "a\\u0000", "answer": "b"}', "NUL"),
        ("42", "not an object"),
        pytest.param('{"answer": ' + "9" * 5000 + "}", "too many digits", id="digits"),
        pytest.param('{"answer": ' + "[" * 101 + "]" * 101 + "}", "100 levels", id="deep"),
        pytest.param('{"answer": ' + "[" * 100_000, "100 levels", id="deeper"),
        pytest.param('{"answer": "' + "x" * 16_000_000 + '"}', "16,000,000 characters", id="long"),
    ],
)
@pytest.mark.parametrize("number", [1, 3])
def test_a_broken_line_is_named_or_skipped_and_counted(save, texts, refusal, line, reason, number):
    path = save("rows.jsonl", "\n".join([*LINES[: number - 1], line, *LINES[number - 1 :]]))
    error = refusal(path)
    assert error.message.startswith(f"{path}, line {number}: ")
    assert reason in error.message
    assert "--skip-bad-rows" in error.fix
    source = open_source(path, skip_bad_rows=True)
    assert texts(source) == EXAMPLES
    assert source.skipped == 1
    assert [finding.line for finding in source.findings if finding.code == "skipped-rows"] == [number]


def test_rows_of_an_array_are_named_by_their_line(save, refusal):
    text = json.dumps([*ROWS, {"question": "c", "answer": ""}], indent=1)
    assert "line 10: the answer" in refusal(save("rows.json", text)).message
    assert "line 7: it is not valid JSON: it ends too soon" in refusal(save("cut.json", text[:72])).message


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(VALUES, min_size=1, max_size=4), st.integers(0, 5000), st.sampled_from([None, 1]))
def test_streaming_agrees_with_the_standard_parser(values, padding, indent):
    values = [item for _ in range(3) for item in ("x" * padding, *values)]
    text = json.dumps(values, indent=indent)
    cursor = Cursor(io.StringIO(text), "test", chunk_size=7)
    assert [cursor.value() for _ in cursor.items()] == values
    assert (cursor.peek(), cursor.line) == ("", text.count("\n") + 1)
