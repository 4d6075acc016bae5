"""The longest examples that some setup can hold, for a job that sets no limit and does not fit whole."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

import numpy as np

from snugtune.data.packing import Ints, unforked
from snugtune.planner.problem import Problem
from snugtune.planner.search.searching import Search
from snugtune.planner.workload import Workload
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan


def limits_that_fit(asked: Job, problem: Problem, plan: Plan) -> dict[str, Any] | None:
    """The settings that leave out the fewest examples. None if length is not the obstacle, or most would go."""
    is_seq2seq, workload = problem.source.is_seq2seq, problem.workload
    has_limit = asked.max_length or (is_seq2seq and asked.max_target_length)
    # What makes a GRPO example long is the room for its answer, which is not the data's.
    if (
        plan.fits
        or has_limit
        or asked.objective == "grpo"
        or any(each.kind == "unpin" for each in plan.remedies)
    ):
        return None

    def up_to(length: int) -> tuple[dict[str, Any], Workload]:
        # The shortest example stands in for those that go, so that the schedule still holds.
        shortest = workload.sizes[_lengths(workload.sizes).argmin()]
        train, held_out = (
            np.where(_lengths(sizes)[:, None] > length, shortest, sizes)
            for sizes in (workload.sizes, workload.sizes if workload.held_out is None else workload.held_out)
        )
        total, source, _ = unforked(np.concatenate([train, held_out])).T
        limits = {
            "max_length": int((source if is_seq2seq else total).max()),
            "max_target_length": int((total - source).max()) if is_seq2seq else None,
            "drop_long": "all",
        }
        held = None if workload.held_out is None else held_out
        return limits, Workload(train, workload.schedule, held, workload.processes)

    def is_too_long(length: int) -> bool:
        limits, shorter = up_to(length)
        search = Search(replace(problem, job=problem.job.model_copy(update=limits), workload=shorter))
        return not search.pricer.exact(search.leanest().setup).fits

    median = np.quantile(_lengths(workload.sizes), 0.5, method="lower")
    every = np.concatenate(
        [_lengths(sizes) for sizes in (workload.sizes, workload.held_out) if sizes is not None]
    )
    lengths = np.unique(every[every >= median])[:-1].tolist()
    if not lengths or is_too_long(lengths[0]):
        return None
    return up_to(lengths[bisect_left(lengths, True, lo=1, key=is_too_long) - 1])[0]


def _lengths(sizes: Ints) -> Ints:
    """Of a whole example, or of the longer of a source and its target."""
    longer = unforked(sizes).reshape(len(sizes), -1, 3)[:, 0]
    return np.maximum(longer[:, 1], longer[:, 0] - longer[:, 1])
