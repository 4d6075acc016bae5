"""Scores of labels and of JSON, and the user's own metrics."""

import json
from pathlib import Path

import pytest
import yaml
from tiny import slow

import snugtune
from snugtune.data.labels import labels_among
from snugtune.inference.evaluation.json_scores import are_json, json_scores
from snugtune.inference.evaluation.label_scores import confusion, label_scores

# One begins another, and one is markup.
LABELS = ("card", "card_lost", "<b>fee")


def tickets(numbers):
    return [{"prompt": f"{n} {'xyz'[n % 3] * 3}", "completion": LABELS[n % 3]} for n in numbers]


def predictions(result):
    return [json.loads(line) for line in Path(result.predictions).read_text().splitlines()]


def length_gap(expected, answer):
    return {
        "gap": len(answer) - len(expected),
        "lost": None if expected != "card_lost" else answer == expected,
    }


@pytest.fixture(scope="module")
def labelled(tiny_model, tmp_path_factory):
    out, rows = tmp_path_factory.mktemp("labels"), tickets(range(60))
    recipe = {"max_steps": 40, "lr": 0.01, "eval_data": tickets(range(60, 84)), "metric": length_gap}
    return snugtune.train(tiny_model("llama"), rows, out=out, **recipe)


@pytest.mark.parametrize(
    ("answers", "count"),
    [
        (["yes", "No.", "not sure"] * 4, 3),
        ([str(n % 5) for n in range(50)], 5),
        (["yes", "no"] * 3, 0),
        (["yes"] * 30, 0),
        ([str(n % 40) for n in range(400)], 0),
        (["yes", "no"] * 20 + ["Paris", "Rome", "Oslo"], 0),
        (["I am Snug.", "A model made me."] * 20, 0),
        (['{"a": 1}', '{"a": 2}'] * 20, 0),
    ],
)
def test_only_a_closed_set_of_short_names_is_labels(answers, count):
    assert len(labels_among(enumerate(answers))) == count


def test_repeated_rows_make_no_labels_and_a_later_run_keeps_the_earlier_ones():
    assert labels_among([("France", "Paris"), ("Italy", "Rome")] * 50) == ()
    assert labels_among([(1, "a")], known=("a", "b")) == ("a", "b")


def test_the_banking_intents_are_labels_and_sql_is_not(shared):
    import pandas

    rows = pandas.read_csv(shared / "data/banking/train.csv")
    assert len(labels_among(zip(rows.text, rows.category, strict=True))) == 77
    queries = pandas.read_json(shared / "data/sql/train.jsonl", lines=True).answer
    assert labels_among(enumerate(queries)) == ()


def test_label_scores_as_worked_by_hand():
    expected, answers = ["a", "a", "a", "b", "b"], ["a", " a", "c", "b", "hello"]
    assert confusion(answers, expected, "abcd") == {"a": {"a": 2, "c": 1}, "b": {"b": 1, "(no label)": 1}}
    # F1 is 4/5 for a, 2/3 for b and 0 for c. Nobody expected or answered d.
    scores = {"accuracy": 3 / 5, "macro_f1": (4 / 5 + 2 / 3) / 3}
    assert label_scores(answers, expected, "abcd") == pytest.approx(scores)


def test_json_is_compared_by_value_and_field():
    right = '{"paid": true, "to": {"city": "Oslo"}, "items": [{"n": 1}, {"n": 2}]}'
    answers = [
        '{"items":[{"n":1.0},{"n":2}],"to":{"city":"\\u004fslo"},"paid":true}',
        '{"paid": 1, "to": {"city": "Oslo"}, "items": [{"n": 1}]}',
        right[:-1] + ', "more": 0}',
        *(right[:-1], f"```json\n{right}\n```", "7", '{"paid": NaN}', "[" * 100_000),
    ]
    assert json_scores(answers, [right] * 8) == {
        "json_valid": 3 / 8,
        "json_match": 1 / 8,
        "field_match": 2.5 / 8,
        "fields": {"items[].n": 5 / 16, "paid": 2 / 8, "to.city": 3 / 8},
    }
    assert json_scores([right], [f"```json\n{right}\n```"])["json_match"] == 1
    assert not are_json(["12", '"text"', "true"])


def test_json_answers_get_their_scores_and_their_verdict(command, labelled, tmp_path):
    rows = ({"prompt": f"Row {n}", "completion": json.dumps({"n": n, "[red]": n})} for n in range(9))
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    code, output, _ = command("eval", labelled.out, tmp_path / "rows.jsonl", "--max-new-tokens", 4)
    assert code == 0 and "Accuracy" not in output
    assert "Valid JSON" in output and "[red]" in output and "fields that match went from 0.0%" in output


