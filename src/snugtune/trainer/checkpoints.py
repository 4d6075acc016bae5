"""A run's checkpoints. Each gets its name only once it is whole, and is verified before it is used."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from snugtune.spec.disk import file_digest, flush_to_disk, replace_file
from snugtune.spec.errors import InputError, SnugtuneError
from snugtune.spec.findings import Finding
from snugtune.step.engines.group import Fetch
from snugtune.trainer.state import RunState

FORMAT_VERSION = 1
# A file is closed once it holds this much, which bounds what saving and reading hold in memory.
_FILE_BYTES = 2**24


class NotFiniteError(SnugtuneError):
    pass


class Checkpoints:
    def __init__(self, run_folder: Path) -> None:
        self.path = run_folder / "checkpoints"

    def write(self, kind: str, state: RunState, tensors: dict[str, Fetch]) -> None:
        """`kind` is "step", or "best" for weights alone. A failure leaves every earlier checkpoint as it was."""
        folder = self.path / _name(kind, state.steps)
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            for number, batch in enumerate(_batched(tensors)):
                save_file(batch, partial / f"tensors-{number:05d}.safetensors")
            (partial / "state.json").write_text(state.model_dump_json(), encoding="utf-8")
            digests = {file.name: file_digest(file) for file in sorted(partial.iterdir())}
            manifest = {"format_version": FORMAT_VERSION, "sha256": digests}
            (partial / "manifest.json").write_text(json.dumps(manifest, indent=2), encoding="utf-8")
            for path in (*partial.iterdir(), partial):
                flush_to_disk(path)
            _remove(folder)
            partial.rename(folder)
            flush_to_disk(self.path)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def prune(self, keep: int, latest: int) -> None:
        """Keeps the last few up to this step, and the best weights that those refer to."""
        names = [name for name in self._names("step") if name <= _name("step", latest)]
        kept = names[-keep:]
        states = [self.state(name) for name in kept if self._is_whole(name, "state.json")]
        oldest_best = min((state.best_step or 0 for state in states), default=0)
        bests = [name for name in self._names("best") if name < _name("best", oldest_best)]
        for name in (*names[:-keep], *bests):
            _remove(self.path / name)

    def latest(self, tell: Callable[[Finding], None]) -> str | None:
        """The name of the last checkpoint that is whole."""
        begun = {path.stem for path in self.path.glob("step-*.partial")}
        for name in sorted({*self._names("step"), *begun}, reverse=True):
            shutil.rmtree(self.path / f"{name}.partial", ignore_errors=True)
            if self._is_whole(name):
                best = self.state(name).best_step
                if best is None or self.has_best(best):
                    return name
            message = f"The checkpoint {name} is half-written or damaged, so the run goes on from before it."
            tell(Finding(code="damaged-checkpoint", severity="warning", message=message))
        return None

    def state(self, name: str) -> RunState:
        try:
            return RunState.model_validate_json((self.path / name / "state.json").read_bytes())
        except OSError as error:
            fix = "Every machine must be able to read the run folder."
            raise InputError(f"{self.path / name} cannot be read: {error.strerror}.", fix) from error

    def tensors(self, name: str) -> Iterator[tuple[str, Tensor]]:
        for path in sorted((self.path / name).glob("tensors-*.safetensors")):
            with safe_open(path, framework="pt") as file:
                yield from ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118

    def has_best(self, step: int) -> bool:
        return self._is_whole(_name("best", step))

    def best_tensors(self, step: int) -> Iterator[tuple[str, Tensor]]:
        return self.tensors(_name("best", step))

    def drop_best(self, step: int) -> None:
        """Unless a checkpoint may refer to it."""
        if all(name < _name("step", step) for name in self._names("step")):
            _remove(self.path / _name("best", step))

    def mark_finished(self, state: RunState) -> None:
        """So that a run that is cut off after its last step need not train again."""
        self.path.mkdir(exist_ok=True)
        replace_file(self.path / "finished.json", state.model_dump_json())

    def finished(self) -> RunState | None:
        try:
            return RunState.model_validate_json((self.path / "finished.json").read_bytes())
        except (OSError, ValueError):
            return None

    def _names(self, kind: str) -> list[str]:
        return sorted(
            path.name for path in self.path.glob("*") if re.fullmatch(f"{kind}-[0-9]{{10}}", path.name)
        )

    def _is_whole(self, name: str, *only: str) -> bool:
        folder = self.path / name
        try:
            manifest = json.loads((folder / "manifest.json").read_bytes())
            if manifest["format_version"] > FORMAT_VERSION:
                raise InputError(f"{folder} was written by a later snugtune.", "Upgrade snugtune.")
            digests = manifest["sha256"]
            has_all = {"manifest.json", "state.json", *digests} == {"manifest.json", *_own_files(folder)}
            return has_all and all(file_digest(folder / file) == digests[file] for file in only or digests)
        except (OSError, ValueError, KeyError, TypeError):
            return False


def _name(kind: str, step: int) -> str:
    return f"{kind}-{step:010d}"


def _own_files(folder: Path) -> list[str]:
    return [path.name for pattern in ("state.json", "tensors-*.safetensors") for path in folder.glob(pattern)]


def _batched(tensors: dict[str, Fetch]) -> Iterator[dict[str, Tensor]]:
    batch: dict[str, Tensor] = {}
    size = 0
    for key, fetch in tensors.items():
        tensor = fetch().cpu().contiguous()
        if tensor.numel() and not all(end.isfinite() for end in tensor.aminmax()):
            raise NotFiniteError(f"Training left {key} with values that are not finite.", "Lower --lr.")
        # The library refuses tensors that share memory.
        batch[key] = tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()
        size += tensor.nbytes
        if size >= _FILE_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _remove(folder: Path) -> None:
    """It loses its name first, so that a kill leaves no half of a checkpoint."""
    leaving = folder.with_name("leaving")
    shutil.rmtree(leaving, ignore_errors=True)
    if os.path.lexists(folder):
        folder.rename(leaving)
        shutil.rmtree(leaving, ignore_errors=True)
