"""Naming and detecting machines, and the model of CUDA's allocator. Only the GPU's sensors are faked."""

import platform
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import snugtune
from snugtune.machine import host
from snugtune.machine.allocator import MIB, reserved_bytes
from snugtune.machine.catalogue import find_gpu, named_hardware
from snugtune.machine.detect import detect, has_code_for, has_flash_kernel
from snugtune.machine.segments import expanding
from snugtune.monitor import gpus
from snugtune.monitor.system import operating_system
from snugtune.spec.machine import Machine

GIB = 2**30


@pytest.mark.parametrize(
    ("text", "count", "name"),
    [
        ("8xV100-32GB", 8, "V100-32GB"),
        ("2 X p40", 2, "P40"),
        ("NVIDIA GeForce RTX 4060 Laptop GPU", 1, "RTX4060-Laptop"),
        ("4090", 1, "RTX4090"),
        ("h100", 1, "H100-SXM"),
    ],
)
def test_gpu_names(text, count, name):
    found = find_gpu(text)
    assert (found[0], found[1].name) == (count, name)


@pytest.mark.parametrize(
    ("text", "suggested"),
    [("A100", "A100-40GB or A100-80GB"), ("RTX4009", "RTX4090"), ("", "hardware --list")],
)
def test_a_near_miss_gets_suggestions(text, suggested):
    with pytest.raises(snugtune.InputError, match=suggested):
        find_gpu(text)


def test_users_extend_the_catalogue(tmp_path, monkeypatch):
    monkeypatch.setenv("SNUGTUNE_GPUS", str(path := tmp_path / "gpus.yaml"))
    path.write_text(
        "- {name: Mine, capability: 8.6, memory_mib: 6000, tflops: {fp32: 9, fp16: 18, bf16: 18}, gb_per_second: 200}"
    )
    assert find_gpu("mine")[1].memory_mib == 6000
    path.write_text("- {name: Mine}")
    with pytest.raises(snugtune.InputError, match=r"0\.capability"):
        find_gpu("T4")


def fake_cards(monkeypatch, capability, free_gib):
    sensors = {
        "is_available": lambda: True,
        "init": lambda: None,
        "get_device_properties": lambda index: SimpleNamespace(uuid=index),
        "device_count": lambda: len(free_gib),
        "get_device_capability": lambda _: capability,
        "get_device_name": lambda _: "Some Card",
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90", "compute_90"],
        "mem_get_info": lambda index: (free_gib[index] * GIB, 24 * GIB),
        "memory_reserved": lambda _: 0,
    }
    for name, sensor in sensors.items():
        monkeypatch.setattr(torch.cuda, name, sensor)


def test_the_card_with_most_free_memory_is_taken_and_only_that_much(monkeypatch):
    fake_cards(monkeypatch, (8, 6), [3, 10])
    found = detect(Machine())
    assert (found.device, found.capability) == ("cuda:1", 8.6) and 10 * GIB <= found.memory_bytes < 10.5 * GIB
    assert detect(Machine(memory="4GiB")).memory_bytes == 4 * GIB
    assert [each.code for each in detect(Machine(memory="20GiB")).findings] == ["less-memory-free"]


def test_a_torch_with_no_code_for_the_card_is_told_with_the_command(monkeypatch):
    fake_cards(monkeypatch, (6, 1), [22])
    found = detect(Machine())
    assert found.kind == "cpu" and "pip install" in found.findings[0].fix and "cu126" in found.findings[0].fix
    assert has_code_for((12, 0), ["compute_90"]) and has_code_for((6, 1), ["sm_60"])
    assert not has_code_for((12, 0), ["sm_90a"])


@pytest.mark.parametrize(("os", "device", "gib"), [("linux", "cuda:1", 10), ("windows", "cuda:0", 3)])
def test_on_windows_the_driver_is_asked_what_other_programs_hold(monkeypatch, os, device, gib):
    fake_cards(monkeypatch, (8, 6), [3, 10])
    cards = [gpus.Card("GPU-1", (8, 6), 2 * GIB), gpus.Card("GPU-0", (8, 6), None)]
    monkeypatch.setattr(gpus, "installed_cards", lambda: cards)
    found = detect(Machine(os=os))
    assert (found.device, found.memory_bytes // GIB) == (device, gib)


@pytest.mark.parametrize(
    ("capability", "ending"),
    [((6, 1), '2.15" .*cu126'), ((8, 9), "torch .*cu126"), ((12, 0), "cu130"), (None, "cu126")],
)
def test_a_torch_without_cuda_is_told_the_build_that_suits_the_card(monkeypatch, capability, ending):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "installed_cards", lambda: [gpus.Card("GPU-0", capability, GIB)])
    (finding,) = detect(Machine()).findings
    assert finding.code == "torch-lacks-cuda" and re.search(f"{ending}$", finding.fix)


