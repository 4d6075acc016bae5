"""Several sources, how much is held out, labels' names and columns that repeat each other."""

import json
from collections import Counter

import datasets
import pytest

import snugtune
from snugtune.data.prepare import prepare
from snugtune.models.source import ModelSource
from snugtune.spec.request import Request


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def sources(tmp_path):
    """Chats that answer "yes", and a table that answers "no"."""
    (folder := tmp_path / "data").mkdir()
    turns = (("user", "Is {} a number?"), ("assistant", "yes"))
    chats = [
        {"messages": [{"role": role, "content": text.format(n)} for role, text in turns]} for n in range(60)
    ]
    (folder / "table.csv").write_text(
        "question,answer\n" + "".join(f"Is {n} a fish?,no\n" for n in range(120))
    )
    return [write_jsonl(folder / "chats.jsonl", chats), folder / "table.csv"]


@pytest.fixture
def prepared(tiny_model):
    def prepared(data, **options):
        job = Request.of(tiny_model("llama"), {"data": data, **options}).job
        return prepare(job, ModelSource.open(job).facts)

    return prepared


def texts(data, corpus):
    return [data.tokenizer.decode(corpus.example(index)[0]) for index in range(len(corpus))]


def kinds(data, corpus):
    return Counter("fish" if "fish" in text else "number" for text in texts(data, corpus))


def test_a_list_a_folder_a_job_file_and_flags_give_the_same(sources, tiny_model, command, tmp_path):
    model = tiny_model("llama")
    (sources[0].parent / "notes.txt").write_text("Not data.")
    (tmp_path / "job.yaml").write_text(f"model: {model}\ndata: [data/chats.jsonl, data/table.csv]\n")
    listed, folder = (snugtune.inspect_data(model, data, show=61) for data in (sources, sources[0].parent))
    assert (listed.examples, listed.shown[0].trained[:3], listed.shown[60].trained[:2]) == (180, "yes", "no")
    assert listed.shown == folder.shown == snugtune.inspect_data(tmp_path / "job.yaml", show=61).shown
    assert any("notes.txt" in each.message for each in folder.findings)
    code, printed, _ = command("data", model, "--data", sources[0], "--data", sources[1], "--json")
    assert (code, json.loads(printed)["tokens"]) == (0, listed.tokens)


def test_weights_set_the_shares_and_lose_no_row(sources, prepared):
    plain, weighted = prepared(sources, held_out=10), prepared(sources, held_out=10, weights="3,1")
    assert kinds(plain, plain.train) == {"number": 50, "fish": 110}
    assert kinds(weighted, weighted.train) == {"number": 330, "fish": 110}
    assert set(texts(weighted, weighted.train)) == set(texts(plain, plain.train))
    assert kinds(weighted, weighted.held_out) == {"number": 10, "fish": 10}
    assert not set(texts(weighted, weighted.held_out)) & set(texts(weighted, weighted.train))


def test_a_row_that_one_source_holds_out_is_not_trained_from_another(tmp_path, prepared):
    rows = [{"prompt": f"Say {n}.", "completion": str(n)} for n in range(40)]
    data = prepared(
        [write_jsonl(tmp_path / "few.jsonl", rows[:12]), write_jsonl(tmp_path / "all.jsonl", rows)],
        held_out=6,
    )
    assert not set(texts(data, data.held_out)) & set(texts(data, data.train))


def test_a_share_keeps_its_rows_when_more_are_added(tmp_path, prepared):
    rows = [{"prompt": f"Say {n}.", "completion": str(n)} for n in range(2000)]
    few, many = (prepared(write_jsonl(tmp_path / f"{n}.jsonl", rows[:n]), held_out=0.2) for n in (1500, 2000))
    assert len(many.held_out) == pytest.approx(400, abs=40)
    assert few.held_out.rows.tolist() == [row for row in many.held_out.rows.tolist() if row < 1500]


