"""Preference pairs, labelled rows and bare prompts, from a file to batches."""

import csv
import json

import numpy as np
import pytest
from feedback import labelled, pairs, save_rows
from hypothesis import given
from hypothesis import strategies as st

import snugtune
from snugtune.data.packing import Batch, pack_in_order, unforked
from snugtune.data.reading.source import open_source
from snugtune.data.tokens.forking import forked
from snugtune.ops.attention.layout import places_of, without_repeats
from snugtune.spec.job_file import read_job_file


def turn(role, text):
    return {"role": role, "content": text}


ASK, GOOD, BAD = turn("user", "Why so?"), turn("assistant", "Good."), turn("assistant", "Bad.")
FORMS = {
    "explicit text": {"prompt": "Why so?", "chosen": "Good.", "rejected": "Bad."},
    "explicit messages": {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
    "implicit messages": {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
    "implicit text": {"chosen": "Why so? Good.", "rejected": "Why so? Bad."},
    "ultrafeedback": {
        "prompt": "Why so?",
        "chosen": [ASK, GOOD],
        "rejected": [ASK, BAD],
        "messages": [ASK, GOOD],
    },
    "hh-rlhf": {
        side: f"\n\nHuman: Why so?\n\nAssistant: {text}"
        for side, text in (("chosen", "Good."), ("rejected", "Bad."))
    },
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Why so?"}],
        "chosen": {"from": "gpt", "value": "Good."},
        "rejected": {"from": "gpt", "value": "Bad."},
    },
    "openai": {"input": {"messages": [ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "alpaca": {"Instruction": "Why so?", "Input": "", "Chosen ": "Good.", "Rejected": "Bad."},
    "orca": {"system": "", "question": "Why so?", "chosen": "Good.", "rejected": "Bad."},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_pair_is_the_same_record(tmp_path, form):
    (record,) = open_source(save_rows(tmp_path / "rows.jsonl", [FORMS[form]])).records()
    assert (record.messages, record.rival) == ((ASK, GOOD), (ASK, BAD))


def save_table(path, rows, write=json.dumps):
    with path.open("w", newline="", encoding="utf-8") as file:
        cells = ([each if isinstance(each, str) else write(each) for each in row.values()] for row in rows)
        csv.writer(file).writerows([rows[0], *cells])
    return str(path)


def as_pandas_writes_arrays(value):
    return str(np.array(value, object) if isinstance(value, list) else value)


@pytest.mark.parametrize("write", [json.dumps, as_pandas_writes_arrays])
@pytest.mark.parametrize("form", FORMS)
def test_a_pair_in_a_table_is_the_same_record(tmp_path, form, write):
    (record,) = open_source(save_table(tmp_path / "rows.csv", [FORMS[form]], write)).records()
    assert (record.messages, record.rival) == ((ASK, GOOD), (ASK, BAD))


@pytest.mark.parametrize("form", ["explicit messages", "implicit messages", "openai"])
def test_messages_that_were_cut_short_are_not_taken_for_text(tmp_path, form):
    path = save_table(tmp_path / "rows.csv", [FORMS[form]], lambda value: json.dumps(value)[:-3])
    with pytest.raises(snugtune.InputError, match=r"2: .*not valid JSON"):
        list(open_source(path).records())


def test_rejected_answers_alone_are_not_imitated(tmp_path):
    with pytest.raises(snugtune.InputError, match="rejected"):
        list(open_source(save_rows(tmp_path / "rows.jsonl", [{"rejected": [ASK, BAD]}])).records())


def labelled_as(tmp_path, labels):
    rows = [{"prompt": "Why?", "completion": "So.", "label": each} for each in labels.split()]
    return open_source(save_table(tmp_path / "rows.csv", rows), objective="kto")


@pytest.mark.parametrize("labels", ["TRUE FALSE", "1.0e+00 0.0", "１ 0", "t f", "Y N", "WAHR FALSCH"])
def test_labels_as_programs_save_them(tmp_path, labels):
    assert [each.is_rejected for each in labelled_as(tmp_path, labels).records()] == [False, True]


def test_a_mistyped_label_is_a_bad_row_and_classes_are_no_labels(tmp_path):
    for labels in ("true false flase true", "1 0 N/A 1"):
        with pytest.raises(snugtune.InputError, match=r"4: its 'label' is neither true nor false"):
            list(labelled_as(tmp_path, labels).records())
    assert not any(labelled_as(tmp_path, each).has_labels for each in ("1 0 2 1", "yes no maybe"))


def test_sides_that_ask_different_things_are_a_bad_row(tmp_path):
    rows = [FORMS["implicit messages"], {"chosen": [ASK, GOOD], "rejected": [turn("user", "Who?"), BAD]}]
    with pytest.raises(snugtune.InputError, match=r"line 2.*same prompt"):
        list(open_source(save_rows(tmp_path / "rows.jsonl", rows)).records())


@pytest.mark.parametrize("family", ["llama3", "flan-t5"])
def test_only_the_last_answers_are_compared_and_each_is_cut_by_itself(tiny_model, tmp_path, family):
    earlier = [turn("user", "Hi"), turn("assistant", "Hello"), ASK]
    rows = [
        {"chosen": [*earlier, GOOD], "rejected": [*earlier, turn("assistant", "Bad" * 99)]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, GOOD]},
        {side: [ASK, turn("assistant", "So " * 99 + side)] for side in ("chosen", "rejected")},
    ]
    limit = {"max_length": 100} if family == "llama3" else {"max_target_length": 20}
    report = snugtune.inspect_data(tiny_model(family), rows, show=3, eval=False, **limit)
    (shown,) = report.shown
    assert (report.objective, report.examples, report.dropped, report.truncated) == ("dpo", 1, 2, 1)
    assert "Hello" in shown.context and shown.trained.strip().startswith("Good.")
    assert shown.rejected.strip().startswith("BadBad") and len(shown.rejected) < 100
    assert {"same-answers", "answer-cut-away"} <= {each.code for each in report.findings}


def test_the_objective_follows_from_the_shape(tiny_model, tmp_path):
    def inspect(rows, **settings):
        report = snugtune.inspect_data(tiny_model("llama3"), rows, show=9, eval=False, **settings)
        return report.objective, [(bool(each.trained), bool(each.rejected)) for each in report.shown]

    good, bad = (True, False), (False, True)
    assert inspect(labelled(3)) == ("kto", [bad, good, good])
    assert inspect(labelled(3)[1:]) == inspect(labelled(3), objective="sft") == ("sft", [good, good])
    assert inspect(pairs(1), objective="kto") == ("kto", [good, bad])
    assert inspect(pairs(1), response="{chosen}") == inspect(pairs(1), objective="sft") == ("sft", [good])
    for row in (
        {"prompt": "Why?", "level": 1},
        {"prompt": [ASK]},
        {"messages": [ASK]},
        {"messages": [ASK, GOOD]},
    ):
        assert inspect([row], objective="grpo") == ("grpo", [good])
    with pytest.raises(snugtune.InputError, match="holds preference pairs"):
        inspect([save_rows(tmp_path / "a.jsonl", pairs(2)), save_rows(tmp_path / "b.jsonl", labelled(2))])


def test_the_job_file_of_a_run_from_before_the_objectives_stays_supervised(tmp_path):
    (tmp_path / "job.yaml").write_text("format_version: 2\nmodel: m\nsetup: {}\n")
    assert read_job_file(tmp_path / "job.yaml")["objective"] == "sft"


TOKENS = st.lists(st.integers(3, 6), min_size=1, max_size=5)


@given(TOKENS, TOKENS, TOKENS)
def test_a_forked_example_gives_back_both_sides(prompt, chosen, rejected):
    sides = [
        (np.array(prompt + each), np.arange(len(prompt + each)) >= len(prompt)) for each in (chosen, rejected)
    ]
    if (made := forked(*sides)) is None:
        assert chosen == rejected
        return
    (ids, trained), start, fork = made
    assert [ids[:start].tolist(), ids[start:fork].tolist(), ids[fork:].tolist()] == [prompt, chosen, rejected]
    assert trained.tolist() == [at >= start for at in range(len(ids))]


@given(
    st.lists(st.tuples(st.integers(2, 6), st.integers(1, 5), st.integers(1, 5)), min_size=1, max_size=5),
    st.integers(0, 2),
)
def test_a_prompt_is_computed_once_and_every_token_finds_its_own_copy(shapes, shared):
    sizes = np.array([[prompt + a + b, 0, a + b, max(a, b)] for prompt, a, b in shapes])
    batch = Batch.of_sizes(sizes, shared)
    assert batch.lengths.tolist() == unforked(sizes)[:, 0].tolist()
    # Two tokens have one name if and only if they are to be computed as one.
    names = [
        str((at,) if at < shared else (at, number // 2) if at < shapes[number // 2][0] else (at, number, 0))
        for number, length in enumerate(batch.lengths)
        for at in range(length)
    ]
    kept = np.array(names)[without_repeats(batch.lengths, batch.repeats())]
    assert len(kept) == len(set(names))
    assert kept[places_of(batch.lengths, batch.repeats())].tolist() == names


@given(st.lists(st.integers(1, 30), min_size=1, max_size=20), st.integers(1, 40))
def test_packing_in_order_keeps_the_order_and_the_limit(lengths, limit):
    batches = pack_in_order(np.array(lengths)[:, None], limit)
    assert np.concatenate(batches).tolist() == list(range(len(lengths)))
    assert all(len(each) == 1 or 0 < sum(lengths[n] for n in each) <= limit for each in batches)
