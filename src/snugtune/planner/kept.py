"""Whole plans that are kept between commands, and all that must be unchanged for one to be given again."""

import contextlib
import datetime
import logging
import os
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from snugtune.machine import host
from snugtune.machine.catalogue import catalogue
from snugtune.machine.libraries import FLOORS, why_missing
from snugtune.planner import cache
from snugtune.spec.collector import importing
from snugtune.spec.disk import file_digest
from snugtune.spec.hardware import Rates
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine
from snugtune.spec.plan import Plan
from snugtune.spec.request import Request
from snugtune.spec.torchrun import torchrun_place

# Free RAM is never the same twice. A plan outlasts a change of this share, if that turns none of its verdicts.
_RAM_DRIFT = 0.02
# The planner rounds the interpreter's size up to this.
_INTERPRETER_DRIFT_BYTES = 2**23
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack", ".gguf", ".onnx", ".ot")


class _Room(NamedTuple):
    """What this machine had free, and what this process held, before the plan's libraries were imported."""

    memory_bytes: int = 0
    ram_bytes: int = 0
    resident_bytes: int = 0


@dataclass(frozen=True)
class KeptPlan:
    """A place in the cache. A plan for a CPU is kept at the pace of its calibration."""

    path: Path
    room: _Room
    # Of this machine. None for a named one.
    rates: Rates | None

    @classmethod
    def of(cls, request: Request, examples: int | None, longest: bool) -> "KeptPlan | None":
        """None where a change could not be told quickly: for an earlier run, or data that is not in plain files."""
        job, machine = request.job, request.machine
        # A time limit follows the CPU's present pace, and a reward may be a file of the user's.
        if job.time or job.reward or (torchrun_place() and not machine.gpu):
            return None
        try:
            inputs = [_model(job), _data(job)]
        except (OSError, ValueError, RuntimeError):
            return None
        if None in inputs:
            return None
        cards = [each.model_dump() for each in catalogue()] if machine.gpu else None
        here, room, rates = (cards, _Room(), None) if cards else _here(machine)
        settings = [each and each.model_dump() for each in (job, machine, request.earlier_setup)]
        libraries = [why_missing(name) or cache.version_of(name) for name in FLOORS]
        return cls(cache.key("plans", settings, inputs, here, libraries, examples, longest), room, rates)

    def load(self) -> Plan | None:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            saved = cache.load(self.path)
            plan = Plan.model_validate(saved["plan"])
            return plan if _still_holds(plan, _Room(*saved["room"]), self.room) else None
        return None

    def save(self, plan: Plan) -> None:
        cache.save(self.path, {"plan": plan.model_dump(mode="json"), "room": self.room})

    def at_present_pace(self, plan: Plan) -> Plan:
        if self.rates is None:
            return plan
        from snugtune.planner.machines import at_present_pace

        return at_present_pace(plan, self.rates)


def at_one_commit(request: Request) -> Request:
    """With a hub model's branch or tag replaced by the commit that it names now."""
    job = request.job
    if job.adapter or Path(job.model).is_dir():
        return request
    from snugtune.spec.hub import resolve_commit

    with _quiet_hub():
        commit = resolve_commit(job.model, job.revision)
    return replace(request, job=job.model_copy(update={"revision": commit}))


def _still_holds(plan: Plan, then: _Room, now: _Room) -> bool:
    peaks = [plan.peak_bytes or 0, *(each.peak_bytes for each in plan.remedies)]
    peaks += [each.peak_bytes for each in plan.scaling]
    limits = (
        (plan.hardware.memory_bytes, now.memory_bytes - then.memory_bytes, peaks),
        (plan.hardware.ram_bytes or 0, now.ram_bytes - then.ram_bytes, [plan.host_ram_bytes or 0]),
    )
    return abs(now.resident_bytes - then.resident_bytes) <= _INTERPRETER_DRIFT_BYTES and all(
        abs(change) <= _RAM_DRIFT * limit and (need <= limit) == (need <= limit + change)
        for limit, change, needs in limits
        for need in needs
    )


def _model(job: Job) -> list[Any] | None:
    folder = Path(job.model)
    if job.adapter or (folder / "job.yaml").exists() or (folder / "adapter_config.json").exists():
        return None
    if not folder.is_dir():
        from huggingface_hub import is_offline_mode

        # The job names the commit. Offline, a file that is not cached counts as absent.
        return [is_offline_mode()]
    configs = [folder / "config.json", *folder.glob("generation_config.json")]
    # What a quantized model's files hold can change its plan.
    sizes = sorted((path.name, path.stat().st_size) for path in folder.glob("*.safetensors"))
    return [*map(file_digest, configs), sizes]


def _data(job: Job) -> list[Any] | None:
    if job.data is None:
        return []
    files = [Path(name).expanduser() for name in (*job.sources, *filter(None, [job.eval_data]))]
    folder = Path(job.tokenizer or job.model).expanduser()
    # A tokenizer from the hub is at the model's commit only if it is the model's own.
    if not all(map(Path.is_file, files)) or (job.tokenizer and not folder.is_dir()):
        return None
    beside = sorted([*folder.glob("*"), *folder.glob("additional_chat_templates/*")])
    files += [path for path in beside if path.is_file() and path.suffix not in _WEIGHTS]
    # Some chat templates write the date.
    return [
        *((path.name, file_digest(path)) for path in files),
        cache.version_of("tokenizers"),
        datetime.date.today(),
    ]


def _here(machine: Machine) -> tuple[list[Any], _Room, Rates]:
    with importing(), warnings.catch_warnings(action="ignore"):
        from snugtune.machine.detect import why_no_compiler
        from snugtune.planner.machines import machines_of

        # Before the calibration, which runs only once and leaves memory behind.
        resident = host.resident_bytes()
        ((hardware, rates),) = machines_of(machine)
    # A card's free memory does not drift, so any change in it gives a new plan.
    drifting = {"ram_bytes"} | ({"memory_bytes"} if hardware.kind != "cuda" else set())
    # The C compiler is only looked for, since building a CPU's kernels takes seconds.
    compilers = why_no_compiler(hardware), shutil.which(os.environ.get("CC", "gcc"))
    facts = [hardware.model_dump(exclude=drifting), rates.model_dump(), *compilers]
    return facts, _Room(hardware.memory_bytes, hardware.ram_bytes or 0, resident), rates


@contextlib.contextmanager
def _quiet_hub() -> Iterator[None]:
    from huggingface_hub import utils

    logger, had_bars = logging.getLogger("huggingface_hub"), not utils.are_progress_bars_disabled()
    level = logger.level
    with warnings.catch_warnings(action="ignore"):
        logger.setLevel(logging.ERROR)
        utils.disable_progress_bars()
        try:
            yield
        finally:
            logger.setLevel(level)
            if had_bars:
                utils.enable_progress_bars()
