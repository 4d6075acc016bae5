import contextlib
import gzip
import json
import random
import sys

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugtune.data.reading.rows import write_rows
from snugtune.data.reading.source import open_source
from snugtune.spec.errors import InputError


def rows(*questions):
    return [{"question": question, "answer": "a"} for question in questions]


def examples(*questions):
    return [(question, "a") for question in questions]


@pytest.mark.parametrize(
    "layout",
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("My_Train.json", "my-dev.json", "my.test.json"),
        (
            "data/train-00000-of-00001.jsonl",
            "data/val-00000-of-00001.jsonl",
            "data/test-00000-of-00001.jsonl",
        ),
        ("train/rows.jsonl", "valid/rows.jsonl", "test/rows.jsonl"),
    ],
)
def test_a_folder_gives_its_parts(tmp_path, save, texts, layout):
    save("README.md", "About")
    for name, question in zip(layout, "tvx", strict=True):
        save(name, rows(question))
    source = open_source(str(tmp_path))
    assert (texts(source), texts(source.held_out)) == (examples("t"), examples("v"))
    assert texts(tmp_path, part="held_out") == examples("v")
    (tmp_path / layout[1]).unlink()
    assert open_source(str(tmp_path)).held_out is None
    assert texts(tmp_path, part="held_out") == examples("x")


def test_shards_are_read_in_order_and_rivals_are_refused(tmp_path, save, texts, refusal):
    for number in (10, 2):
        save(f"train-{number}.jsonl", rows(str(number)))
    assert texts(tmp_path) == examples("2", "10")
    assert "no validation or test part" in refusal(tmp_path, part="held_out").message
    save("train.csv", "question,answer\nq,a\n")
    assert "several files" in refusal(tmp_path).message


def test_a_folder_of_documents(tmp_path, save, texts):
    save("a.txt", "One, two.\n\nThree, four.\n")
    save("more/the_night_train.md", "[Chapter 1] Begin")
    assert texts(tmp_path) == ["One, two.\n\nThree, four.", "[Chapter 1] Begin"]


def test_a_long_document_is_cut_between_paragraphs(save, texts):
    text = "\n\n".join(f"Paragraph {number} " + "word " * 200 + "end." for number in range(1500))
    pieces = texts(save("book.txt", text))
    assert len(pieces) == 2
    assert "\n\n".join(pieces) == text


def test_aligned_files(tmp_path, save, texts, refusal):
    source = save("news_en_de/train.source", "one\rstill\n\nthree\n")
    target = save("news_en_de/train.target", "eins\r\n\r\ndrei\r\n\r\n", "utf-16")
    prefix = "translate English to German: "
    for data in (source, target, tmp_path / "news_en_de"):
        assert texts(data) == [(prefix + "one\rstill", "eins"), (prefix + "three", "drei")]
    assert texts(source, prompt="Back: {target}", response="{source}")[1] == ("Back: drei", "three")
    save("news_en_de/train.target", "eins\n")
    assert "has 3 lines" in refusal(source, skip_bad_rows=True).message
    assert "lone.target is not beside it" in refusal(save("lone.source", "x")).message


def test_a_saved_dataset_and_one_with_a_card(tmp_path, save, texts, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    parts = {"train": rows("t"), "validation": rows("v")}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_list(part) for name, part in parts.items()})
    saved.save_to_disk(tmp_path / "saved")
    files = [{"split": name, "path": f"{part[0]['question']}.jsonl"} for name, part in parts.items()]
    save(
        "card/README.md",
        f"---\nconfigs: {json.dumps([{'config_name': 'default', 'data_files': files}])}\n---\n",
    )
    for part in parts.values():
        save(f"card/{part[0]['question']}.jsonl", part)
    for folder in ("saved", "card"):
        source = open_source(str(tmp_path / folder))
        assert (texts(source), texts(source.held_out)) == (examples("t"), examples("v"))
        assert source.fingerprint == open_source(str(tmp_path / folder)).fingerprint


def test_only_what_looks_like_a_hub_name_goes_to_the_hub(tmp_path, texts, refusal, monkeypatch):
    asked = []

    def load_dataset(name, config, trust_remote_code=True):
        asked.append((name, config, trust_remote_code))
        return {"train": datasets.Dataset.from_list(rows("q"))}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    for path in ("rows", "mine/rows", "data/rows", "owner/rows.jsonl", "./owner/rows", "a/b/c", r"C:\rows"):
        assert "There is no file" in refusal(path).message
    assert texts("owner/name:small") == examples("q")
    assert asked == [("owner/name", "small", False)]


