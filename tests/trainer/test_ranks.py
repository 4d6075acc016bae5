"""Whole runs on two processes, and how they end when something goes wrong."""

import json
import os
import signal
import sys

import psutil
import pytest
import torch
from processes import ranks_of, started, wait_for_step
from safetensors.torch import load_file

import snugtune
from snugtune.trainer.ranks.watchdog import Vigil

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed needs Linux")

JOB = {"max_steps": 40, "batch_size": 5, "dropout": 0, "eval_every": 10, "method": "full", "lr": 1e-3}


@pytest.mark.slow
def test_a_run_survives_a_killed_rank_and_ctrl_c_and_ends_on_another_engine(tiny_model, pairs_file, tmp_path):
    model, run = tiny_model("t5"), tmp_path / "run"
    alone = snugtune.train(model, pairs_file, out=tmp_path / "alone", set={"dtype": "fp32"}, **JOB)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in JOB.items()]
    arguments = (
        "train",
        model,
        pairs_file,
        "--out",
        run,
        *flags,
        "--set",
        "dtype=fp32",
        "--processes",
        2,
        "--resume",
    )

    with started(*arguments, "--engine", "fsdp", "--save-every", 4) as process:
        wait_for_step(process, run, 6)
        ranks = ranks_of(process)
        assert {
            each.laddr.ip for one in (*ranks, psutil.Process(process.pid)) for each in one.net_connections()
        } <= {"127.0.0.1", "::ffff:127.0.0.1"}
        ranks[1].kill()
        assert "Rank 1 was killed by SIGKILL" in process.communicate()[1]
    assert process.returncode == 1 and not any(rank.is_running() for rank in ranks)

    with started(*arguments, "--engine", "ddp") as process:
        wait_for_step(process, run, 20)
        ranks = ranks_of(process)
        process.send_signal(signal.SIGINT)
        errors = process.communicate()[1]
    assert process.returncode == 130 and "Stopped at step" in errors and "Traceback" not in errors
    assert not any(rank.is_running() for rank in ranks)

    handler, events = signal.getsignal(signal.SIGTERM), []
    pins = {"zero_stage": 3, "offload_optimizer": True}
    result = snugtune.train(
        run, resume=True, engine="deepspeed", processes=2, set=pins, on_event=events.append
    )
    assert signal.getsignal(signal.SIGTERM) is handler and not psutil.Process(os.getpid()).children()
    assert next(event.step for event in events if event.kind == "step") > 20
    assert result.losses == pytest.approx(alone.losses, rel=1e-3) and result.tokens == alone.tokens
    assert json.loads((run / "deepspeed.json").read_text())["zero_optimization"]["stage"] == 3
    saved, expected = (load_file(folder / "model/model.safetensors") for folder in (run, tmp_path / "alone"))
    torch.testing.assert_close(saved, expected, atol=1e-3, rtol=0)


def test_a_silent_rank_and_a_stalled_one_are_named_and_a_slow_start_is_not():
    def first_fault(report, patience):
        vigil = Vigil(2)
        return next(
            ((beat, fault) for beat in range(200) if (fault := vigil.hear(report(beat), patience))), None
        )

    assert first_fault(lambda beat: [f"{beat} {beat} a", f"{beat} {beat // 50} b"], 60) is None
    assert first_fault(lambda beat: [f"{beat} 0 a", f"{beat} 0 b"], 3600) is None
    beat, fault = first_fault(lambda beat: [f"{beat} 9 a", f"{min(beat, 5)} 9 b"], 3600)
    assert beat == 35 and "Rank 1 hangs or is gone" in fault
    beat, fault = first_fault(lambda beat: [f"{beat} 9 a", f"{beat} 8 loop.py, line 3"], 60)
    assert beat == 60 and "Rank 1 hangs in loop.py, line 3" in fault
