"""Which examples each optimizer step learns from. It depends on the job alone, never on the setup."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from snugtune.data.packing import Ints
from snugtune.spec.job import Job


@dataclass(frozen=True)
class Schedule:
    examples: int
    batch_size: int
    steps: int
    seed: int

    @classmethod
    def of(cls, job: Job, examples: int) -> "Schedule":
        """`max_steps` wins over `epochs`, and repeats the data if it has to."""
        assert job.batch_size is not None
        steps_per_epoch = math.ceil(examples / job.batch_size)
        steps = job.max_steps or max(1, math.ceil(round((job.epochs or 1) * steps_per_epoch, 6)))
        return cls(examples, job.batch_size, steps, job.seed)

    def __iter__(self) -> Iterator[Ints]:
        """Each epoch sees every example once, so its last step may be short."""
        steps_per_epoch = math.ceil(self.examples / self.batch_size)
        for first_step in range(0, self.steps, steps_per_epoch):
            order = np.random.default_rng([self.seed, first_step // steps_per_epoch]).permutation(
                self.examples
            )
            for step in range(min(steps_per_epoch, self.steps - first_step)):
                yield order[step * self.batch_size : (step + 1) * self.batch_size]
