"""No verdict rests on a row that the model, or a run before it, was trained on."""

import json
import shutil
from pathlib import Path

import pytest

import snugtune

TEMPLATES = {"prompt": "After {start}?", "response": "{then}"}
JOB = {"max_steps": 10, "lr": 0.02, "answers": 0, "set": {"dtype": "fp32"}}


def rows(start, stop):
    return [{"start": n, "then": f"{n + 1}!"} for n in range(start, stop)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def scored(run, *data, **options):
    """The evaluation, and the numbers of the rows in it."""
    result = snugtune.evaluate(run, *data, answers=1000, max_new_tokens=1, **options)
    lines = Path(result.predictions).read_text().splitlines()
    assert len(lines) == result.examples
    return result, {int(json.loads(line)["expected"].rstrip("!")) - 1 for line in lines}


@pytest.fixture(scope="module")
def first(tiny_model, tmp_path_factory):
    """A run on the rows 0 to 299, its data, and the rows that it held out."""
    folder = tmp_path_factory.mktemp("first")
    data = write(folder / "data.jsonl", rows(0, 300))
    run = snugtune.train(tiny_model("llama"), data, out=folder / "run", **JOB, **TEMPLATES).out
    return run, data, scored(run)[1]


@pytest.mark.parametrize("changed", [rows(0, 301), rows(0, 400)[::-1]], ids=["one more", "reordered"])
def test_a_row_keeps_its_side_when_the_data_grows(first, changed):
    run, data, held_out = first
    try:
        write(data, changed)
        result, numbers = scored(run)
    finally:
        write(data, rows(0, 300))
    assert {each for each in numbers if each < 300} == held_out and len(held_out) >= 8
    assert (result.trained_examples, result.verdict) == (0, "better")


@pytest.mark.parametrize("options", [{}, {"prompt": "And after {start}?"}], ids=["same", "reworded"])
def test_trained_rows_of_a_copy_are_left_out_and_counted(first, tmp_path, options):
    run, _, held_out = first
    copy = tmp_path / "copy.csv"
    copy.write_text("then,start\n" + "".join(f"{n + 1}!,{n}\n" for n in reversed(range(305))))
    result, numbers = scored(run, copy, **options)
    assert numbers == held_out | set(range(300, 305))
    assert (result.trained_examples, result.scored_on) == (300 - len(held_out), "held-out")


def test_with_only_trained_rows_there_are_scores_and_no_verdict(command, first, tmp_path):
    run, _, held_out = first
    data = write(tmp_path / "seen.jsonl", [row for row in rows(0, 50) if row["start"] not in held_out])
    count = len(data.read_text().splitlines())
    result = json.loads(command("eval", run, data, "--answers", 0, "--json")[1])
    assert (result["verdict"], result["interval"], result["scored_on"]) == (None, None, "trained")
    assert result["examples"] == result["trained_examples"] == count
    assert result["tuned"]["loss"] < result["base"]["loss"]
    output = command("eval", run, data, "--answers", 0)[1]
    assert f"{count} trained on" in output and "No verdict" in output and "held out" not in output


@pytest.mark.slow
def test_a_run_remembers_what_its_ancestors_were_trained_on(first, tiny_model, tmp_path):
    run, _, held_out = first
    # Another seed and another wording would each hold out other rows.
    job = JOB | {"seed": 5, "prompt": "Next to {start}?", "response": "{then}", "max_steps": 1}
    second = snugtune.train(
        run, write(tmp_path / "more.jsonl", rows(100, 600)), out=tmp_path / "second", **job
    )
    result, spared = scored(second.out)
    assert not spared & (set(range(300)) - held_out)
    assert second.eval.trained_examples == result.trained_examples > 0 and second.eval.examples == len(spared)

    snugtune.export(second.out, tmp_path / "merged")
    assert "left out, since the model was trained on them" in (tmp_path / "merged/README.md").read_text()
    shutil.rmtree(second.out)
    new = write(tmp_path / "new.jsonl", rows(600, 620))
    third = snugtune.train(tmp_path / "merged", new, out=tmp_path / "third", **job | {"eval": False})
    never_trained = {each for each in held_out if each < 100} | spared | {620, 621}
    assert scored(third.out, write(tmp_path / "all.jsonl", rows(0, 622)))[1] == never_trained


@pytest.mark.slow
def test_overlapping_eval_data_is_left_out_in_training_and_on_the_card(tiny_model, tmp_path):
    job = JOB | TEMPLATES | {"max_steps": 1}
    some = snugtune.train(
        tiny_model("llama"), rows(0, 20), eval_data=rows(15, 30), out=tmp_path / "some", **job
    )
    assert (some.eval.examples, some.eval.trained_examples) == (10, 5)
    every = snugtune.train(
        tiny_model("llama"), rows(0, 20), eval_data=rows(5, 20), out=tmp_path / "all", **job
    )
    assert every.eval.verdict is None and "trained on" in (tmp_path / "all/report.html").read_text()
    for run, words in ((some, "overlaps the training data"), (every, "No verdict")):
        snugtune.export(run.out, f"{run.out}-merged")
        assert words in Path(f"{run.out}-merged/README.md").read_text()


def test_a_text_that_has_grown_is_known_by_its_windows(tiny_model, tmp_path):
    text = " ".join(map(str, range(600)))
    run = snugtune.train(tiny_model("llama"), [{"text": text}], max_length=32, out=tmp_path, **JOB)
    again = snugtune.evaluate(run.out, [{"text": text}])
    assert again.examples == run.eval.examples and again.trained_examples > 50
    grown = snugtune.evaluate(run.out, [{"text": text + " and on" * 40}])
    assert grown.trained_examples == again.trained_examples and grown.examples > again.examples
