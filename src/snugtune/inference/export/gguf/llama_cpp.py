"""Finding llama.cpp's converter and programs, and running them."""

import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import psutil

from snugtune.inference.export.gguf.fetching import INSTALL_PROGRAMS, fetched_converter, fetched_programs
from snugtune.spec.errors import InputError
from snugtune.spec.results import Emit

CONVERTER = "convert_hf_to_gguf.py"
_BUILD_FOLDERS = ("build/bin", "build/bin/Release", "bin", ".")
_SECONDS_BETWEEN_SAMPLES = 0.02


class LlamaCpp:
    """A user's own folder has the last word. Otherwise programs on PATH are taken, and the rest is fetched."""

    def __init__(self, folder: str | None, emit: Emit) -> None:
        self._folder, self._emit = Path(folder).expanduser().absolute() if folder else None, emit
        # Of this process and the one that it ran, together.
        self.peak_bytes = 0

    @cached_property
    def checkout(self) -> Path:
        if self._folder is None:
            return fetched_converter(self._emit)
        if not (self._folder / CONVERTER).is_file():
            raise InputError(
                f"--llama-cpp {self._folder} is not a checkout of llama.cpp: it has no {CONVERTER}.",
                "Name the folder that holds that file, or leave the flag out to have llama.cpp fetched.",
            )
        return self._folder

    def program(self, name: str) -> str:
        places = [str(self._folder / each) for each in _BUILD_FOLDERS] if self._folder else []
        if found := (places and shutil.which(name, path=os.pathsep.join(places))) or shutil.which(name):
            return str(Path(found).absolute())
        if self._folder:
            raise InputError(
                f"llama.cpp's program {name} is neither built in {self._folder} nor on PATH.",
                f"In that folder, run: cmake -B build && cmake --build build --config Release --target {name}",
            )
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise InputError(f"llama.cpp's program {name} is not on PATH.", INSTALL_PROGRAMS)
        return str(fetched_programs(self._emit) / name)

    def converter_knows(self, name: str) -> bool:
        """An architecture or a flag. Its text is searched, since starting it takes seconds."""
        files = [self.checkout / CONVERTER, *self.checkout.glob("conversion/*.py")]
        return any(f'"{name}"' in file.read_text(encoding="utf-8") for file in files)

    @contextmanager
    def started(
        self, command: Sequence[object], log: Path, output: Path | None = None, **variables: str
    ) -> Iterator[subprocess.Popen[bytes]]:
        """It runs in the log's folder, and ends with the block. What it prints goes to `output`, or else the log."""
        # These would act as flags, or make the converter import another version of its library.
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith(("LLAMA_", "NO_LOCAL_GGUF"))
        }
        with log.open("wb") as errors, (output or log).open("ab") as written:
            try:
                process = subprocess.Popen(
                    list(map(str, command)),
                    stdin=subprocess.DEVNULL,
                    stdout=written if output else errors,
                    stderr=errors,
                    cwd=log.parent,
                    env=inherited | variables,
                )
            except OSError as error:
                raise InputError(
                    f"{command[0]} cannot be run: {error.strerror}.", INSTALL_PROGRAMS
                ) from error
            try:
                yield process
            finally:
                process.kill()
                process.wait()

    def run(self, command: Sequence[object], log: Path, output: Path | None = None) -> bool:
        """True if it succeeded."""
        with self.started(command, log, output) as process:
            while process.poll() is None:
                self.sample(process)
                time.sleep(_SECONDS_BETWEEN_SAMPLES)
            return process.returncode == 0

    def sample(self, process: subprocess.Popen[bytes]) -> None:
        with suppress(psutil.Error):
            together = psutil.Process().memory_info().rss + psutil.Process(process.pid).memory_info().rss
            self.peak_bytes = max(self.peak_bytes, together)


def complaint(log: Path) -> str:
    """The line of a failed program's log that tells most: a traceback's last, or else the first error."""
    lines = [line.strip() for line in log.read_text("utf-8", "replace").splitlines() if line.strip()]
    if "Traceback (most recent call last):" in lines:
        return lines[-1][:400]
    errors = (line for line in lines if re.search("error|failed|assert", line, re.IGNORECASE))
    return " ".join(next(errors, lines[-1] if lines else "it ended with no message").split())[:400]
