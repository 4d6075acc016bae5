"""What a bug report needs to know of a machine, and what it must not tell of its owner."""

import getpass
import os
import platform
import re
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from snugtune.monitor.gpus import driver_version

_PACKAGES = ("snugtune", "transformers", "peft", "bitsandbytes", "deepspeed", "trl")
# They change how torch allocates, and so how near the prediction can be.
_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CUBLAS_WORKSPACE_CONFIG")


def machine_facts(hardware: dict[str, Any]) -> dict[str, str]:
    """`hardware` is what `snugtune hardware --json` prints."""
    device = f"{hardware['devices']} x {hardware['name']}, {hardware['memory_bytes'] / 2**30:.1f} GiB free"
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    facts = {
        "Device": device + (f", capability {hardware['capability']}" if hardware["capability"] else ""),
        "Driver": f"{driver_version() or 'none'}, with torch built for CUDA {torch.version.cuda or 'none'}",
        "Host": f"{hardware['cores']} cores, {hardware['ram_bytes'] / 2**30:.0f} GiB of RAM free",
        "System": f"{hardware['os']} {platform.release()}, {platform.machine()}",
        "Versions": ", ".join(versions),
    }
    return facts | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def anonymous(text: str, scratch: Path) -> str:
    """Without the folders, the user, the host and the cards' serial identifiers."""
    folders = {
        "<scratch>": scratch,
        "<env>": Path(sys.prefix),
        "<python>": Path(sys.base_prefix),
        "<clone>": Path(__file__).resolve().parents[1],
        "<home>": Path.home(),
    }
    # The longest first, since one may lie inside another.
    for label, folder in sorted(folders.items(), key=lambda item: -len(item[1].parts)):
        if len(folder.parts) > 1:
            # A Windows path is printed with either slash, and doubled inside a repr.
            pattern = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]", str(folder))))
            text = re.sub(pattern, label, text, flags=re.IGNORECASE)
    names = [(platform.node(), "<host>"), (platform.node().partition(".")[0], "<host>")]
    # A container's user may have no name.
    with suppress(KeyError, OSError):
        names.append((getpass.getuser(), "<user>"))
    for name, label in names:
        if name:
            text = re.sub(rf"(?<![a-z0-9<]){re.escape(name)}(?![a-z0-9])", label, text, flags=re.IGNORECASE)
    return re.sub(r"\b(GPU|MIG)-[0-9a-f-]{36}", r"\1-<id>", text)
