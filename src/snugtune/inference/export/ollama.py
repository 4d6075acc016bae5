"""Creating a model in the user's Ollama, through its own command."""

import re
import shutil
import subprocess
from pathlib import Path

from snugtune.inference.export.commands import shell_line
from snugtune.spec.errors import InputError, SnugtuneError
from snugtune.spec.findings import Finding

_PART = r"\w[\w.-]{0,79}"
_NAME = re.compile(rf"(?:[\w.:-]+/)?(?:\w[\w-]{{0,79}}/)?{_PART}(?::{_PART})?", re.ASCII)
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def require_new_name(name: str) -> None:
    if name.startswith("-") or not _NAME.fullmatch(name):
        raise InputError(
            f"--ollama {name!r} is no name for Ollama.", "Give one like my-model or my-model:q4."
        )
    if shutil.which("ollama") and _ollama("show", name).returncode == 0:
        raise InputError(
            f"Ollama already has a model {name}.", f"Give another name, or run: ollama rm {name}"
        )


def create(name: str, modelfile: Path) -> Finding | None:
    """A finding if Ollama is not there. It would replace a model of that name without asking."""
    command = shell_line("ollama", "create", name, "-f", modelfile)
    is_installed = bool(shutil.which("ollama"))
    if not is_installed or _ollama("list").returncode:
        state, step = (
            ("running", "Start it with `ollama serve`") if is_installed else ("installed", "Install it")
        )
        message = f"Ollama is not {state}, so {modelfile} was written but the model {name} was not created."
        fix = f"{step}, and run: {command}"
        return Finding(code="ollama-absent", severity="warning", message=message, fix=fix)
    # Ollama may have been started since the name was checked.
    if _ollama("show", name).returncode == 0:
        raise SnugtuneError(
            f"The GGUF and {modelfile} were written, but Ollama already has a model {name}.",
            f"To replace it, run: {command}",
        )
    if (done := _ollama("create", name, "-f", str(modelfile.absolute()))).returncode:
        reason = _TERMINAL_CODES.sub("", done.stderr).strip().rpartition("\n")[2]
        raise SnugtuneError(
            f"The GGUF and {modelfile} were written, but Ollama refuses them: {reason[-300:]}",
            f"Update Ollama, and run: {command}",
        )
    return None


def check_renderer(name: str) -> list[Finding]:
    """For some architectures, Ollama gives a new model a renderer, which takes the place of its template."""
    found = re.search(r"^RENDERER (\S+)$", _ollama("show", name, "--modelfile").stdout, re.MULTILINE)
    if found is None:
        return []
    message = (
        f"Ollama writes {name}'s prompts with its own renderer {found[1]}, and not with the run's template."
    )
    fix = "If the run's template is not the publisher's usual one, serve the GGUF with llama-server."
    return [Finding(code="ollama-prompts-differ", severity="warning", message=message, fix=fix)]


def _ollama(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        ["ollama", *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
