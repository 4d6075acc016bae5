"""Checkpoints, resuming, and what a run does when memory, the disk or the loss fails it."""

import errno
import json
import signal
import subprocess
import sys

import pytest
from processes import started, summary_of, wait_for_step, weights_of
from spoiling import Cut, cut_at
from tiny import save_tiny_model, slow

import snugtune
from snugtune.data.schedule import Schedule
from snugtune.trainer import checkpoints

# Two epochs of five steps, with every source of randomness on.
JOB = {"epochs": 2, "batch_size": 8, "lr": 0.01, "eval": False, "set": {"dtype": "fp32"}}


def codes(result):
    return [finding.code for finding in result.findings]


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_dropout": 0.1},
        {"method": "full", "set": {"dtype": "fp32", "storage": "bf16"}},
        {"method": "galore", "rank": 4, "optimizer": "adafactor"},
        slow({"method": "full", "optimizer": "adamw8bit", "set": {"dtype": "fp32", "path": "stock"}}),
        slow({"set": {"dtype": "fp16"}, "eval": True, "eval_every": 2}),
    ],
)
def test_a_run_cut_in_its_second_epoch_resumes_bit_for_bit(tiny_model, pairs_file, tmp_path, settings):
    given, job = (tiny_model("flan-t5"), pairs_file), JOB | settings
    whole = snugtune.train(*given, out=tmp_path / "whole", **job)
    cut_at(8, *given, out=tmp_path / "run", save_every=2, keep_checkpoints=2, **job)
    assert sorted(path.name[-1] for path in (tmp_path / "run/checkpoints").glob("step-*")) == ["4", "6"]
    events = []
    resumed = snugtune.train(tmp_path / "run", resume=True, on_event=events.append)
    assert [event.step for event in events if event.kind == "step"] == [7, 8, 9, 10]
    assert (resumed.losses, resumed.tokens) == (whole.losses, whole.tokens)
    assert weights_of(tmp_path / "run") == weights_of(tmp_path / "whole")
    assert snugtune.train(tmp_path / "run", resume=True) == resumed


def test_a_damaged_checkpoint_gives_way_to_the_one_before_under_another_setup(
    tiny_model, pairs_file, tmp_path
):
    given, job, run = (tiny_model("llama"), pairs_file), JOB | {"dropout": 0}, tmp_path / "run"
    whole = snugtune.train(*given, out=tmp_path / "whole", **job)
    cut_at(8, *given, out=run, save_every=2, **job)
    *_, earlier, latest = sorted((run / "checkpoints").glob("step-*/tensors-*"))
    latest.write_bytes(latest.read_bytes()[:-1] + b"!")
    earlier.unlink()
    with (run / "events.jsonl").open("a") as log:
        log.write('{"kind": "st')
    lean = {"micro_batch_tokens": 1, "checkpointed_layers": 3}
    resumed = snugtune.train(*given, out=run, resume=True, **job | {"set": lean})
    assert codes(resumed).count("damaged-checkpoint") == 2 and resumed.plan.setup.checkpointed_layers == 3
    assert resumed.losses[:2] == whole.losses[:2] and resumed.losses == pytest.approx(whole.losses, rel=1e-4)
    assert all(json.loads(line) for line in (run / "events.jsonl").read_text().splitlines())


def test_a_changed_job_or_file_and_a_second_run_are_refused(tiny_model, pairs_file, tmp_path):
    given, run, refusals = (tiny_model("llama"), pairs_file), tmp_path / "run", []

    def intrude(event):
        if event.kind == "step" and event.step == 3:
            with pytest.raises(snugtune.InputError, match="Another run is using") as refusal:
                snugtune.train(*given, out=run, resume=True, **JOB)
            refusals.append(refusal)
            raise Cut

    with pytest.raises(Cut):
        snugtune.train(*given, out=run, save_every=1, on_event=intrude, **JOB)
    before = {path: path.read_bytes() for path in run.rglob("*.*")}
    with pytest.raises(snugtune.InputError, match="Add --resume"):
        snugtune.train(*given, out=run, **JOB)
    with pytest.raises(snugtune.InputError, match=r"--lr was 0\.01 and is now 0\.02"):
        snugtune.train(run, resume=True, lr=0.02)
    with pytest.raises(snugtune.InputError, match="cannot go on with adafactor"):
        snugtune.train(run, resume=True, set={"optimizer": "adafactor"})
    text = pairs_file.read_text()
    for changed, said in (
        (text.replace("Count", "Mount", 1), "the text or its order"),
        (text.partition("\n")[2], "examples 40 then and 39 now"),
    ):
        pairs_file.write_text(changed)
        with pytest.raises(snugtune.InputError, match=said):
            snugtune.train(*given, out=run, resume=True, **JOB)
    assert refusals and {path: path.read_bytes() for path in run.rglob("*.*")} == before


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(tiny_model, pairs_file, tmp_path, monkeypatch):
    def save_file(tensors, path, real=checkpoints.save_file):
        real(tensors, path)
        if "0000000002" not in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoints, "save_file", save_file)
    result = snugtune.train(
        tiny_model("llama"), pairs_file, out=tmp_path, save_every=2, keep_checkpoints=1, **JOB
    )
    assert "checkpoint-failed" in codes(result) and result.steps == 10
    assert checkpoints.Checkpoints(tmp_path).latest(pytest.fail) == "step-0000000002"