def test_a_source_brings_its_own_validation_part_and_takes_the_templates_that_suit_it(
    sources, tmp_path, prepared
):
    (parts := tmp_path / "parts").mkdir()
    for name, count in ("train", 5), ("validation", 3):
        write_jsonl(
            parts / f"{name}.jsonl", [{"animal": f"fish {name} {n}", "legs": "0"} for n in range(count)]
        )
    data = prepared([sources[0], parts], prompt="Legs of {animal}?", response="{legs}")
    assert kinds(data, data.train)["fish"] == 5 and data.report.examples == 65
    assert sum("Legs of fish validation" in text for text in texts(data, data.held_out)) == 3


def test_each_source_is_scored_and_the_job_file_reproduces_the_run(sources, tiny_model, tmp_path, command):
    options = {"weights": [2, 1], "held_out": 4, "max_steps": 3, "batch_size": 4, "answers": 8}
    result = snugtune.train(tiny_model("llama"), sources, out=tmp_path / "run", **options)
    found = result.eval.sources
    assert [(each.name, each.examples, each.answered) for each in found] == [
        (str(path), 4, 4) for path in sources
    ]
    # With their end tokens, the answers have four and three tokens.
    assert (4 * found[0].tuned.loss + 3 * found[1].tuned.loss) / 7 == pytest.approx(result.eval.tuned.loss)
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert "Loss, table.csv" in page and str(tmp_path) not in page
    assert (
        snugtune.train(tmp_path / "run/job.yaml", out=tmp_path / "again", answers=0).losses == result.losses
    )
    code, printed, _ = command("eval", tmp_path / "run", "--answers", 0)
    assert code == 0 and printed.count("4 held out") == 2


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"weights": "1,2,3"}, "has 3 numbers"),
        ({"weights": "1,0"}, "--weights"),
        ({"weights": "1,1000000000"}, "would repeat"),
        ({"held_out": 60}, "leaves none"),
        ({"held_out": 2.5}, "a share such as"),
        ({"held_out": 0.1, "no_eval": True}, "cannot be used with --no-eval"),
        ({"encoding": "rot13"}, "no encoding 'rot13'"),
        ({"prompt": "{absent}"}, "absent"),
    ],
)
def test_refusals(sources, prepared, options, said):
    with pytest.raises(snugtune.InputError, match=said):
        prepared(sources, **options)


@pytest.mark.parametrize("form", ["object", "stream", "parquet", "saved"])
def test_class_labels_train_on_their_names(tiny_model, tmp_path, form):
    label = datasets.ClassLabel(names=["negative", "positive"])
    features = datasets.Features(text=datasets.Value("string"), label=label, tags=datasets.List(label))
    rows = {"text": ["Dull.", "Fine.", "Unrated."], "label": [0, 1, -1], "tags": [[1, 0], [1], []]}
    dataset = datasets.Dataset.from_dict(rows, features)
    dataset.to_parquet(tmp_path / "parquet")
    dataset.save_to_disk(tmp_path / "saved")
    data = {"object": dataset, "stream": dataset.to_iterable_dataset()}.get(form, tmp_path / form)
    report = snugtune.inspect_data(
        tiny_model("llama"), data, prompt="{text} {tags[0]}", show=3, skip_bad_rows=True
    )
    assert [each.trained[:8] for each in report.shown] == ["negative", "positive"]
    assert "Dull. positive" in report.shown[0].context


def test_equal_columns_are_one_until_a_row_tells_them_apart(tiny_model):
    rows = [
        {"question": f"Say {n}.", "prompt": f"Say {n}.", "answer": str(n), "output": str(n)}
        for n in range(300)
    ]
    assert snugtune.inspect_data(tiny_model("llama"), rows).examples == 300
    rows[250]["output"] = "other"
    with pytest.raises(snugtune.InputError, match="row 251: 'answer', 'output' differ"):
        snugtune.inspect_data(tiny_model("llama"), rows)


@pytest.mark.parametrize(
    ("page", "words"), [("cp1252", "Réponse à la question"), ("cp932", "次の質問に答えてください")]
)
def test_a_job_file_in_a_code_page(sources, tiny_model, tmp_path, page, words):
    text = f'model: {tiny_model("llama")}\ndata: data/table.csv\nprompt: "{words}: {{question}}"\n'
    (tmp_path / "job.yaml").write_bytes(text.encode(page))
    assert words in snugtune.inspect_data(tmp_path / "job.yaml", show=1).shown[0].context
