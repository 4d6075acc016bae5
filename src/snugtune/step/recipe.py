"""The numbers that steer each update: learning rate, clipping and fp16's loss scale."""

import math

from snugtune.spec.job import Job

FIRST_LOSS_SCALE = 2.0**12


def learning_rate(job: Job, step: float, steps: int) -> float:
    """For the step with this number, from 0. It is never zero, so that no step is wasted."""
    assert job.lr is not None
    warmup_steps = round(job.warmup * steps)
    if step < warmup_steps:
        return job.lr * (step + 1) / (warmup_steps + 1)
    done = (step - warmup_steps) / max(1, steps - warmup_steps)
    shares = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
    return job.lr * shares[job.schedule]


def resized_learning_rate(job: Job, step: int, sizes: dict[int, int]) -> float:
    """`sizes` are as in `Job.resized`. At each, what is left of the first schedule is spread over the new steps."""
    first, taken, place, stride = sizes[0], 0, 0.0, 1.0
    for done, steps in sizes.items():
        if 0 < done <= step:
            taken, place = done - 1, place + (done - 1 - taken) * stride
            stride = (first - place) / (steps - taken)
    return learning_rate(job, place + (step - taken) * stride, first)


def clipping_limit(job: Job) -> float:
    """Zero for none."""
    return 1.0 if job.max_grad_norm is None else job.max_grad_norm


def clipping_factor(job: Job, norm: float) -> float:
    limit = clipping_limit(job)
    return min(1.0, limit / (norm + 1e-6)) if limit else 1.0


class LossScale:
    """Keeps small gradients above fp16's floor, and backs off when large ones pass its ceiling."""

    _STEPS_BEFORE_GROWTH = 200

    def __init__(self, is_fp16: bool) -> None:
        self._is_dynamic = is_fp16
        self.value = FIRST_LOSS_SCALE if is_fp16 else 1.0
        self.good_steps = 0

    def back_off(self) -> bool:
        """False when there is no lower scale to try."""
        if not self._is_dynamic or self.value <= 2**-8:
            return False
        self.value, self.good_steps = self.value / 4, 0
        return True

    def note_good_step(self) -> None:
        self.good_steps += 1
        if self._is_dynamic and self.good_steps % self._STEPS_BEFORE_GROWTH == 0:
            self.value = min(2 * self.value, 2.0**24)
