"""A full disk, a signal or a huge row costs no trained weights, and leaves nothing in the way of a retry."""

import errno
import json
import signal
import subprocess
import sys

import pytest
import transformers
from processes import weights_of
from tiny import slow

import snugtune

resource = pytest.importorskip("resource")

JOB = {"max_steps": 4, "lr": 0.01, "answers": 2, "set": {"dtype": "fp32"}}
# Calls a function, and sends itself a signal at the start of a phase.
SIGNALLED = """
import json, os, sys, snugtune
name, phase, number, options = json.loads(sys.argv[1])

def signal_at_phase(event):
    if event.phase == phase:
        os.kill(os.getpid(), number)

try:
    getattr(snugtune, name)(**options, on_event=signal_at_phase)
except snugtune.SnugtuneError as error:
    sys.exit(error.exit_code)
"""


def signalled(name, phase, number, **options):
    call = json.dumps([name, phase, number, options], default=str)
    return subprocess.run([sys.executable, "-c", SIGNALLED, call], timeout=150).returncode


@pytest.fixture
def limit_files():
    """As `ulimit -f` does. None lifts the limit."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, usual if size is None else (size, usual[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("settings", [{"rank": 32}, slow({"method": "full"})])
def test_no_room_for_the_result_is_found_before_training(
    tiny_model, pairs_file, tmp_path, limit_files, settings
):
    given, steps = (tiny_model("llama"), pairs_file), []
    snugtune.train(*given, out=tmp_path / "whole", **JOB | settings)
    limit_files(len(weights_of(tmp_path / "whole")) - 1)
    try:
        with pytest.raises(snugtune.InputError, match=r"cannot be written in .*File too large"):
            snugtune.train(
                *given,
                out=tmp_path / "run",
                on_event=lambda event: steps.append(event.step),
                **JOB | settings,
            )
    finally:
        limit_files(None)
    assert not any(steps) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), slow(RuntimeError("No luck"))]
)
def test_trained_weights_outlive_a_failed_save(command, tiny_model, pairs_file, tmp_path, monkeypatch, error):
    def fail(tensors, path):
        path.write_bytes(b"half")
        raise error

    given, run, events = (tiny_model("llama"), pairs_file), tmp_path / "run", []
    whole = snugtune.train(*given, out=tmp_path / "whole", **JOB)
    with monkeypatch.context() as patch:
        patch.setattr("snugtune.models.weights.saving.write_safetensors", fail)
        code, _, errors = command("train", tmp_path / "whole/job.yaml", "--out", run)
    assert code == 1 and error.args[-1] in errors and "To go on from step 4" in errors
    resumed = snugtune.train(run, resume=True, on_event=events.append)
    assert not any(event.kind == "step" for event in events)
    assert resumed.losses == whole.losses and weights_of(run) == weights_of(tmp_path / "whole")


@pytest.mark.slow
def test_the_weights_of_several_processes_outlive_a_failed_save(tiny_model, pairs_file, tmp_path):
    run, events = tmp_path / "run", []

    def block(event):
        if event.kind == "step":
            (run / "model").touch()

    job = JOB | {"engine": "fsdp", "processes": 2, "max_steps": 30}
    with pytest.raises(snugtune.SnugtuneError, match="To go on from step 30"):
        snugtune.train(tiny_model("llama"), pairs_file, out=run, on_event=block, **job)
    (run / "model").unlink()
    resumed = snugtune.train(run, resume=True, on_event=events.append)
    assert not any(event.kind == "step" for event in events)
    assert resumed.eval.tuned.loss < resumed.eval.base.loss - 1


def test_a_disk_that_fills_in_training_still_takes_the_weights(tiny_model, pairs_file, tmp_path, limit_files):
    """From the first step on, no file can be as large as the tokenizer's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model("llama"))
    tokenizer.add_tokens([f"<{number}{'x' * 2000}>" for number in range(50)])
    tokenizer.save_pretrained(tmp_path / "tokenizer")

    def fill(event):
        if event.kind == "step":
            limit_files(100_000)

    job = JOB | {"rank": 1, "targets": "q_proj", "tokenizer": tmp_path / "tokenizer", "eval": False}
    try:
        result = snugtune.train(tiny_model("llama"), pairs_file, out=tmp_path / "run", on_event=fill, **job)
    finally:
        limit_files(None)
    assert snugtune.generate(result.out, "Count from 3.", max_new_tokens=2).hit_limit


@pytest.mark.slow
def test_sigterm_in_the_final_evaluation_leaves_a_report_and_no_lock(tiny_model, pairs_file, tmp_path):
    run, events = tmp_path / "run", []
    job = JOB | {"model": tiny_model("llama"), "data": pairs_file, "out": run}
    assert signalled("train", "evaluating", signal.SIGTERM, **job) == 128 + signal.SIGTERM
    assert "--resume" in (run / "report.html").read_text() and not list(run.glob(".*"))
    assert snugtune.train(run, resume=True, on_event=events.append).eval.answered
    assert not any(event.kind == "step" for event in events)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_an_export_that_was_killed_does_not_block_the_next(tiny_model, pairs_file, tmp_path, number):
    run, out = (
        snugtune.train(tiny_model("llama"), pairs_file, out=tmp_path / "run", **JOB).out,
        tmp_path / "merged",
    )
    code = signalled("export", "checking", number, run=run, out=out)
    assert (code, out.exists()) == ((-number, True) if number == signal.SIGKILL else (128 + number, False))
    assert not (out / "config.json").exists()
    out.mkdir(exist_ok=True)
    (out / "notes.txt").write_text("Mine.")
    with pytest.raises(snugtune.InputError, match=r"holds notes\.txt"):
        snugtune.export(run, out)
    (out / "notes.txt").unlink()
    assert snugtune.export(run, out).same_top_token == 1
    assert not [path for path in out.iterdir() if path.is_dir() or path.name.startswith(".")]


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read as Linux reports it")
@pytest.mark.parametrize(
    ("family", "field", "words", "is_scored"),
    [
        ("llama", "prompt", "lorem ipsum ", False),
        ("llama", "prompt", "lorem_ipsum_", True),
        ("llama", "completion", "lorem ipsum ", True),
        ("flan-t5", "prompt", "lorem ipsum ", True),
        ("flan-t5", "completion", "lorem ipsum ", True),
    ],
)
@pytest.mark.slow
def test_a_row_of_15_mb_keeps_to_the_budget(
    tiny_model, pairs_file, tmp_path, family, field, words, is_scored
):
    with pairs_file.open("a") as file:
        file.write(json.dumps({"prompt": "Go on.", "completion": "Yes.", field: words * 1_250_000}) + "\n")
    flags = ["--memory", "1GiB", "--max-steps", 1, "--out", tmp_path / "run"]
    flags += ["--answers", 1, "--eval-data", pairs_file] if is_scored else ["--no-eval"]
    command = [sys.executable, "-m", "snugtune", "train", tiny_model(family), pairs_file, *flags]
    watched = snugtune.watch(list(map(str, command)))
    assert watched.exit_code == 0 and watched.peak_ram_bytes < 2**30
