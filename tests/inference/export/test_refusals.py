"""What stops a GGUF export says why, and leaves nothing behind. None of it needs llama.cpp."""

import errno
import os
import shutil

import pytest

from snugtune.inference.export import files
from snugtune.inference.export.gguf import fetching


@pytest.fixture
def refused(command, trained, tmp_path, monkeypatch):
    """Exports with no programs on PATH, and gives the message."""
    run = trained("llama").out
    monkeypatch.setenv("PATH", str(tmp_path / "nowhere"))

    def export(*flags, out="model.gguf", exit_code=2):
        code, output, errors = command("export", run, "--out", tmp_path / "out" / out, *flags)
        assert (code, output) == (exit_code, "") and not (tmp_path / "out").exists()
        return " ".join(errors.split())

    return export


@pytest.fixture
def unbuilt(tmp_path):
    """A checkout whose converter claims Llama, and then dies."""
    (folder := tmp_path / "llama.cpp").mkdir()
    (folder / "convert_hf_to_gguf.py").write_text('raise ValueError("LlamaForCausalLM")')
    return folder


@pytest.mark.parametrize(
    ("flags", "out", "advice"),
    [
        (["--quant", "q4"], "model.gguf", "q4_k_m"),
        (["--quant", "q8_0"], "folder", "ends in .gguf"),
        (["--ollama", "mine"], "folder", "ends in .gguf"),
        (["--ollama", "my model"], "model.gguf", "no name for Ollama"),
        (["--public"], "folder", "--push USER/NAME"),
        (["--adapter-only", "--quant", "q4_k_m"], "model.gguf", "q8_0"),
        (["--adapter-only", "--ollama", "mine"], "model.gguf", "whole model"),
        (["--llama-cpp", "missing"], "model.gguf", "has no convert_hf_to_gguf.py"),
    ],
)
def test_bad_flags(refused, flags, out, advice):
    assert advice in refused(*flags, out=out)


def test_a_missing_program_is_named_with_the_command_that_gets_it(refused, unbuilt, monkeypatch):
    assert "--target llama-server" in refused("--llama-cpp", unbuilt)
    assert "--target llama-quantize" in refused("--llama-cpp", unbuilt, "--quant", "q8_0", "--prompts", 0)
    monkeypatch.setattr("snugtune.inference.export.gguf.llama_cpp.fetched_converter", lambda _: unbuilt)
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert "brew install llama.cpp" in refused()


def test_a_converter_that_fails_is_quoted(refused, unbuilt):
    assert "refuses this model: ValueError: LlamaForCausalLM" in refused(
        "--llama-cpp", unbuilt, "--prompts", 0
    )


def test_a_source_package_with_another_hash_is_not_unpacked(refused, tmp_path, monkeypatch):
    (index := tmp_path / "index").mkdir()
    name, version = fetching.PINS["converter"]["requirement"].replace("-", "_").split("==")
    (index / f"{name}-{version}.tar.gz").write_bytes(b"something else")
    for key, value in {
        "PIP_NO_INDEX": 1,
        "PIP_FIND_LINKS": index,
        "SNUGTUNE_CACHE": tmp_path / "cache",
    }.items():
        monkeypatch.setenv(key, str(value))
    assert "DO NOT MATCH THE HASHES" in refused()
    assert not list((tmp_path / "cache").glob("llama.cpp/*/"))


def test_too_little_disk_or_memory_is_found_first_and_a_disk_that_fills_leaves_nothing(
    refused, unbuilt, monkeypatch
):
    def fill(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    flags, usage = ["--llama-cpp", unbuilt, "--prompts", 0], shutil.disk_usage(unbuilt)
    assert "Converting to GGUF needs" in refused(*flags, "--memory", "600MiB", exit_code=3)
    monkeypatch.setattr(files, "write_safetensors", fill)
    assert "No space left" in refused(*flags)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    assert "is free" in refused(*flags)


def test_no_file_is_replaced_and_a_killed_exports_draft_is_cleared(command, trained, unbuilt, tmp_path):
    folder = tmp_path / "out"
    (folder / ".new.gguf.snugtune.export" / "files").mkdir(parents=True)
    (folder / "old.gguf").write_text("mine")
    for name, message in ("old.gguf", "already exists"), ("new.gguf", "converter"):
        flags = "--out", folder / name, "--llama-cpp", unbuilt, "--prompts", 0
        assert message in command("export", trained("llama").out, *flags)[2]
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [("old.gguf", "mine")]