def test_a_loss_that_is_not_finite_stops_with_its_cause_and_the_last_good_state(
    tiny_model, pairs_file, tmp_path
):
    with pytest.raises(
        snugtune.SnugtuneError, match=r"(?s)not finite at step.*The state of step.*Lower --lr"
    ):
        snugtune.train(tiny_model("llama"), pairs_file, out=tmp_path, **JOB | {"lr": 1e30})
    store = checkpoints.Checkpoints(tmp_path)
    assert all(tensor.isfinite().all() for _, tensor in store.tensors(store.latest(pytest.fail)))
    assert not list(tmp_path.glob("model*"))


def test_the_best_model_is_kept_and_patience_stops_the_run(tiny_model, pairs_file, tmp_path):
    # What training learns about these is wrong, once it has learned the letters.
    other = [{"prompt": f"Count from {n}.", "completion": f"{n}?!"} for n in range(8)]
    given, job = (
        (tiny_model("llama"), pairs_file),
        JOB | {"eval": True, "eval_data": other, "eval_every": 3, "epochs": 12},
    )
    events = []
    result = snugtune.train(*given, out=tmp_path / "run", patience=2, on_event=events.append, **job)
    curve = {event.step: event.loss for event in events if event.kind == "held_out"}
    assert {"stopped-early", "kept-best"} <= set(codes(result))
    assert result.steps == max(curve) == min(curve, key=curve.get) + 6 < result.plan.steps
    assert result.eval.tuned.loss == pytest.approx(min(curve.values()), rel=1e-4)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_sigterm_saves_and_stops_and_a_kill_loses_nothing(tiny_model, pairs_file, tmp_path):
    given, run = (tiny_model("flan-t5"), pairs_file), tmp_path / "run"
    whole = snugtune.train(*given, out=tmp_path / "whole", **JOB | {"epochs": 12})
    with started("train", tmp_path / "whole/job.yaml", "--out", run) as process:
        wait_for_step(process, run, 3)
        process.terminate()
        errors = process.communicate()[1]
    (saved,) = (run / "checkpoints").iterdir()
    assert process.returncode == 128 + signal.SIGTERM and f"Stopped at step {int(saved.name[5:])}." in errors
    with started("train", run, "--resume", "--save-every", 1) as process:
        wait_for_step(process, run, 30)
        while not list((run / "checkpoints").glob("*.partial")):
            assert process.poll() is None
    snugtune.train(run, resume=True, save_every=1000)
    assert (
        weights_of(run) == weights_of(tmp_path / "whole") and tuple(summary_of(run)["losses"]) == whole.losses
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces an address-space limit")
@pytest.mark.slow
def test_a_real_allocation_failure_in_mid_run_is_survived_with_the_same_losses(tmp_path):
    # Deep enough that half of its activations dwarf the address space that glibc keeps after a failure.
    model = save_tiny_model("llama", tmp_path / "model", intermediate_size=8192, num_hidden_layers=8)
    # The third step is by far the largest.
    long_rows = list(Schedule(examples=12, batch_size=3, steps=4, seed=0))[2]
    rows = [{"text": f"{n:02} " * (200 if n in long_rows else 10)} for n in range(12)]
    job = {"max_steps": 4, "batch_size": 3, "dropout": 0, "eval": False, "set": {"dtype": "fp32"}}
    script = """
import json, resource, sys, psutil, snugtune

def squeeze(event):
    if event.kind == "step" and event.step == 2:
        limit = psutil.Process().memory_info().vms + int(sys.argv[2])
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))

print(snugtune.train(**json.loads(sys.argv[1]), on_event=squeeze).model_dump_json())
"""
    whole = snugtune.train(model, rows, out=tmp_path / "whole", **job)
    options = json.dumps({"model": model, "data": rows, "out": str(tmp_path / "run"), **job})
    taken = str(whole.plan.memory["activations"] // 2)
    done = subprocess.run(
        [sys.executable, "-c", script, options, taken], capture_output=True, text=True, timeout=150
    )
    assert done.returncode == 0, done.stderr
    squeezed = snugtune.TrainResult.model_validate_json(done.stdout)
    assert (
        "out-of-memory" in codes(squeezed) and squeezed.plan.peak_tensor_bytes < whole.plan.peak_tensor_bytes
    )
    assert squeezed.losses == pytest.approx(whole.losses, rel=1e-5)
