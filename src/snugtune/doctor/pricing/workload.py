"""The micro-batches of someone else's trainer: so many examples as they come, padded to the longest."""

import math
from dataclasses import replace

import numpy as np

from snugtune.data.packing import Ints
from snugtune.data.schedule import Schedule
from snugtune.doctor.script import Script
from snugtune.planner.workload import Sample, Workload
from snugtune.spec.setup import Setup

_WHOLE = Setup(path="stock", micro_batch_tokens=2**31)


class ScriptWorkload(Workload):
    def __init__(self, sizes: Ints, examples: int, script: Script, limits: Ints | None) -> None:
        """`limits` is the size of an example that is as long as the script allows, if it sets a limit."""
        fed = sizes
        if limits is not None and script.packing:
            examples = math.ceil(examples * sizes[:, 0].mean() / limits[0, 0])
            sizes = fed = limits
        elif limits is not None and script.pads_to_limit:
            fed = limits
        per_epoch = math.ceil(examples / script.batch_size)
        steps = script.max_steps if script.max_steps > 0 else math.ceil(script.epochs * per_epoch)
        super().__init__(
            sizes, Schedule(examples, script.batch_size, steps, script.seed), None, script.processes
        )

        # One process's share, as a run in which each micro-batch is a step.
        batches = math.ceil(examples / (script.micro_batch * script.processes))
        count = max(1, round(steps * batches / per_epoch))
        self._share = Workload(fed, Schedule(examples, script.micro_batch, count, script.seed))
        self._accumulates = script.accumulation > 1 and batches > 1
        self.longest = fed.max(0, keepdims=True)
        if self.longest[0, 1]:
            self.longest[0, 0] = self.longest[0, 1] + self.longest[0, 2]
        self._held_out = (
            np.repeat(self.longest, min(script.eval_batch, 4096), axis=0) if script.evaluates else None
        )

    def sample(self, setup: Setup, quick: bool = False) -> Sample:
        """Always the largest micro-batch alone: once padded they differ little, and the stock path traces slowly."""
        sample = self._share.sample(_WHOLE, quick=True)
        return replace(sample, accumulates=self._accumulates, held_out=self._held_out)
