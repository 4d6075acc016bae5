"""Diagnosing someone else's script."""

from pathlib import Path
from typing import Any

from snugtune.doctor import diagnosis
from snugtune.spec.diagnosis import Diagnosis
from snugtune.spec.errors import InputError, did_you_mean
from snugtune.spec.options import Name
from snugtune.spec.request import Request

_OF_THE_JOB = ("model", "tokenizer", "data", "prompt", "response", "max_length", "max_target_length")
_OPTIONS = (*_OF_THE_JOB, "gpu", "os", "memory", "ram")
_MOST = {"examples": 10**12, "processes": 4096, "max_length": 2**20, "max_target_length": 2**20}


def diagnose(
    *files: Name,
    examples: int | None = None,
    processes: int | None = None,
    emit: Name | None = None,
    **options: Any,
) -> Diagnosis:
    """Findings for a training script, notebook, launch command, config or error log, which is never run.

    The options supply what the files do not show. `emit` names a new job file to write, for `train`.
    """
    if not files:
        raise InputError("No file was given.", "Name a training script or an error log.")
    for key in options.keys() - _OPTIONS:
        raise InputError(
            f"The doctor has no option {key}.", f"{did_you_mean(key, _OPTIONS)}It has: {', '.join(_OPTIONS)}."
        )
    # The model may be the script's, so a stand-in lets the rest be checked now.
    request = Request.of("model", options)
    job = request.job.model_dump(include={key for key in _OF_THE_JOB if options.get(key) is not None})
    for key, value in (job | {"examples": examples, "processes": processes}).items():
        if key in _MOST and value is not None and not (isinstance(value, int) and 1 <= value <= _MOST[key]):
            raise InputError(
                f"--{key.replace('_', '-')} is {value}.", f"Give a number from 1 to {_MOST[key]:,}."
            )
    if len(request.machine.gpu) > 1:
        raise InputError("The doctor takes one --gpu.", "For several cards of a kind, write --gpu 2xP40.")
    given = diagnosis.Given(job, request.machine, examples, processes, None if emit is None else Path(emit))
    return diagnosis.diagnose([Path(file) for file in dict.fromkeys(files)], given)