def test_both_models_answer_with_labels_and_accuracy_decides(labelled):
    found, rows = labelled.eval, predictions(labelled.eval)
    assert {row[model] for row in rows for model in ("base", "tuned")} <= set(LABELS)
    assert found.tuned.accuracy == sum(row["tuned"] == row["expected"] for row in rows) / 24 > 0.9
    assert (found.verdict, found.measure) == ("better", "accuracy") and found.base.macro_f1 < 0.5
    assert [sum(row.values()) for row in found.confusion.values()] == [8, 8, 8]
    page = Path(labelled.out, "report.html").read_text()
    assert "Macro F1" in page and "1. &lt;b&gt;fee" in page and "<b>fee" not in page

    free = snugtune.evaluate(labelled.out, tickets(range(60, 69)), hold_to_labels=False)
    assert free.base.accuracy == 0 and not {row["base"] for row in predictions(free)} & set(LABELS)


def test_a_label_that_the_run_never_saw_is_wrong_and_is_named(labelled):
    found = snugtune.evaluate(labelled.out, [*tickets(range(90, 99)), {"prompt": "?", "completion": "Card"}])
    assert found.tuned.accuracy <= 0.9 and "Card" not in found.confusion["Card"]
    assert any("'Card' on line 10" in each.message for each in found.findings)


@pytest.mark.parametrize("family", ["flan-t5", slow("opt"), slow("bart")])
def test_an_untaught_model_generates_only_labels_however_it_decodes(tiny_model, tmp_path, family):
    run = snugtune.train(
        tiny_model(family), tickets(range(30)), max_steps=1, lr=0, eval=False, out=tmp_path
    ).out
    prompts = [f"Ticket {n}" for n in range(6)]
    for decoding in ({}, {"beams": 5}, {"temperature": 5.0, "seed": 0}):
        result = snugtune.generate(run, prompts, **decoding)
        assert set(result.texts) <= set(LABELS) and not result.hit_limit
    assert snugtune.generate(run, "Ticket", hold_to_labels=False).text not in LABELS


@pytest.mark.slow
def test_a_run_that_goes_on_with_one_label_keeps_them_all(labelled, tmp_path):
    later = snugtune.train(labelled.out, tickets([0, 3]), max_steps=1, lr=0, eval=False, out=tmp_path)
    assert snugtune.generate(later.out, "7 yyy").text == "card_lost"


def test_a_metric_scores_each_answer_and_is_not_kept_in_the_run(labelled):
    rows = predictions(labelled.eval)
    gaps = [len(row["base"]) - len(row["expected"]) for row in rows]
    assert labelled.eval.base.metrics["gap"] == pytest.approx(sum(gaps) / 24) != 0
    assert [row["metrics"]["base"]["gap"] for row in rows] == gaps
    assert labelled.eval.tuned.metrics["lost"] == labelled.eval.labels[2].recall
    assert "metric" not in yaml.safe_load(Path(labelled.out, "job.yaml").read_text())


def test_a_file_runs_when_the_command_names_it_and_never_for_a_job_file(command, labelled, tmp_path):
    own, mark = tmp_path / "own.py", tmp_path / "ran"
    own.write_text(f"open({str(mark)!r}, 'w').close()\ndef size(prompt, a, b): return len(prompt)\n")
    job = tmp_path / "job.yaml"
    job.write_text(Path(labelled.out, "job.yaml").read_text() + f"metric: {own}:size\n")
    code, _, errors = command("train", job, "--out", tmp_path / "run")
    assert code == 2 and "not allowed to run code" in errors and not mark.exists()
    code, output, _ = command("eval", labelled.out, "--metric", f"{own}:size", "--answers", 2, "--json")
    assert code == 0 and json.loads(output)["tuned"]["metrics"] == {"size": 6}


@pytest.mark.slow
def test_a_failing_metric_loses_neither_the_run_nor_the_answers(tiny_model, labelled, tmp_path):
    def broken(answer, expected):
        return 1 / 0

    run = snugtune.train(tiny_model("llama"), tickets(range(30)), max_steps=1, metric=broken, out=tmp_path)
    (failure,) = (each for each in run.findings if each.code == "metric-failed")
    assert "ZeroDivisionError" in failure.message and f"{__file__}, line" in failure.message
    assert run.eval.answered and run.eval.tuned.metrics is None
    with pytest.raises(snugtune.InputError, match=r"returned 'card'.* are in .*predictions"):
        snugtune.evaluate(labelled.out, answers=1, metric=lambda answer, expected: "card")
    with pytest.raises(snugtune.InputError, match="cannot be called"):
        snugtune.train(tiny_model("llama"), tickets(range(30)), metric=lambda answer: 1, out=tmp_path / "no")
    assert not (tmp_path / "no").exists()
