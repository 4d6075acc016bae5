"""One rank's part in a run, whether snugtune or torchrun started it."""

import os
import time
import traceback
from typing import Any

import torch
import torch.distributed as dist

from snugtune.data.prepare import Prepared, prepare
from snugtune.models.hub import quiet_libraries
from snugtune.models.source import ModelSource
from snugtune.ops.device import Device
from snugtune.planner.workload import Workload
from snugtune.spec.errors import InputError, SnugtuneError
from snugtune.spec.results import Event
from snugtune.spec.torchrun import Place, torchrun_place
from snugtune.step.engines.group import Group
from snugtune.trainer.budget import Budget
from snugtune.trainer.progress import Emit
from snugtune.trainer.ranks.meeting import LONGEST_WAIT, Meeting
from snugtune.trainer.ranks.watchdog import watched
from snugtune.trainer.resuming import stamp_of
from snugtune.trainer.state import Order, RunState
from snugtune.trainer.work import Work


def lead(order: Order, source: ModelSource, data: Prepared, place: Place, emit: Emit) -> RunState:
    """As torchrun's first rank, which has planned the run."""
    meeting = Meeting.join()
    meeting.give_order(order)
    return _serve(meeting, order, source, data, place, emit)


def follow(place: Place, data_files: dict[str, str]) -> tuple[Order, RunState]:
    """As any other of torchrun's ranks. `data_files` are the job's files as this process was given them."""
    meeting = Meeting.join()
    order = meeting.wait_for_order()
    order = order.model_copy(update={"job": order.job.model_copy(update=data_files)})
    return order, _serve(meeting, order, *_opened(order), place, lambda *_, **__: None)


def serve_starter() -> int:
    """As a rank that snugtune started. The starter tells the user everything. Gives the exit code."""
    meeting, place = Meeting.join(), torchrun_place() or Place(0, 1, 0, 1)

    def emit(kind: Any, **fields: Any) -> None:
        if place.rank == 0:
            meeting.send_event(Event(kind=kind, time=time.time(), **fields))

    try:
        with quiet_libraries():
            order = meeting.wait_for_order()
            state = _serve(meeting, order, *_opened(order), place, emit)
    except SnugtuneError as error:
        meeting.leave_error(error)
        return 1
    if place.rank == 0:
        meeting.leave_state(state)
    return 0


def _opened(order: Order) -> tuple[ModelSource, Prepared]:
    source = ModelSource.open(order.job)
    data = prepare(order.job, source.facts)
    if stamp_of(data) != order.data:
        raise InputError(
            f"{order.job.data} does not give every process the same examples.",
            "Give each machine the same file.",
        )
    return source, data


def _serve(
    meeting: Meeting, order: Order, source: ModelSource, data: Prepared, place: Place, emit: Emit
) -> RunState:
    hardware = order.plan.hardware.of_rank(place.local_rank)
    device = Device.named(hardware.device or "cpu")
    if hardware.kind == "cuda":
        torch.cuda.set_device(device.torch)
    # DeepSpeed takes its device from these.
    os.environ |= {
        "DS_ACCELERATOR": hardware.kind,
        "LOCAL_RANK": str(place.local_rank if device.torch.index is None else device.torch.index),
    }
    group = Group(place.rank, place.size)
    workload = Workload.of(order.job, data).on(place.size)
    try:
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if hardware.kind == "cuda" else "gloo",
            store=dist.PrefixStore("group", meeting.store),
            rank=place.rank,
            world_size=place.size,
            timeout=LONGEST_WAIT,
        )
        with watched(meeting, group):
            budget = Budget.of(order.plan.model_copy(update={"hardware": hardware}))
            state = Work(order, source, data, workload, group, emit).do(device, budget)
    except SnugtuneError as error:
        meeting.leave_error(error)
        raise
    except Exception as error:
        cause = "".join(traceback.format_exception(error, limit=-2)).strip()
        failure = SnugtuneError(
            f"Rank {place.rank} failed: {cause}", "--resume goes on from the last checkpoint."
        )
        meeting.leave_error(failure)
        raise meeting.error() or failure from error
    dist.destroy_process_group()
    return state
