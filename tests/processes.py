"""The command in a process of its own, for tests that signal it or its ranks."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil


@contextmanager
def started(*arguments):
    command = [sys.executable, "-m", "snugtune", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_step(process, run, step):
    log = run / "events.jsonl"
    while not (log.exists() and f'"step":{step},' in log.read_text()):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def ranks_of(process):
    children = psutil.Process(process.pid).children()
    return sorted(
        (each for each in children if "RANK" in each.environ()), key=lambda each: each.environ()["RANK"]
    )


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def weights_of(run):
    (path,) = (run / "model").glob("*.safetensors")
    return path.read_bytes()