def test_a_missing_extra_is_named(save, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "pip install pyarrow" in refusal(save("rows.parquet", b"PAR1....")).fix


def test_the_fingerprint_follows_contents_and_options(save):
    path = save("rows.jsonl", rows("q"))
    first = open_source(path).fingerprint
    assert open_source(save("rows.jsonl", rows("q"))).fingerprint == first
    others = [
        open_source(path, **o).fingerprint for o in ({"prompt": "{question}!"}, {"skip_bad_rows": True})
    ]
    assert len({first, *others, open_source(save("rows.jsonl", rows("r"))).fingerprint}) == 4


def test_counts_do_not_grow_with_passes(save, texts):
    source = open_source(save("rows.jsonl", rows("q", "")), skip_bad_rows=True)
    assert texts(source) == texts(source) == examples("q")
    assert (source.skipped, len(source.findings)) == (1, 1)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\n", "is empty"),
        (b"[]", "no rows"),
        (b"question,answer\n", "no rows"),
        (b"not json\nat all\n", "line 1: it is not valid JSON"),
        (random.Random(0).randbytes(4000), "binary"),
        (bytes(4000), "binary"),
        (b"PAR1 cut short", "damaged"),
        (b"PK\x03\x04 cut short", "cannot be read as a workbook"),
        (gzip.compress(b'{"text": "a"}\n' * 99)[:-12], "cut short"),
        (gzip.compress(b"a" * 2**20) * 1000, "expands"),
        (b"[" * 100_000, "100 levels"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_files_are_refused_with_the_cause(save, refusal, content, words):
    assert words in str(refusal(save("rows.jsonl", content)))


def test_an_empty_folder_is_refused(tmp_path, refusal):
    assert "no data files" in refusal(tmp_path).message


PIECES = [*'{}[],;:"\n\t\\ #', '"text"', '"messages"', '"role"', "question", "answer", "null", "1", "é", "\0"]
KEYS = (
    "messages role content text prompt answer answers chosen rejected translation en de history system tools "
    "tool_calls function name arguments type replies message_id parent_id data columns"
)
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 1.5, "", "x", "user", "assistant", "text", "[]", "{}"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4)
    ),
    max_leaves=12,
)


@settings(max_examples=250)
@given(
    st.lists(st.sampled_from(PIECES), max_size=25).map("".join)
    | st.lists(VALUES, max_size=3).map(lambda values: "\n".join(map(json.dumps, values))),
    st.sampled_from([".json", ".csv", ".txt"]),
)
def test_no_file_gives_a_traceback(tmp_path_factory, texts, text, suffix):
    path = tmp_path_factory.getbasetemp() / f"junk{suffix}"
    path.write_bytes(text.encode())
    with contextlib.suppress(InputError):
        assert texts(path, skip_bad_rows=True)


def test_rows_from_python_read_like_a_file(tmp_path, texts):
    plain = [
        {"question": "é", "context": None, "answer": "007"},
        {"question": "b", "context": "c", "answer": "NA"},
    ]
    dataset = datasets.Dataset.from_list(plain)
    frame = pd.DataFrame(plain)
    for data in (plain, iter(plain), frame, frame.convert_dtypes(), dataset, dataset.with_format("pandas")):
        write_rows(data, tmp_path / "rows.jsonl")
        assert texts(tmp_path / "rows.jsonl") == [("é", "007"), ("b\n\nc", "NA")]
    answers = [np.int64(7), np.float32(0.1), np.str_("s"), np.array([1, 2])]
    write_rows([{"prompt": "p", "context": np.nan, "answer": a} for a in answers], tmp_path / "rows.jsonl")
    assert texts(tmp_path / "rows.jsonl") == [("p", answer) for answer in ("7", "0.1", "s", "[1, 2]")]


@pytest.mark.parametrize("data", [None, 3, "rows", {"text": ["a"]}, [], ["a"], [{"text": object()}]])
def test_other_python_values_are_refused(tmp_path, data):
    with pytest.raises(InputError):
        write_rows(data, tmp_path / "rows.jsonl")


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("sql", 7500),
        ("alpaca/dolly.json", 1494),
        ("chat", 1276),
        ("chat/oasst_sharegpt.json", 200),
        ("chat/oasst_raw_messages.jsonl", 125),
        ("chat/oasst_raw_trees.jsonl", 129),
        ("wmt_en_ro", 1700),
        ("long", 40),
    ],
)
def test_real_data_sets_need_no_flags(shared, texts, name, count):
    assert len(texts(shared / "data" / name)) == count


def test_real_conversations_are_unchanged(shared):
    path = shared / "data/chat/oasst_train.jsonl"
    stored = [json.loads(line)["messages"] for line in path.read_bytes().splitlines()]
    assert [list(record.messages) for record in open_source(str(path)).records()] == stored


def test_every_wild_file_is_read_or_gets_flags_that_work(shared, texts, pasted):
    counts, flagged = {}, []
    for path in sorted((shared / "data/wild").iterdir()):
        try:
            counts[path.name] = len(texts(path))
        except InputError as error:
            counts[path.name] = len(texts(path, **pasted(error.fix)))
            flagged.append(path.name)
    assert flagged == ["e2e_mr_ref.csv"]
    assert list(counts.values()) == [60, 60, 40, 60, 60, 40, 20, 40, 60, 60, 11]
