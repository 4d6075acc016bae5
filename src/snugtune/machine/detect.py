"""The device at hand, and how much of it is free."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from snugtune.machine import host
from snugtune.machine.allocator import CUDA_CONTEXT_AT_START
from snugtune.machine.catalogue import within_limits
from snugtune.machine.segments import can_expand
from snugtune.monitor.system import operating_system
from snugtune.spec.findings import Finding
from snugtune.spec.hardware import Hardware
from snugtune.spec.machine import Machine
from snugtune.spec.units import format_size

if TYPE_CHECKING:
    from snugtune.monitor.gpus import Card

_INSTALL = "pip install --force-reinstall {} --index-url https://download.pytorch.org/whl/{}"
# Calibrating a card takes about this much of it.
_LEAST_USEFUL_BYTES = 600 * 2**20


def detect(machine: Machine) -> Hardware:
    ram = min(host.usable_ram_bytes(), machine.ram_bytes or 2**62)
    cpu = Hardware(
        name=host.processor_name(),
        kind="cpu",
        device="cpu",
        memory_bytes=ram,
        ram_bytes=ram,
        cores=host.usable_cores(),
        os=machine.os or operating_system(),
    )
    free = {f"cpu:{index}": ram for index in range(max(1, len(machine.memory_bytes)))}
    if torch.cuda.is_available():
        found, cards = _cuda(cpu)
        free = cards or free
    elif torch.backends.mps.is_available():
        found = _mps(cpu)
        free = {"mps": found.memory_bytes}
    elif shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        cause = "has no CUDA" if torch.version.cuda is None else f"needs one for CUDA {torch.version.cuda}"
        message = f"An NVIDIA driver is installed, but this build of torch {cause}, so the CPU is used."
        newest = max((card.capability for card in _cards() if card.capability), default=(8, 0))
        # cu126 asks the least of the driver, and has no code for Blackwell.
        command = _install_command(newest, "cu130" if newest >= (10, 0) else "cu126")
        found = _noting(cpu, "torch-lacks-cuda", message, f"Run: {command}")
    else:
        found = cpu
    limited = within_limits(found, free, machine)
    limits = machine.memory_bytes * (len(free) if len(machine.memory_bytes) == 1 else 1)
    if short := [size for size, limit in zip(free.values(), limits, strict=False) if size < limit]:
        message = f"Only {format_size(min(short))} is free, less than --memory, and the plan keeps to that."
        return _noting(limited, "less-memory-free", message, "Close other programs to free more.")
    return limited


def has_code_for(capability: tuple[int, int], built_for: list[str]) -> bool:
    """Machine code runs on later cards of its own generation, and PTX on any later card."""
    for name in built_for:
        kind, _, digits = name.rstrip("af").partition("_")
        if not digits.isdigit():
            return True  # ROCm names its targets otherwise.
        built = divmod(int(digits), 10)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return False


def has_flash_kernel(hardware: Hardware) -> bool:
    """Whether torch was built with it, which its Windows builds have long not been."""
    if hardware.device is None:
        return hardware.os != "windows"
    return torch.backends.cuda.is_flash_attention_available()


def why_no_compiler(hardware: Hardware, user: str = "torch.compile") -> str | None:
    """What `user` lacks: Triton on a card, and on any device a compiler with Python's headers."""
    if hardware.kind == "mps" or hardware.os == "windows":
        return f"{user} is not used on Windows or on Apple's GPU"
    if hardware.kind == "cuda" and (hardware.capability or 0) < 7.0:
        return f"{user} needs capability 7.0, and the {hardware.name} has {hardware.capability}"
    if hardware.device is None:
        return None
    if hardware.kind == "cuda" and importlib.util.find_spec("triton") is None:
        return f"{user} needs Triton"
    variable, usual = ("CC", "gcc") if hardware.kind == "cuda" else ("CXX", "g++")
    if not shutil.which(compiler := os.environ.get(variable, usual)):
        return f"{user} needs {compiler}"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return f"{user} needs Python's headers"
    return None


