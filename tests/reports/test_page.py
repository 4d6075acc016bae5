"""What the report says, and how `snugtune report` treats its input."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from traces import HEALTHY, RELEASED, held_out_event, logged, run_folder, step_event, trace

import snugtune
from snugtune.reports.drawing import Line, draw
from snugtune.reports.log import STOPPED, RunLog


def page_of(*runs, **options):
    return Path(snugtune.report(*runs, **options).out).read_text(encoding="utf-8")


@pytest.mark.parametrize("folder", sorted(RELEASED.parent.iterdir()), ids=lambda folder: folder.name)
def test_released_runs_are_reported_without_torch(folder, tmp_path):
    program = "import snugtune, sys; snugtune.report(sys.argv[1], out=sys.argv[2]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, folder, tmp_path / "page.html"], check=True)
    loss = json.loads((folder / "summary.json").read_text())["eval"]["tuned"]["loss"]
    assert f"{loss:.4f}" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_the_verdict_comes_first_and_shows_whatever_scores_there_are(tmp_path):
    base, tuned = (
        {"loss": 2.0, "exact_match": 0.05, "bleu": None},
        {"loss": 2.5, "exact_match": 0.3, "new_score": 0.25},
    )
    page = page_of(run_folder(tmp_path / "a", trace((9, HEALTHY)), base=base, tuned=tuned))
    order = "No better than", "5.0%", "30.0%", "New score", "<h2>Loss", "<h2>Speed", "<h2>Memory", "<h2>Power"
    places = [page.index(text) for text in (*order, "<h2>Temperature", "<h2>Findings", "<h2>Plan")]
    assert places == sorted(places) and "BLEU" not in page
    win = {"prompt": "p", "expected": "e", "base": "b", "tuned": "the winning answer"}
    page = page_of(run_folder(tmp_path / "b", verdict="worse", verdict_text="Plainly worse.", wins=[win]))
    assert "Plainly worse." in page and 'verdict bad"' in page and "the winning answer" in page


@pytest.mark.parametrize(
    ("curve", "said"),
    [
        ([3, 2, 1.5], "still improving at step 30"),
        ([3, 2, 1.995], "levelled off"),
        ([0.5, 0.004, 0.001], "near zero by step 30"),
        ([2, 2.5, 3], "lowest at step 10"),
    ],
)
def test_it_says_whether_held_out_loss_was_still_improving(tmp_path, curve, said):
    events = [held_out_event(10 * number, loss) for number, loss in enumerate(curve, 1)]
    assert said in page_of(run_folder(tmp_path / "run", events))


def test_the_heading_and_its_detail_are_whole_sentences(tmp_path):
    page = page_of(run_folder(tmp_path / "run", verdict_text="It is better: loss went from 2.0 to 1.5."))
    assert "<h2>It is better.</h2>" in page and "<p>Loss went from 2.0 to 1.5.</p>" in page


def test_a_page_shows_no_more_of_a_path_than_tells_it_apart(tmp_path, monkeypatch):
    monkeypatch.setattr("os.path.expanduser", lambda _: "/home/ann")
    runs = []
    for name, data in (("a", "/home/ann/old/rows.csv"), ("b", r"C:\Users\ann\new\rows.csv")):
        finding = {"code": "c", "severity": "note", "message": f"See {data}.", "fix": "Empty /home/ann/tmp."}
        run = run_folder(tmp_path / name / "run", [snugtune.Event(kind="finding", time=0, finding=finding)])
        job = re.sub(r"(?m)^(data|model): .*\n", "", (run / "job.yaml").read_text())
        (run / "job.yaml").write_text(
            f"{job}\nmodel: /home/ann/models/tiny\ndata: {data}\nreward: /home/ann/judge.py:score\n"
        )
        runs.append(run)
    one, both = page_of(runs[0]), page_of(*runs, out=tmp_path)
    assert all(text in one for text in ("<td>rows.csv<", "<td>tiny<", "See rows.csv.", "Empty ~/tmp."))
    assert all(text in both for text in ("<td>old/rows.csv<", "<td>new/rows.csv<", "a/run"))
    assert not re.search(r"\bann\b", one + both) and str(tmp_path) not in both


def test_after_kills_and_resumes_the_last_of_each_step_counts(tmp_path):
    stop = snugtune.Event(
        kind="finding", time=0, finding={"code": STOPPED, "severity": "note", "message": "Ctrl-C"}
    )
    first = [
        step_event(1, 5),
        held_out_event(1, 5),
        step_event(2, 9),
        held_out_event(2, 9),
        step_event(3, 9),
        stop,
    ]
    torn = logged(step_event(4, 9))[:50]
    text = (
        "".join(map(logged, first)) + torn + logged(step_event(2, 4)) + torn + "\n" + logged(step_event(3, 3))
    )
    run = run_folder(tmp_path / "run", finished=False)
    (run / "events.jsonl").write_bytes(text.encode() + b'\0\0\xff\n{"format_version":1,"kind":"st')
    log = RunLog.of(run)
    assert [(row.step, row.loss, row.tokens_per_second) for row in log.steps] == [
        (1, 5, 2000),
        (2, 4, None),
        (3, 3, 2000),
    ]
    assert log.held_out == {1: 5}
    assert "No verdict yet" in (page := page_of(run)) and "Ctrl-C" not in page


@pytest.mark.parametrize("losses", [[], [0.0], [2.0, 2.0], [1e-9, 1e30]])
def test_a_run_that_has_hardly_begun_or_has_odd_figures_is_reported(tmp_path, losses):
    run = run_folder(tmp_path / "run", [step_event(*each) for each in enumerate(losses, 1)], finished=False)
    page = page_of(run)
    assert f"has done {len(losses)} of 2 steps" in page and ("<svg" in page) == bool(losses)


def test_a_long_runs_page_stays_small(tmp_path):
    assert len(page_of(run_folder(tmp_path / "run", trace((4000, HEALTHY))))) < 100_000


def test_a_point_is_drawn_at_its_ticks():
    svg = draw([Line("", [(0, 1), (20, 3), (50, 4)], 0, "dotted")], x_is_whole=True, from_zero=True)
    x, y = re.findall(r'cx="([\d.]+)" cy="([\d.]+)"', svg)[1]
    assert re.search(rf'd="M{x} 0.0 v[^>]*><text[^>]*>20<', svg) and re.search(
        rf'd="M0.0 {y} h[^>]*><text[^>]*>3<', svg
    )


def test_several_runs_are_overlaid_with_the_settings_that_differ(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = run_folder(tmp_path / "a/run"), run_folder(tmp_path / "b/run", finished=False)
    (second / "job.yaml").write_text((first / "job.yaml").read_text().replace("rank: 16", "rank: 64"))
    code, output, _ = command("report", "a/run", "b/run", "--json")
    assert (code, json.loads(output)) == (0, {"out": "comparison.html", "differences": {"rank": [16, 64]}})
    loss_chart = re.search("<svg.*?</svg>", (tmp_path / "comparison.html").read_text(encoding="utf-8"), re.S)[
        0
    ]
    assert "colour-0 solid" in loss_chart and "colour-1 solid" in loss_chart
    assert re.search(r"rank +16 +64", command("report", first, second)[1])


def test_only_an_earlier_report_is_replaced(command, tmp_path):
    run, mine = run_folder(tmp_path / "run"), tmp_path / "mine.html"
    assert (
        command("report", run)[0]
        == command("report", run)[0]
        == command("report", run, "--out", tmp_path / "new")[0]
        == 0
    )
    assert (run / "report.html").read_bytes() == (tmp_path / "new/report.html").read_bytes()
    mine.write_text("mine")
    for out, problem in ((mine, "not a report"), (mine / "page.html", "cannot be written")):
        code, _, errors = command("report", run, "--out", out)
        assert code == 2 and problem in errors and mine.read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("job.yaml", None, "not a run"),
        ("job.yaml", "[", "not valid YAML"),
        ("summary.json", '{"steps": ', "summary.json is damaged"),
        ("summary.json", '{"format_version": 99}', "newer snugtune"),
    ],
)
def test_a_folder_that_is_no_run_is_bad_input(command, tmp_path, name, content, problem):
    run = run_folder(tmp_path / "run")
    (run / name).write_text(content) if content else (run / name).unlink()
    code, _, errors = command("report", run)
    assert code == 2 and problem in errors and not (run / "report.html").exists()
    assert command("report", tmp_path / "missing")[0] == 2
