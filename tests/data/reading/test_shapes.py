import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugtune.data.reading.source import open_source
from snugtune.data.reading.template import Template


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, REPLY = turn("user", "q"), turn("assistant", "a")
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1.5}}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


@pytest.mark.parametrize(
    ("row", "example"),
    [
        ({"context": "c", "question": "q", "answer": "a"}, ("q\n\nc", "a")),
        ({"instruction": "q", "input": None, "output": "a", "text": "all"}, ("q", "a")),
        ({"input": "q", "output": "a", "source": "web"}, ("q", "a")),
        ({"article": "q", "highlights": "a"}, ("q", "a")),
        ({"dialogue": "q", "summary": "a"}, ("q", "a")),
        ({"question": "q", "answers": {"text": ["a", "b"], "answer_start": [1, 2]}}, ("q", "a")),
        (
            {"instruction": "q", "output": "a", "system": "s", "history": [["h", "i"]]},
            ("s", "h", "i", "q", "a"),
        ),
        ({"prompt": [turn("system", "s"), ASK], "completion": [REPLY]}, ("s", "q", "a")),
        ({"messages": [ASK], "response": "a"}, ("q", "a")),
        ({"prompt": "q", "messages": [ASK, REPLY, ASK]}, ("q", "a")),
        ({"messages": [turn("User", [{"type": "text", "text": "q"}, "r"]), REPLY]}, ("qr", "a")),
        ({"system": "s", "conversation": [{"human": "q", "assistant": "a"}]}, ("s", "q", "a")),
        ([ASK, REPLY], ("q", "a")),
        ({"translation": {"de": "a", "en": "q"}}, ("translate English to German: q", "a")),
        ({"id": 1, "French": "a", "English": "q"}, ("translate English to French: q", "a")),
        ({"id": 1, "source": "web", "Text": "t"}, "t"),
    ],
)
def test_usual_shapes_need_no_flags(save, texts, row, example):
    assert texts(save("rows.jsonl", [row, row])) == [example] * 2


def test_a_context_that_first_appears_late_is_used(save, texts):
    rows = [{"instruction": "q", "output": "a"}] * 300 + [{"instruction": "q", "input": "c", "output": "a"}]
    assert texts(save("rows.jsonl", rows))[-1] == ("q\n\nc", "a")


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                ASK,
                turn("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": '{"x": 1.5}'}}]),
                turn("tool", "r"),
                REPLY,
            ],
            "tools": [TOOL],
        },
        {
            "conversations": [
                {"from": "human", "value": "q"},
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": "r"},
                {"from": "gpt", "value": "a"},
            ],
            "tools": json.dumps([TOOL["function"]]),
        },
        {
            "messages": [
                ASK,
                turn("assistant", [{"type": "tool_use", "name": "f", "input": {"x": 1.5}}]),
                turn("user", [{"type": "tool_result", "content": "r"}]),
                REPLY,
            ],
            "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        },
    ],
)
def test_tool_calls_come_out_in_one_form(save, row):
    (record,) = open_source(save("rows.jsonl", [row])).records()
    assert record.messages == (ASK, turn("assistant", "", tool_calls=[CALL]), turn("tool", "r"), REPLY)
    assert record.tools == (TOOL,)


def test_messages_survive_parquet_and_csv(tmp_path):
    other = {"type": "function", "function": {"name": "g", "arguments": {"y": "z"}}}
    chats = [[ASK, turn("assistant", "", tool_calls=[call])] for call in (CALL, other)]
    frame = pd.DataFrame({"messages": chats})
    frame.to_parquet(tmp_path / "rows.parquet")
    frame.to_csv(tmp_path / "rows.csv")
    for path in tmp_path.iterdir():
        assert [list(record.messages) for record in open_source(str(path)).records()] == chats


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([ASK], "no assistant turn"),
        ([ASK, turn("assistant", "")], "turn 2, by the assistant, is empty"),
        ([turn("narrator", "x"), REPLY], "'narrator'"),
        ([turn("user", [{"type": "image_url"}]), REPLY], "only text"),
        ([ASK, turn("assistant", "", tool_calls=[{"name": "f", "arguments": "{x"}])], "not a JSON object"),
        ("hello", "not a list"),
    ],
)
def test_broken_conversations(save, refusal, messages, reason):
    message = refusal(save("rows.jsonl", [{"messages": [ASK, REPLY]}, {"messages": messages}])).message
    assert "line 2" in message
    assert reason in message


