"""The files that the user brings, sorted by what they hold. A file's name matters little."""

import json
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snugtune.data.reading.text_file import open_bytes
from snugtune.doctor.python.program import Code
from snugtune.doctor.reading.settings_text import read_entries
from snugtune.doctor.reading.shell import Launch, read_shell
from snugtune.doctor.reading.snippets import constants_first, salvage
from snugtune.doctor.values import Options, Passage
from snugtune.spec.encodings import encoding_of
from snugtune.spec.errors import InputError

WHAT_TO_GIVE = "Give a training script, a notebook, a trainer's config, a launch command or an error log."
# Logs and notebooks with their outputs are large. Code is not, and parsing it takes far more time and memory.
_MOST_BYTES, _MOST_CODE = 32 * 2**20, 2**19
_CODE_SUFFIXES = (".py", ".sh", ".json", ".yaml", ".yml")
_SHELL_CELL = re.compile(r"\s*%%(?:bash|sh|shell|script)\b")
_CONFIG_KEY = re.compile(r"(?:base_model|model_name_or_path|distributed_type|compute_environment)['\"]?:")


@dataclass
class Material:
    files: list[str] = field(default_factory=list)
    code: list[Code] = field(default_factory=list)
    # All that is not Python: logs, prose, shell lines and a notebook's outputs.
    text: list[Passage] = field(default_factory=list)
    launch: Launch = field(default_factory=Launch)
    accelerate: Options = field(default_factory=Options)
    # A YAML file that stands in for a script's flags.
    settings: Options = field(default_factory=Options)
    # The files that hold code and are neither scripts nor notebooks.
    posts: set[str] = field(default_factory=set)

    def read(self, path: Path) -> None:
        name, text = _normalized(str(path)), _read_text(path)
        self.files.append(str(path))
        if path.suffix.lower() == ".ipynb" or re.match(r'\s*\{\s*"(?:cells|nbformat|metadata)"', text):
            self._read_notebook(name, text)
        elif len(text) <= _MOST_CODE:
            self._read_mixed(Passage(name, text), path.suffix.lower() or ".txt")
        elif path.suffix.lower() in _CODE_SUFFIXES:
            raise _too_much_code(name)
        else:
            self.text.append(Passage(name, text))

    def _read_mixed(self, passage: Passage, suffix: str = "") -> None:
        is_python = suffix not in (".sh", ".yaml", ".yml") and not _SHELL_CELL.match(passage.text)
        statements, rest = salvage(passage.text) if is_python else ([], passage.text)
        if "base_model:" in passage.text and "\nsequence_len:" in passage.text and "base_model:" not in rest:
            rest = _long_strings(passage.text)
        if statements and suffix not in ("", ".py", ".json"):
            statements = constants_first(statements, rest)
            self.posts.add(passage.file)
        self.code.append(Code(passage, statements))
        self.text.append(other := Passage(passage.file, rest, passage.cell))
        # `GPUS=4` is both Python and shell, so the shell reader sees all that is not a whole Python file.
        read_shell(passage if rest.strip() else other, self.launch)
        is_yaml = suffix in (".yaml", ".yml")
        entries = read_entries(other) if is_yaml or _CONFIG_KEY.search(rest) else Options()
        if is_launcher := entries.keys() & {"distributed_type", "compute_environment"}:
            self.accelerate.merge(entries)
        if (is_yaml and not is_launcher) or entries.keys() & {"base_model", "model_name_or_path"}:
            self.settings.merge(entries)

    def _read_notebook(self, name: str, text: str) -> None:
        fix = "Save it again from Jupyter, or export it as a script."
        try:
            notebook = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} is not a valid notebook: {error}.", fix) from None
        cells = notebook.get("cells") if isinstance(notebook, dict) else None
        if not isinstance(cells, list) or not all(isinstance(cell, dict) for cell in cells):
            raise InputError(f"{name} is not a valid notebook: it has no list of cells.", fix)
        if sum(len(_joined(cell.get("source"))) + 40 for cell in cells if _is_code(cell)) > _MOST_CODE:
            raise _too_much_code(name)
        for number, cell in enumerate(cells, 1):
            if _is_code(cell):
                self._read_mixed(Passage(name, _joined(cell.get("source")), number))
                self.text.append(Passage(name, "\n".join(_outputs(cell)), number))
        if card := re.search(r'"gpuType": *"[\w -]{1,20}"', text):
            self.text.append(Passage(name, card[0]))


def _read_text(path: Path) -> str:
    try:
        mode = path.stat().st_mode
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise InputError(f"{path} cannot be read: {why}.", "Check its name.") from None
    if not stat.S_ISREG(mode):
        raise InputError(f"{path} is {'a folder' if stat.S_ISDIR(mode) else 'not a file'}.", WHAT_TO_GIVE)
    with open_bytes(path) as stream:
        content = stream.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        message = f"{path} is over {_MOST_BYTES // 2**20} MiB, the most that the doctor reads."
        raise InputError(message, "Give the end of a log, or clear a notebook's outputs.")
    # A terminal's codes would make a log look binary.
    encoding = encoding_of(content.translate(None, b"\a\b\x1b"), path, WHAT_TO_GIVE, is_typed=True)
    if not (text := _normalized(content.decode(encoding, "replace"))).strip():
        raise InputError(f"{path} is empty.", WHAT_TO_GIVE)
    return text


def _normalized(text: str) -> str:
    text = text.lstrip("\ufeff").encode("utf-8", "replace").decode().replace("\r\n", "\n")
    # A progress bar's carriage returns start no new line.
    return re.sub(r"\x1b\[[0-9;]{0,20}[A-Za-z]", "", text.replace("\r", " " if "\n" in text else "\n"))


def _long_strings(code: str) -> str:
    """The code with all else blanked, line for line. A notebook often holds Axolotl's YAML in one."""
    parts = re.split(r"\"{3}|'{3}", code)
    return "".join(part if index % 2 else "\n" * part.count("\n") for index, part in enumerate(parts))


def _too_much_code(name: str) -> InputError:
    message = f"{name} has over {_MOST_CODE // 1024} KiB of code, the most that the doctor reads."
    return InputError(message, "Give the part that loads and trains the model.")


def _is_code(cell: dict[str, Any]) -> bool:
    return cell.get("cell_type") == "code"


def _joined(lines: Any, separator: str = "") -> str:
    lines = lines if isinstance(lines, list) else [lines]
    return _normalized(separator.join(line for line in lines if isinstance(line, str)))


def _outputs(cell: dict[str, Any]) -> Iterator[str]:
    outputs = cell.get("outputs")
    for output in outputs if isinstance(outputs, list) else ():
        if isinstance(output, dict):
            yield _joined(output.get("text")) + _joined([output.get("ename"), output.get("evalue")], ": ")
