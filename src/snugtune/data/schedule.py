"""Which examples each optimizer step learns from. It depends on the job alone, never on the setup."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from snugtune.data.packing import Ints
from snugtune.spec.job import Job

# By default the checks together take about 5% of a run's time. There are none if that would cover too few rows.
_CHECKS, _SHARE_OF_RUN_IN_A_CHECK, _FEWEST_ROWS = 5, 0.025, 8
_CHECKS_WITH_PATIENCE = 20


@dataclass(frozen=True)
class Schedule:
    examples: int
    batch_size: int
    steps: int
    seed: int
    # How often a step holds each of its rows: under GRPO, once for each answer that is sampled.
    copies: int = 1

    @classmethod
    def of(cls, job: Job, examples: int) -> "Schedule":
        """`max_steps` wins over `epochs`, and repeats the data if it has to."""
        assert job.batch_size is not None
        steps_per_epoch = math.ceil(examples / job.batch_size)
        steps = job.max_steps or max(1, math.ceil(round((job.epochs or 1) * steps_per_epoch, 6)))
        steps = [steps, *job.sizings.values()][-1]
        return cls(examples, job.batch_size, steps, job.seed, job.generations or 1)

    def __iter__(self) -> Iterator[Ints]:
        """Each epoch sees every example once, so its last step may be short."""
        steps_per_epoch = math.ceil(self.examples / self.batch_size)
        for first_step in range(0, self.steps, steps_per_epoch):
            order = np.random.default_rng([self.seed, first_step // steps_per_epoch]).permutation(
                self.examples
            )
            for step in range(min(steps_per_epoch, self.steps - first_step)):
                yield order[step * self.batch_size : (step + 1) * self.batch_size].repeat(self.copies)


@dataclass(frozen=True)
class Checks:
    """When the held-out loss is taken during training, and on which of the held-out rows."""

    every: int
    rows: Ints

    @classmethod
    def of(cls, job: Job, steps: int, run_tokens: int, held_out_sizes: Ints | None) -> "Checks | None":
        if held_out_sizes is None or job.objective == "grpo":
            return None
        if job.sizings:
            # By the steps that a timed run set out for, so that its job file checks at the same ones.
            steps = job.sizings[0]
            run_tokens = round(steps * (job.batch_size or 1) * held_out_sizes[:, 0].mean())
        order = np.random.default_rng([job.seed, 2]).permutation(len(held_out_sizes))
        if job.eval_every or job.patience:
            return cls(job.eval_every or math.ceil(steps / _CHECKS_WITH_PATIENCE), order)
        rows = order[np.cumsum(held_out_sizes[order, 0]) <= _SHARE_OF_RUN_IN_A_CHECK * run_tokens]
        is_telling = steps >= 4 * _CHECKS and len(rows) >= min(_FEWEST_ROWS, len(order))
        return cls(math.ceil(steps / _CHECKS), rows) if is_telling else None