@pytest.mark.parametrize(
    ("row", "example"),
    [
        ({"id": 1, "Frage ($)": "q", 'Die "Antwort"!': "a"}, ("q", "a")),
        ({"c++": "q", "c#": "a"}, ("q", "a")),
        ({"question": "q", "solution": "a", "answer": "b"}, ("q", "a")),
        ({"question": "q", "choices": ["x", "y"], "answer": 1}, ('q\n\n["x", "y"]', "1")),
        ({"pair": {"left": "q", "right": ["a"]}}, ("q", "a")),
        ({"poem": "t"}, "t"),
    ],
)
def test_suggested_flags_work(save, texts, refusal, pasted, row, example):
    path = save("rows.jsonl", [row, row])
    error = refusal(path)
    assert texts(path, **pasted(error.fix)) == [example] * 2


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        (r"Q: {my question}\n{{{MY_QUESTION}}}\\n", "Q: q\n{q}\\n"),
        ("{pair.en} {pair[en]} {Pair['EN']}", "e e e"),
        ("{list.text[0]}{list.text[-1]}{a.b}", "xyz"),
        ("{my question}|{nothing}", "q|"),
    ],
)
def test_templates(save, texts, prompt, text):
    row = {"My Question": "q", "pair": {"en": "e"}, "list": {"text": ["x", "y"]}, "a.b": "z", "nothing": None}
    assert texts(save("rows.jsonl", [{**row, "answer": "a"}]), prompt=prompt) == [(text, "a")]


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("{questoin}", "Did you mean question?"),
        ("{question.__class__}", "does not have"),
        ("{question", "brace"),
        ("{}", "brace"),
        ("question", "names no field"),
    ],
)
def test_faulty_templates(save, refusal, prompt, words):
    assert words in str(refusal(save("rows.jsonl", [{"question": "q", "answer": "a"}]), prompt=prompt))


def test_literal_text_does_not_hide_an_empty_answer(save, refusal):
    path = save("rows.jsonl", [{"question": "q", "answer": ""}])
    assert "is empty" in refusal(path, response="SQL: {answer}").message


@given(st.text(st.sampled_from("{}\\nt a.[")))
def test_any_text_can_be_escaped_into_a_template(text):
    escaped = text.replace("\\", "\\\\").replace("{", "{{").replace("}", "}}")
    assert "".join(Template.parse(escaped, "--prompt").pieces) == text


def message(identity, parent, role, **more):
    return {"message_id": identity, "parent_id": parent, "role": role, "text": identity, **more}


TREE = [
    message("a2", "q", "assistant"),
    message("q", None, "prompter", message_tree_id="tree"),
    message("a1", "q", "assistant"),
    message("q2", "a1", "prompter"),
    message("a3", "q2", "assistant"),
    message("open", "a2", "prompter"),
    message("spam", "q", "assistant", deleted=True),
    message("after spam", "spam", "prompter"),
]


def nested(node):
    return {**node, "replies": [nested(reply) for reply in TREE if reply["parent_id"] == node["message_id"]]}


@pytest.mark.parametrize("rows", [TREE, [{"message_tree_id": "tree", "prompt": nested(TREE[1])}]])
def test_trees_give_every_answered_path_and_account_for_the_rest(save, texts, rows):
    source = open_source(save("trees.jsonl", rows))
    assert texts(source) == [("q", "a2"), ("q", "a1", "q2", "a3")]
    assert {record.group for record in source.records()} == {"tree"}
    counts = {finding.code: finding.message.split(": ")[1][0] for finding in source.findings}
    assert counts == {"tree-unanswered": "1", "tree-deleted": "2"}


def test_a_cycle_is_broken_and_an_orphan_is_told(save, texts, refusal):
    extra = [message("x", "y", "prompter"), message("y", "x", "assistant"), message("z", "gone", "assistant")]
    path = save("trees.jsonl", TREE + extra)
    assert "line 9: its parents form a cycle" in refusal(path).message
    source = open_source(path, skip_bad_rows=True)
    assert (len(texts(source)), source.skipped) == (2, 2)
    assert "tree-orphans" in [finding.code for finding in source.findings]
