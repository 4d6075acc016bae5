"""Each kind of bad input gets exit code 2, a message with its fix, and leaves nothing behind."""

import http.server
import json
import os
import shutil
import socket
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugtune.spec.errors import InputError
from snugtune.spec.request import Request
from snugtune.spec.units import parse_size


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--ranks 3", "No such option"),
        ("--rank 0", "--rank: Input should be greater than or equal to 1, not 0"),
        ("--lr nan", "--lr: Input should be a finite number"),
        ("--method qlora", "'lora', 'full' or 'galore'"),
        ("--targets q_proj,query", "Its linear layers are: q_proj, k_proj"),
        ("--method full --rank 8", "--rank has no meaning"),
        ("--memory 7", "has no unit. Write 7GB"),
        ("--set dtyp=fp32", "Did you mean dtype?"),
        ("--set dtype=fp8", "'fp32', 'bf16' or 'fp16'"),
        ("--set dtype", "KEY=VALUE"),
        ("--set dtype=fp32 --set dtype=bf16", "both fp32 and bf16"),
        ("--quantize none --set quantize=nf4", "contradict"),
        ("--set checkpointed_layers=4", "more than the model's 3 layers"),
        ("--method full --quantize nf4", "quantized weights cannot be trained"),
        ("--set path=stock --set streamed_layers=2", "needs the fast path"),
        ("--method full --max-grad-norm 1 --set update_in_backward=true", "cannot clip"),
        ("--eval-data missing.jsonl", "missing.jsonl"),
    ],
)
def test_bad_options(command, tiny_model, pairs_file, tmp_path, flags, said):
    code, output, errors = command(
        "train", tiny_model("llama"), pairs_file, "--out", tmp_path / "run", *flags.split()
    )
    assert (code, output) == (2, "")
    assert said in errors
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (None, "has no config.json"),
        ("{", "cannot be read"),
        ('{"model_type": "bert"}', "does not write text"),
        ('{"model_type": "novel", "auto_map": {}}', "never runs"),
        ('{"model_type": "novel"}', "upgrade transformers"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "is not valid"),
        ('{"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}', "quantized with gptq"),
    ],
)
def test_bad_models(command, tmp_path, config, said):
    if config:
        (tmp_path / "config.json").write_text(config)
    code, _, errors = command("plan", tmp_path, "--gpu", "T4")
    assert code == 2 and said in errors


