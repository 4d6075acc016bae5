"""From what the user asked for to the problems that the planner solves."""

import numpy as np
import torch

from snugtune.data.prepare import Prepared
from snugtune.data.schedule import Schedule
from snugtune.models.source import ModelSource
from snugtune.planner.calibrate import rates_of
from snugtune.planner.catalogue import named_hardware
from snugtune.planner.defaults import with_data_defaults
from snugtune.planner.detect import detect
from snugtune.planner.problem import Problem
from snugtune.planner.workload import Workload
from snugtune.spec.errors import InputError
from snugtune.spec.hardware import Hardware, Rates
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine

_EXAMPLES, _CAUSAL_LENGTH, _SOURCE_LENGTH, _TARGET_LENGTH = 1000, 1024, 512, 128
# A tokenizer with its data, which a plan without data has not loaded.
_TOKENIZER_BYTES = 64 * 2**20


def machines_of(machine: Machine) -> list[tuple[Hardware, Rates]]:
    """The named GPUs, or else the machine at hand."""
    if machine.gpu:
        return [named_hardware(name, machine) for name in machine.gpu]
    hardware = detect(machine)
    if hardware.cores and torch.get_num_threads() > hardware.cores:
        # torch does not see a container's quota, and more threads than cores make it many times slower.
        torch.set_num_threads(hardware.cores)
    return [(hardware, rates_of(hardware))]


def state_problems(
    job: Job, machine: Machine, source: ModelSource, data: Prepared | None, examples: int | None = None
) -> list[Problem]:
    """One for each machine. With no data, every example is as long as the job's limits."""
    if data is not None:
        job = with_data_defaults(job, len(data.train), data.max_length, data.max_target_length)
        held_out = data.held_out.sizes if data.held_out else None
        workload = Workload(data.train.sizes, Schedule.of(job, len(data.train)), held_out)
    else:
        job, workload = _assumed_data(job, source, _EXAMPLES if examples is None else examples)
    new_token_ids, unloaded = (data.new_token_ids, 0) if data else ((), _TOKENIZER_BYTES)
    return [
        Problem(job, source, workload, hardware, rates, machine.set, new_token_ids, unloaded)
        for hardware, rates in machines_of(machine)
    ]


def _assumed_data(job: Job, source: ModelSource, examples: int) -> tuple[Job, Workload]:
    if not 1 <= examples <= 10**12:
        raise InputError(f"--examples is {examples}.", "Give the number of training examples, at least 1.")
    usual = _SOURCE_LENGTH if source.is_seq2seq else _CAUSAL_LENGTH
    length = job.max_length or min(usual, source.facts.max_positions or usual)
    target = (job.max_target_length or min(_TARGET_LENGTH, length)) if source.is_seq2seq else None
    sizes = np.array([[length + target, length, target] if target else [length, 0, length - 1]], np.int64)
    job = with_data_defaults(job, examples, length, target)
    return job, Workload(sizes, Schedule.of(job, examples), sizes if job.eval else None)
