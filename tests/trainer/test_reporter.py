"""The monitor, the trackers and the report around a run."""

import json
import struct
import sys
import threading
from contextlib import contextmanager

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from traces import RELEASED, laptop_plan

import snugtune
from snugtune.monitor import trackers
from snugtune.spec.units import format_size
from snugtune.trainer.folder import RunFolder
from snugtune.trainer.reporter import Reporter


@contextmanager
def reporting(path, heard=None, track=(), folder=None):
    """A run with no model, whose events the test emits."""
    plan, is_new, folder = laptop_plan(4, "cpu"), folder is None, folder or RunFolder(str(path), "model")
    with Reporter(folder, None if heard is None else heard.append, track) as emit:
        emit("plan", plan=plan)
        if is_new:
            path.mkdir(exist_ok=True)
            folder.open(
                {"job.yaml": (RELEASED / "job.yaml").read_text(), "plan.json": plan.model_dump_json()}
            )
        emit.begin()
        yield emit, folder


def take_steps(emit, losses):
    for step, loss in losses.items():
        emit("step", step=step, tokens=1000 * step, train_seconds=step / 2, loss=loss)


def scalars(run, tag):
    return [
        (each.step, each.value) for each in EventAccumulator(str(run / "tensorboard")).Reload().Scalars(tag)
    ]


def test_a_healthy_run_is_measured_logged_and_reported(command, tiny_model, pairs_file, tmp_path):
    run = tmp_path / "run"
    flags = "--out", run, "--max-steps", 30, "--batch-size", 2, "--track", "tensorboard", "--json"
    code, output, _ = command("train", tiny_model("llama"), pairs_file, *flags)
    summary = json.loads(output)
    # A random model's answers never end, which is the evaluation's finding and not the monitor's.
    warnings = [each["code"] for each in summary["findings"] if each["severity"] != "note"]
    assert code == 0 and warnings == ["answers-hit-limit"]
    events = [json.loads(line) for line in (run / "events.jsonl").read_text().splitlines()]
    readings = [event["reading"] for event in events if event["kind"] == "reading"]
    assert readings[0]["ram_bytes"] > 2**27 and events[-1]["kind"] == "end"
    assert format_size(summary["peak_bytes"]) in (run / "report.html").read_text(encoding="utf-8")
    assert scalars(run, "train/loss") == list(enumerate(summary["losses"], 1))
    (run / "report.html").unlink()
    assert (
        command("train", run / "job.yaml", "--out", run, "--resume")[0] == 0
        and (run / "report.html").exists()
    )
    assert "track" not in (run / "job.yaml").read_text()
    assert "snugtune-monitor" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    ("error", "told"),
    [(snugtune.SnugtuneError("The loss is not finite."), "not finite"), (KeyboardInterrupt(), "interrupted")],
)
def test_a_run_that_fails_or_is_stopped_still_gets_its_report(tmp_path, error, told):
    with pytest.raises(type(error)), reporting(tmp_path) as (emit, _):
        take_steps(emit, {1: 3.0, 2: 2.0})
        raise error
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "ended after 2 of 4 steps" in page and told in page


def test_a_report_that_cannot_be_written_fails_no_run_and_harms_no_file(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with reporting(tmp_path, heard := []) as (emit, _):
        take_steps(emit, {1: 3.0})
    assert heard[-1].finding.code == "report-failed" and (tmp_path / "report.html").read_text() == "mine"
    assert not (tmp_path / "tensorboard").exists()


def test_a_finding_is_told_kept_and_logged_as_it_arises(tmp_path):
    with reporting(tmp_path, heard := []) as (emit, _):
        take_steps(emit, {step: 2.0 if step == 1 else 15.0 for step in range(1, 11)})
        assert [each.code for each in emit.findings] == [heard[-1].finding.code] == ["diverging-loss"]
        assert "diverging-loss" in (tmp_path / "events.jsonl").read_text()


def test_tensorboard_shows_each_step_of_a_resumed_run_once(tmp_path):
    with reporting(tmp_path, track=["tensorboard"]) as (emit, folder):
        take_steps(emit, {1: 4.0, 2: 3.0, 3: 9.0})
    with reporting(tmp_path, track=["tensorboard"], folder=folder) as (emit, _):
        take_steps(emit, {3: 2.0, 4: 1.0})
        emit("held_out", step=4, loss=1.5)
    assert scalars(tmp_path, "train/loss") == [(1, 4.0), (2, 3.0), (3, 2.0), (4, 1.0)]
    assert scalars(tmp_path, "held_out/loss") == [(4, 1.5)]


def test_wandb_gets_the_settings_and_losses_offline(tmp_path, monkeypatch):
    folders = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **folders}.items():
        monkeypatch.setenv(name, value)
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    try:
        with reporting(tmp_path / "run", track=["wandb"]) as (emit, _):
            take_steps(emit, {1: 4.0, 2: 3.0})
    finally:
        wandb.teardown()
    assert emit.findings == []
    (path,) = (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")
    # A LevelDB log: a 7-byte header, and then each record after its checksum, length and kind.
    content, records = path.read_bytes()[7:], []
    while content:
        end = 7 + struct.unpack("<IHB", content[:7])[1]
        records.append(Record.FromString(content[7:end]))
        content = content[end:]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for each in records
    ]
    assert [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row] == [(1, 4.0), (2, 3.0)]
    assert {item.key: item.value_json for each in records for item in each.run.config.update}["rank"] == "16"


@pytest.mark.parametrize("method", ["open", "log", "close"])
def test_a_tracker_that_fails_is_dropped_with_one_finding(tmp_path, monkeypatch, method):
    original = getattr(trackers.TensorBoard, method)

    def fail(*arguments):
        original(*arguments)
        raise OSError("No space left on device")

    monkeypatch.setattr(trackers.TensorBoard, method, fail)
    with reporting(tmp_path, heard := [], ["tensorboard"]) as (emit, _):
        take_steps(emit, {1: 4.0, 2: 3.0})
    assert [event.finding.code for event in heard if event.finding] == ["tracker-failed"]
    assert [event.step for event in heard if event.step] == [1, 2]


@pytest.mark.parametrize(
    ("name", "advice"), [("mlflow", "tensorboard,wandb"), ("wandb", "pip install wandb")]
)
def test_an_unknown_or_missing_tracker_is_refused_before_any_work(
    command, tmp_path, monkeypatch, name, advice
):
    monkeypatch.setitem(sys.modules, "wandb", None)
    code, _, errors = command("train", "model", "data.jsonl", "--track", name, "--out", tmp_path / "run")
    assert code == 2 and advice in errors and not (tmp_path / "run").exists()
