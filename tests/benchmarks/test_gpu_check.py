"""The command that checks a GPU, run where there is none."""

import getpass
import os
import platform
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"


def gpu_check(*flags, **variables):
    command, env = [sys.executable, BENCHMARKS / "gpu_check.py", *flags], os.environ | variables
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=1200)


def test_a_report_names_no_folder_user_host_or_card(monkeypatch):
    anonymous = runpy.run_path(str(BENCHMARKS / "bug_report.py"))["anonymous"]
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "rig7.example.org")
    monkeypatch.setattr(Path, "home", lambda: Path("/users/ada"))
    text = r"/users/ada/tmp/x/run \\Users\\Ada\\y pytest-of-ada rig7:12 adapter GPU-" + "0" * 36
    assert anonymous(text, Path("/users/ada/tmp/x")) == (
        r"<scratch>/run <home>\\y pytest-of-<user> <host>:12 adapter GPU-<id>"
    )


@pytest.mark.slow
def test_with_no_card_it_says_so():
    done = gpu_check(CUDA_VISIBLE_DEVICES="-1")
    assert (done.returncode, done.stdout) == (1, "")
    assert "There is no CUDA GPU" in done.stderr and "--cpu" in done.stderr


@pytest.mark.slow
def test_on_a_cpu_it_measures_skips_and_goes_on_past_a_failure(tmp_path):
    (tmp_path / "bitsandbytes.py").write_text("raise RuntimeError(f'Broken in {__file__}')")
    cases = [f"--only={name}" for name in ("nf4", "streamed", "disk")]
    home = {"HOME": str(tmp_path), "USERPROFILE": str(tmp_path)}
    done = gpu_check("--cpu", "--model=llama", *cases, PYTHONPATH=str(tmp_path), **home)
    rows = [line.strip("|").split("|") for line in done.stdout.splitlines() if line.startswith("| ")]
    cells = {name.strip(): [cell.strip() for cell in rest] for name, *rest in rows}
    assert done.returncode == 1, done.stderr
    assert (cells["nf4"][0], cells["streamed"][0]) == ("**failed**", "skipped: needs a GPU")
    setup, predicted, measured, *_ = cells["disk"]
    assert "2 streamed" in setup and float(measured) == pytest.approx(float(predicted), rel=0.5)
    assert "Broken in <home>" in done.stdout and str(tmp_path) not in done.stdout