def test_flash_attention_is_asked_of_the_build_and_not_assumed_on_windows(monkeypatch):
    linux, windows = (named_hardware("4090", Machine(os=os))[0] for os in ("linux", "windows"))
    assert has_flash_kernel(linux) and not has_flash_kernel(windows)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
    assert not has_flash_kernel(linux.model_copy(update={"device": "cuda:0"}))


def test_mps_is_marked_untested(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: GIB)
    found = detect(Machine())
    assert (found.kind, found.memory_bytes, found.findings[0].code) == ("mps", GIB, "mps-untested")


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/job/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": "3000",
            "sys/fs/cgroup/pod/memory.current": "1500",
            "sys/fs/cgroup/pod/memory.stat": "inactive_file 500",
            "sys/fs/cgroup/pod/job/cpu.max": "150000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "3000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_container_limits(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "resident_bytes", lambda: 100)
    assert (host.usable_ram_bytes(tmp_path), host.usable_cores(tmp_path)) == (2100, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="WSL is Linux")
def test_wsl_is_told_by_its_kernel(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "5.15.153.1-microsoft-standard-WSL2")
    assert operating_system() == "wsl"


def test_snugtune_imports_no_posix_module_of_its_own_accord():
    script = """
import pkgutil, sys, importlib, snugtune, torch, transformers, psutil
import peft, snugtune.api.training
for name in [name for name in sys.modules if name.startswith("snugtune.")]:
    del sys.modules[name]
sys.modules.update(dict.fromkeys(["resource", "fcntl", "pwd", "termios", "pty"]))
names = [each.name for each in pkgutil.walk_packages(snugtune.__path__, "snugtune.") if "__main__" not in each.name]
# These need Triton, and are imported only on a card that has it.
names = [name for name in names if ".kernels.programs." not in name]
print(len([importlib.import_module(name) for name in names]))
"""
    assert (
        int(
            subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split()[-1]
        )
        > 50
    )


@pytest.mark.parametrize(
    ("events", "reserved_mib"),
    [
        ([(0, 100), (1, 100)], 2),
        ([(0, 2 * MIB), (1, 5 * MIB)], 20),
        ([(0, 31 * MIB), (0, 0), (1, 40 * MIB)], 40),
        # A small tensor pins the large block that it was cut from.
        ([(0, 100 * MIB), (0, 0), (1, 10 * MIB), (2, 95 * MIB)], 196),
    ],
)
def test_the_allocator_model(events, reserved_mib):
    assert reserved_bytes(events, 0) == reserved_mib * MIB


def test_expandable_segments_lose_nothing_to_a_pinned_block():
    events = [(0, 100 * MIB), (0, 0), (1, 10 * MIB), (2, 95 * MIB), (3, 100)]
    assert reserved_bytes(events, 0, expands=True) == (120 + 2) * MIB


@given(st.lists(st.integers(1, 50 * MIB), min_size=1, max_size=30), st.randoms())
def test_freed_blocks_merge_and_serve_again(sizes, random):
    allocations = list(enumerate(sizes))
    frees = random.sample([(number, 0) for number, _ in allocations], len(sizes))
    once = reserved_bytes(allocations, 0)
    assert once >= sum(sizes)
    assert reserved_bytes([*allocations, *frees, (0, once + 20 * MIB)], 0) == once + 20 * MIB


@pytest.mark.gpu
@pytest.mark.parametrize("expands", [False, True])
def test_the_allocator_model_against_the_real_one(expands):
    if expands and not snugtune.hardware().expandable_segments:
        pytest.skip("this system has no expandable segments")
    torch.cuda.empty_cache()
    before, sizes = torch.cuda.memory_reserved(), [31 * MIB, 64 * MIB + 1, 500 * MIB]
    # Blocks belong to a stream, so a new one finds none that earlier tests left half used.
    with torch.cuda.stream(torch.cuda.Stream()), expanding(expands):
        held = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
    events = enumerate(each.nbytes for each in held)
    assert torch.cuda.memory_reserved() - before == reserved_bytes(events, 0, expands)
