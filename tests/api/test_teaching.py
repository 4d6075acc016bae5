"""What a newcomer tries first either works, or gets an error that says what would."""

import io
import shutil
import sys

import pytest
import torch

import snugtune
from snugtune.api.generation import Conversation
from snugtune.api.live import LiveView
from snugtune.reports.progress import Tracker
from snugtune.spec.results import LabelScores, Sample
from snugtune.spec.units import sizes_apart

ROW = {"prompt": "Name a tree.", "completion": "Rowan."}


def test_a_result_stands_for_its_run_and_runs_may_come_in_a_list(chat_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = shutil.copytree(chat_run, "other")
    assert snugtune.report([chat_run, other]).out == "comparison.html"
    assert snugtune.report([other]).out.endswith("report.html")
    later = snugtune.train(chat_run, [ROW], no_eval=True, max_steps=1, lr=0, out="later")
    assert later.eval is None and snugtune.generate(later, "1?").text == snugtune.generate(other, "1?").text


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda run: snugtune.train(torch.nn.Linear(1, 1), [ROW]), "type Linear.*\n.*save_pretrained"),
        (lambda run: snugtune.load(torch.nn.Linear(1, 1)), "save_pretrained"),
        (lambda run: snugtune.evaluate(run.eval), "type Evaluation.*\n.*result of snugtune.train"),
        (lambda run: snugtune.export(torch.nn.Linear(1, 1), "out"), "type Linear"),
        (lambda run: snugtune.report([]), "empty"),
        (lambda run: snugtune.generate(run, 7), "of the type int"),
        (lambda run: snugtune.generate(run), "There is no prompt"),
        (lambda run: snugtune.evaluate(run, [ROW], eval_data=[ROW]), "both name the rows"),
        (lambda run: snugtune.evaluate(run, eval_data=[{"prompt": "a"}]), "<eval_data>"),
        (lambda run: snugtune.evaluate(run, [{"text": "A rowan."}], metric=lambda a, b: 1), "was not used"),
        (
            lambda run: snugtune.train(run, [ROW], learning_rate=1e-4),
            "learning_rate.\nHere that is called lr",
        ),
        (lambda run: snugtune.plan(run, gradient_accumulation_steps=4), "batch_size.*whole optimizer step"),
        (lambda run: snugtune.train(run, [ROW], bf16=True), "The plan chooses that"),
        (lambda run: snugtune.generate(run, "a", do_sample=True), "called temperature"),
        (lambda run: snugtune.train(run, [ROW, ROW, {"prompt": "a"}]), "^<data>, row 3: "),
        (lambda run: snugtune.evaluate(run, [ROW, {**ROW, "prompt": "\0"}]), "^<eval_data>, row 2: "),
    ],
)
def test_errors_teach(chat_run, tmp_path, monkeypatch, call, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(snugtune.InputError, match=words):
        call(chat_run)


def test_findings_about_rows_in_memory_name_no_file(tiny_model):
    found = snugtune.inspect_data(tiny_model("llama"), [ROW, {**ROW, "prompt": " a"}], max_length=34).findings
    messages = " ".join(each.message for each in found)
    assert "<data>, row 2" in messages and "jsonl" not in messages


def test_a_flag_of_another_library_gets_ours(command):
    code, _, errors = command("train", "model", "data", "--learning_rate", "1e-4")
    assert code == 2 and "Here that is called --lr." in errors
    code, _, errors = command("train", "model", "data", "--epoch", "1")
    assert code == 2 and "--epochs" in errors
    for flag, wanted in (("--max_length", "--max-length"), ("--max-length", "requires an argument")):
        code, _, errors = command("eval", "run", flag)
        assert code == 2 and wanted in errors and "Here that is called" not in errors
    assert "Here that is called" not in command("eval", "run", "--dataset", "rows.jsonl")[2]


def test_a_chats_commands_never_reach_the_model(command, chat_run, monkeypatch):
    asked, answer = [], Conversation.answer
    monkeypatch.setattr(
        Conversation,
        "answer",
        lambda self, turns, *rest: asked.append(turns[0][-1]) or answer(self, turns, *rest),
    )
    typed = io.StringIO("/help\n/hlep\n//tmp\n/etc/hosts is what?\n /EXIT\nnever\n")
    typed.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", typed)
    code, _, errors = command("generate", chat_run.out)
    assert code == 0 and errors.count("/exit   leave") == 2 and "There is no command /hlep." in errors
    assert [each["content"] for each in asked] == ["/tmp", "/etc/hosts is what?"]


def test_progress_names_the_step_that_is_under_way(chat_run):
    tracker, plan = Tracker(), chat_run.plan.model_copy(update={"steps": 4, "tokens": 100})
    tracker.hear(snugtune.Event(kind="plan", time=0, plan=plan))
    for kind, step, tokens, shown in [
        ("progress", 0, 27, [" 27%", "step 1/4"]),
        ("step", 1, 30, [" 30%", "step 1/4"]),
        ("step", 4, 98, ["100%", "step 4/4"]),
    ]:
        assert tracker.hear(snugtune.Event(kind=kind, time=0, step=step, tokens=tokens, train_seconds=1))
        assert tracker.figures[:2] == shown


def test_each_trial_of_a_sweep_has_its_own_live_curve(monkeypatch):
    monkeypatch.setattr(LiveView, "_draw", lambda _: None)
    view = LiveView()
    for loss in 1.0, 2.0:
        view(snugtune.Event(kind="stage", time=0, phase="training", stage="Round 1"))
        view(snugtune.Event(kind="step", time=0, step=1, loss=loss))
    assert view.losses == [2.0]


def test_sizes_that_differ_read_differently():
    budget = round(14.56 * 2**30)
    assert sizes_apart(budget + 3 * 2**20, budget) == ("14.563 GiB", "14.560 GiB")
    assert sizes_apart(2**29 + 2**18, 2**29) == ("512.2 MiB", "512.0 MiB")
    assert sizes_apart(2 * budget, budget) == ("29.12 GiB", "14.56 GiB")
    assert len(set(sizes_apart(budget + 1, budget))) == 2


def test_every_text_stays_text_in_a_notebook(chat_run):
    text = '"><img src=x onerror=alert(1)></pre></style>{{ 7 * 7 }}\u202e'
    findings = tuple(
        snugtune.Finding(code=text, severity=each, message=text, fix=text) for each in ("note", "error")
    )
    scores = chat_run.eval.tuned.model_copy(update={"metrics": {text: 1}, "fields": {text: 1}})
    changes = {
        "samples": (Sample(prompt=text, expected=text, base=text, tuned=text),),
        "labels": (LabelScores(label=text, examples=1, precision=1, recall=1, f1=1),),
        "confusion": {text: {text: 1}},
    }
    evaluation = chat_run.eval.model_copy(
        update=changes | {"tuned": scores, "verdict_text": text, "predictions": text, "findings": findings}
    )
    plan = chat_run.plan.model_copy(update={"reasons": (text,), "findings": findings})
    run = chat_run.model_copy(update={"eval": evaluation, "plan": plan, "out": text, "findings": findings})
    answers = snugtune.Generation(text=text, texts=(text,), hit_limit=0, peak_bytes=0)
    for result, count in (plan, 7), (evaluation, 16), (run, 17), (answers, 1):
        html = result._repr_html_()
        assert "<img" not in html and "\u202e" not in html and "mathjax_ignore" in html
        assert html.count("&lt;img src=x") == html.count("{{ 7 * 7 }}") == count