def test_a_model_without_weights_leaves_no_run(command, tiny_model, pairs_file, tmp_path):
    model = shutil.copytree(
        tiny_model("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    code, _, errors = command("train", model, pairs_file, "--out", tmp_path / "run")
    assert code == 2 and "has no weights" in errors
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("taken", ["job.yaml", "model"])
def test_nothing_in_out_is_overwritten(command, tiny_model, pairs_file, tmp_path, taken):
    (tmp_path / taken).write_text("mine")
    code, _, errors = command("train", tiny_model("llama"), pairs_file, "--out", tmp_path)
    assert code == 2 and "already holds" in errors
    assert (tmp_path / taken).read_text() == "mine"


def test_too_little_disk_is_found_first(command, tiny_model, pairs_file, tmp_path, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=2**20)
    )
    code, _, errors = command("train", tiny_model("llama"), pairs_file, "--out", tmp_path / "run")
    assert code == 2 and "where 1 MiB is free" in errors and "Loading" not in errors


def test_too_little_memory_is_exit_code_3(command, tiny_model, pairs_file, tmp_path):
    code, _, errors = command(
        "train", tiny_model("llama"), pairs_file, "--out", tmp_path / "run", "--memory", "50MB"
    )
    assert code == 3 and "Nothing fits" in errors and "--memory" in errors
    assert not (tmp_path / "run").exists()


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        is_gated = "gated" in self.path
        self.send_response(403 if is_gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if is_gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_unknown_gated_and_unreachable_models(tmp_path):
    script = """
import json, os, sys
from huggingface_hub import constants
from snugtune.spec.hub import fetch
for name in sys.argv[1:]:
    try:
        fetch(name, "config.json")
    except Exception as error:
        print(json.dumps([error.exit_code, str(error)]))
"""

    def messages(port, *names):
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{port}",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "*",
        }
        done = subprocess.run(
            [sys.executable, "-c", script, *names], env=environment, capture_output=True, check=True
        )
        found = [json.loads(line) for line in done.stdout.splitlines()]
        assert [code for code, _ in found] == [2] * len(names)
        return [message for _, message in found]

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        gated, unknown, path = messages(
            server.server_port, "someone/gated", "someone/unknown", "./no/such/folder"
        )
        server.shutdown()
    assert "is gated" in gated and "hf auth login" in gated
    assert "was not found" in unknown
    assert "neither a folder nor a hub name" in path
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        assert "cannot be reached" in messages(not_listening.getsockname()[1], "someone/model")[0]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("model: m\nlearning_rate: 1", "no such setting: learning_rate in"),
        ("model: m\nprompt: {question}", "must be in quotes"),
        ("model: m\n  data: [", "line 2"),
        ("- model", "not a job file"),
        ("data: d", "There is no model in"),
        ("model: &a m\ndata: *a", "aliases"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("format_version: 99\nmodel: m", "Upgrade snugtune"),
        pytest.param("#" * 300_000, "too large", id="huge"),
        pytest.param("[" * 100_000, "nested", id="deep"),
    ],
)
def test_bad_job_files(tmp_path, text, said):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=said):
        Request.of(tmp_path / "job.yaml", {})


def test_flags_override_a_job_file_whose_paths_are_its_own(tmp_path):
    (tmp_path / "rows.jsonl").touch()
    (tmp_path / "job.yaml").write_text(
        "model: m\ndata: rows.jsonl\nlr: 1e-4\nmax-steps: 9\nset: {dtype: fp32, loss_chunk: 8}"
    )
    request = Request.of(tmp_path / "job.yaml", {"max_steps": 2, "lr": None, "set": {"loss_chunk": "4"}})
    assert (request.job.data, request.job.lr, request.job.max_steps) == (
        str(tmp_path / "rows.jsonl"),
        1e-4,
        2,
    )
    assert request.machine.set == {"dtype": "fp32", "loss_chunk": 4}


def test_a_flag_drops_the_job_files_settings_that_it_supersedes(tmp_path):
    (tmp_path / "job.yaml").write_text("model: m\nmax_steps: 9\nrank: 4\neval_data: held.jsonl")
    job = Request.of(tmp_path / "job.yaml", {"epochs": 2, "method": "full", "eval": False}).job
    assert (job.max_steps, job.rank, job.eval_data) == (None, None, None)
    assert Request.of(tmp_path / "job.yaml", {"method": "lora"}).job.rank == 4
    (tmp_path / "job.yaml").write_text(
        "model: m\nengine: deepspeed\nprocesses: 2\nset: {zero_stage: 3, loss_chunk: 8}"
    )
    machine = Request.of(tmp_path / "job.yaml", {"engine": "local"}).machine
    assert (machine.processes, machine.set) == (None, {"loss_chunk": 8})


@given(st.integers(1, 10**6), st.sampled_from([("GB", 10**9), ("gib", 2**30), (" MiB", 2**20), ("B", 1)]))
def test_sizes(number, unit):
    assert parse_size(f"{number}{unit[0]}") == number * unit[1]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("0179.,GiB-x "),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["dtype", "x"]), inner),
    max_leaves=4,
)


@given(st.sampled_from(["memory", "ram", "gpu", "set", "targets", "rank", "lr", "os", "prompt"]), values)
def test_any_option_is_taken_or_refused_by_name(key, value):
    try:
        request = Request.of("m", {key: value})
    except InputError as error:
        assert f"--{key}" in error.message
    else:
        assert all(size > 0 for size in request.machine.memory_bytes)
