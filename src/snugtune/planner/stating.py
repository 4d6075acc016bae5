"""From what the user asked for to the problems that the planner solves."""

from typing import Any

import numpy as np

from snugtune.data.prepare import Prepared
from snugtune.data.schedule import Schedule
from snugtune.models.source import ModelSource
from snugtune.planner.defaults import with_data_defaults
from snugtune.planner.machines import machines_of
from snugtune.planner.problem import Problem
from snugtune.planner.workload import Workload, forked
from snugtune.spec.errors import InputError
from snugtune.spec.hardware import Hardware
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine
from snugtune.spec.torchrun import Place, torchrun_place

_EXAMPLES, _CAUSAL_LENGTH, _SOURCE_LENGTH, _TARGET_LENGTH = 1000, 1024, 512, 128
# A tokenizer with its data, which a plan without data has not loaded.
_TOKENIZER_BYTES = 64 * 2**20
# Between machines, 10 Gbit/s is assumed.
_NETWORK_BYTES = 1.1e9


def state_problems(
    job: Job, machine: Machine, source: ModelSource, data: Prepared | None, examples: int | None = None
) -> list[Problem]:
    """One for each machine. With no data, every example is as long as the job's limits."""
    if data is not None:
        job = with_data_defaults(
            job.model_copy(update=data.settled), len(data.train), data.max_length, data.max_target_length
        )
        workload = Workload.of(job, data)
    else:
        job, workload = _assumed_data(job, source, _EXAMPLES if examples is None else examples)
    new_token_ids, unloaded = (data.new_token_ids, 0) if data else ((), _TOKENIZER_BYTES)
    place = None if machine.gpu else torchrun_place()
    problems = []
    for hardware, rates in machines_of(machine):
        if place and place.local_size < place.size:
            rates = rates.model_copy(update={"peer_bytes": min(rates.peer_bytes, _NETWORK_BYTES)})
        pins = _pins(machine, hardware, place)
        pins = _on_one_device(pins) if job.objective == "grpo" else pins
        problems.append(
            Problem(
                job,
                source,
                workload,
                hardware,
                rates,
                pins,
                new_token_ids,
                unloaded,
                place.local_size if place else 0,
            )
        )
    return problems


def _pins(machine: Machine, hardware: Hardware, place: Place | None) -> dict[str, Any]:
    """`--set`, with what other flags and a launcher have fixed."""
    limits = len(machine.memory_bytes)
    asked: list[tuple[str, str, Any]] = [
        *((f"--set {key}={value}", key, value) for key, value in machine.set.items()),
        (f"--engine {machine.engine}", "engine", None if machine.engine == "auto" else machine.engine),
        (f"--processes {machine.processes}", "processes", machine.processes),
        (f"torchrun's {place and place.size} processes", "processes", place and place.size),
    ]
    pins: dict[str, Any] = {}
    givers: dict[str, str] = {}
    for giver, key, value in asked:
        if value is not None and pins.setdefault(key, value) != value:
            raise InputError(f"{givers[key]} and {giver} contradict each other.", "Leave one out.")
        if value is not None:
            givers.setdefault(key, giver)
    if hardware.kind != "cuda" and limits > 1:
        pins.setdefault("processes", limits)
    here = place.local_size if place else pins.get("processes", 1)
    if hardware.kind == "cuda" and here > hardware.devices:
        fix = (
            f"Write --gpu {here}x{hardware.name}." if machine.gpu else "Each process needs a GPU of its own."
        )
        raise InputError(f"{here} processes are asked for, and {hardware.devices} GPUs can be used.", fix)
    if limits > 1 and here > limits:
        raise InputError(
            f"--memory gives {limits} limits for {here} processes.", "Give one for each, or one for all."
        )
    return pins


def _on_one_device(pins: dict[str, Any]) -> dict[str, Any]:
    if pins.get("processes", 1) > 1 or pins.get("engine", "local") != "local":
        raise InputError(
            "GRPO runs on one device.", "Leave out --processes and --engine, and start it without torchrun."
        )
    return pins | {"processes": 1, "engine": "local"}


def _assumed_data(job: Job, source: ModelSource, examples: int) -> tuple[Job, Workload]:
    if not 1 <= examples <= 10**12:
        raise InputError(f"--examples is {examples}.", "Give the number of training examples, at least 1.")
    usual = _SOURCE_LENGTH if source.is_seq2seq else _CAUSAL_LENGTH
    length = job.max_length or min(usual, source.facts.max_positions or usual)
    target = (job.max_target_length or min(_TARGET_LENGTH, length)) if source.is_seq2seq else None
    sizes = np.array([[length + target, length, target] if target else [length, 0, length - 1]], np.int64)
    if job.objective == "dpo":
        sizes = forked(sizes, is_one_for_both=True)
    if job.objective == "grpo" and not target:
        # The prompts have that length, and the answers come on top.
        target = job.max_target_length or _TARGET_LENGTH
        sizes = np.array([[length + target, 0, target]], np.int64)
    job = with_data_defaults(job, examples, length, target)
    return job, Workload(sizes, Schedule.of(job, examples), sizes if job.eval else None)