def _cuda(cpu: Hardware) -> tuple[Hardware, dict[str, int]]:
    """With each usable card's free memory."""
    # Until then torch counts the driver's cards, which under MIG are more than CUDA gives a process.
    torch.cuda.init()
    indices = range(torch.cuda.device_count())
    usable = [
        i for i in indices if has_code_for(torch.cuda.get_device_capability(i), torch.cuda.get_arch_list())
    ]
    if not usable:
        command = _install_command(torch.cuda.get_device_capability(0), "cu130")
        message = (
            f"This build of torch has no code for the {torch.cuda.get_device_name(0)}, so the CPU is used."
        )
        return _noting(cpu, "torch-lacks-card", message, f"Run: {command}"), {}
    free = {index: size for index in usable if (size := _free_bytes(index, cpu)) > _LEAST_USEFUL_BYTES}
    if not (usable := list(free)):
        message = "Every GPU is full or locked by another program, so the CPU is used."
        return _noting(cpu, "gpu-busy", message, "`nvidia-smi` lists the programs that hold them."), {}
    best = max(usable, key=free.__getitem__)
    capability = torch.cuda.get_device_capability(best)
    # Every process runs the same kernels, so a card that lacks the roomiest one's is left out.
    usable = [
        index
        for index in usable
        if _generation(torch.cuda.get_device_capability(index)) >= _generation(capability)
    ]
    major, minor = min(map(torch.cuda.get_device_capability, usable))
    changes = {
        "name": torch.cuda.get_device_name(best),
        "kind": "cuda",
        "device": f"cuda:{best}",
        "capability": major + minor / 10,
        "expandable_segments": can_expand(cpu.os, f"cuda:{best}"),
    }
    # Asking has made this process's context, which a plan counts, so that much is ours as well.
    return cpu.model_copy(update=changes), {
        f"cuda:{index}": free[index] + CUDA_CONTEXT_AT_START for index in usable
    }


def _generation(capability: tuple[int, int]) -> int:
    """Fast fp16 came with 7, and bf16 and flash attention with 8."""
    return min(capability[0], 8)


def _install_command(capability: tuple[int, int], build: str) -> str:
    return _INSTALL.format(*(('"torch<2.15"', "cu126") if capability < (7, 5) else ("torch", build)))


def _free_bytes(index: int, cpu: Hardware) -> int:
    try:
        free = torch.cuda.mem_get_info(index)[0]
    except RuntimeError:
        # Asking needs a context, which a full or exclusive card refuses.
        return 0
    if cpu.os in ("windows", "wsl"):
        # There CUDA may count as free what Windows could page out of other programs.
        uuid = f"GPU-{torch.cuda.get_device_properties(index).uuid}"
        told = [card.free_bytes for card in _cards() if card.uuid == uuid and card.free_bytes is not None]
        free = min([free, *told])
    return free + torch.cuda.memory_reserved(index)


def _cards() -> list["Card"]:
    # Imported late, since most runs on a CPU never need NVML.
    from snugtune.monitor.gpus import installed_cards

    return installed_cards()


def _mps(cpu: Hardware) -> Hardware:
    memory = min(cpu.memory_bytes, torch.mps.recommended_max_memory())
    found = cpu.model_copy(
        update={"name": "Apple GPU", "kind": "mps", "device": "mps", "memory_bytes": memory}
    )
    message = "Apple's MPS runs the portable kernels, and snugtune has never been tested on it."
    return _noting(found, "mps-untested", message, "Compare the first losses with a run on another machine.")


def _noting(hardware: Hardware, code: str, message: str, fix: str) -> Hardware:
    finding = Finding(code=code, severity="warning", message=message, fix=fix)
    return hardware.model_copy(update={"findings": (*hardware.findings, finding)})
