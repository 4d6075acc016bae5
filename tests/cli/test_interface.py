"""What has been released keeps working: names, flags, JSON keys and files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import snugtune
from snugtune.reports.log import logged_events
from snugtune.spec.request import Request

RELEASED = Path(__file__).parents[1] / "trainer/released"


def test_public_names():
    assert snugtune.__all__ == [
        *(
            "DataReport",
            "Diagnosis",
            "DoesNotFitError",
            "Evaluation",
            "Event",
            "Export",
            "Finding",
            "Generation",
            "Gpu",
            "Hardware",
            "InputError",
            "LoadedModel",
            "Plan",
            "ReportResult",
            "Setup",
        ),
        *("SnugtuneError", "SweepResult", "TrainResult", "WatchResult"),
        *("diagnose", "evaluate", "export", "generate"),
        *(
            "gpus",
            "hardware",
            "inspect_data",
            "load",
            "load_stock",
            "plan",
            "report",
            "sweep",
            "train",
            "watch",
        ),
    ]
    assert all(callable(getattr(snugtune, name)) for name in snugtune.__all__)


@pytest.mark.parametrize("folder", sorted(RELEASED.iterdir()), ids=lambda folder: folder.name)
def test_released_run_folders_open_whole(folder):
    request = Request.of(folder / "job.yaml", {})
    assert request.job.rank == 16 and request.earlier_setup.dtype == "fp32"
    for name, kind in (("plan.json", snugtune.Plan), ("summary.json", snugtune.TrainResult)):
        saved = json.loads((folder / name).read_text())
        assert kind.model_validate(saved).model_dump(mode="json", exclude_unset=True) == saved
    events = [
        snugtune.Event.model_validate_json(line)
        for line in (folder / "events.jsonl").read_text().splitlines()
    ]
    assert events[-1].kind == "end"


def test_every_setting_is_a_flag_and_is_documented(command):
    from snugtune.spec.job import Job
    from snugtune.spec.machine import Machine

    flags, reference = (
        command("plan", "--help")[1],
        Path(__file__).parents[2].joinpath("docs/reference.md").read_text(),
    )
    for name in (Job.model_fields.keys() | Machine.model_fields.keys()) - {"model", "data", "resized"}:
        flag = name.replace("_", "-")
        assert f"--{flag} " in flags
        assert f"`--{flag}" in reference or f"`--no-{flag}" in reference
    assert all(f"`{name}`" in reference for name in snugtune.Setup.model_fields)


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import snugtune.cli.main", {"torch", "transformers", "pydantic", "numpy"}),
        ("import snugtune.spec.request, snugtune.data.prepare; snugtune.Plan", {"torch"}),
    ],
)
def test_help_and_settings_import_nothing_heavy(statement, unwanted):
    done = subprocess.run(
        [sys.executable, "-c", f"import sys; {statement}; print(*sys.modules)"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert not unwanted & set(done.stdout.split())


# Runs the program, and ends it with code 42 at its first heavy import.
UNTIL_HEAVY_IMPORT = """
import os, sys

def watch(event, details):
    if event == "import" and details[0].partition(".")[0] in ("torch", "transformers"):
        os._exit(42)

sys.addaudithook(watch)
from snugtune.cli.main import main
main()
"""


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (["plan", "base", "--gpu", "T4", "--gpu", "2xP40"], "Planning base for T4, 2xP40"),
        (["plan", "base", "--json"], "Planning base"),
        (["train", "base", "rows.jsonl", "--json"], "Preparing to train base"),
    ],
)
def test_a_first_line_comes_before_the_heavy_imports(arguments, line, tmp_path):
    (tmp_path / "base").mkdir()
    done = subprocess.run(
        [sys.executable, "-c", UNTIL_HEAVY_IMPORT, *arguments], capture_output=True, text=True, cwd=tmp_path
    )
    assert (done.returncode, done.stdout, done.stderr) == (42, "", f"{line}\n")


def test_data_and_hardware_commands(command, tiny_model, pairs_file):
    report = json.loads(command("data", tiny_model("flan-t5"), pairs_file, "--show", 1, "--json")[1])
    assert (report["examples"], report["dropped"], report["truncated"]) == (40, 0, 0)
    assert report["shown"] == [{"context": "Count from 0.</s>", "trained": "0</s>"}]
    assert "Count from 1." in command("data", tiny_model("llama"), pairs_file)[1]
    assert json.loads(command("hardware", "--json")[1])["memory_bytes"] > 0
    assert "RTX4060-Laptop" in command("hardware", "--list")[1]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_on_a_terminal_there_is_a_bar_no_library_noise_and_text_stays_text(tiny_model, tmp_path):
    import pty

    data = tmp_path / "data.jsonl"
    rows = ({"prompt": f"[red]{n}[/red] \x1b]0;title\x07", "completion": "yes"} for n in range(30))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    ours, theirs = pty.openpty()
    arguments = sys.executable, "-m", "snugtune", "train", tiny_model("llama"), data, "--epochs", "1"
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(arguments, stdout=theirs, stderr=theirs, cwd=tmp_path, env=environment) as process:
        os.close(theirs)
        shown = b""
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:
            pass
    os.close(ours)
    text = shown.decode()
    assert process.returncode == 0
    assert "━" in text and "tokens/s" in text and "left" in text and "(predicted" in text
    assert "[red]" in text and "\x1b]0;" not in text
    assert "Warning" not in text and "it/s" not in text
    assert len(list(tmp_path.glob("runs/*/model/adapter_model.safetensors"))) == 1


def test_stages_have_their_phases_in_the_log(tiny_model, pairs_file, tmp_path):
    run = tmp_path / "run"

    def phases_of_sitting():
        logged = len(list(logged_events(run)))
        snugtune.train(tiny_model("llama"), pairs_file, out=run, max_steps=2, answers=0, resume=True)
        phases = [event.phase for event in logged_events(run)][logged:]
        # Not every run is worth a rehearsal, and both training and evaluation load a model.
        return list(dict.fromkeys(each for each in phases if each not in (None, "rehearsing", "loading")))

    assert phases_of_sitting() == ["reading", "planning", "identifying", "training", "saving", "evaluating"]
    (run / "summary.json").unlink()
    assert phases_of_sitting() == ["reading", "resuming", "evaluating"]
