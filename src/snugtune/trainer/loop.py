"""The training loop."""

import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from snugtune.spec.errors import OverflowedError, SnugtuneError
from snugtune.spec.job import MOST_STEPS
from snugtune.step.engines.engine import Engine
from snugtune.step.recipe import resized_learning_rate
from snugtune.trainer.feeds.feed import Feed
from snugtune.trainer.pacing import Pacer
from snugtune.trainer.progress import Progress
from snugtune.trainer.state import RunState


class UnsoundStepError(SnugtuneError):
    pass


def train_steps(feed: Feed, progress: Progress) -> Iterator[None]:
    """Goes on from the feed's state, keeps it up to date, and yields after each step."""
    engine, schedule, state, order = feed.engine, feed.workload.schedule, feed.state, feed.order
    job = engine.network.runtime.job
    state.resized = state.resized or job.sizings or {0: schedule.steps}
    pacer = order.deadline and Pacer(order.deadline, engine.group)
    for number, rows in itertools.islice(enumerate(replace(schedule, steps=MOST_STEPS)), state.steps, None):
        if state.is_at_end or number >= (order.pause_at or math.inf):
            return
        lr = resized_learning_rate(job, number, state.resized)
        # From the step's number alone, so that no step depends on how much randomness earlier ones used.
        seed = int(np.random.default_rng([job.seed, number, 1]).integers(2**62))
        lesson = feed.lesson(rows, seed)
        update = engine.take(lesson.batches, lesson.divisor, lr, seed)
        if not update.is_sound:
            message = f"The loss or its gradient is not finite at step {number + 1}."
            is_overflow = engine.network.runtime.setup.dtype == "fp16" and not math.isfinite(update.loss)
            raise (OverflowedError if is_overflow else UnsoundStepError)(
                message, _likely_cause(engine, state)
            )
        state.losses.append(update.loss)
        if pacer:
            planned = state.resized[max(state.resized)]
            if (steps := min(pacer.steps_in_all(state.steps, planned), feed.most_steps)) != planned:
                state.resized = state.resized | {state.steps: steps}
            state.spent_seconds = pacer.spent_seconds
        if state.is_at_end:
            engine.network.runtime.device.synchronize()
        state.tokens += lesson.tokens
        state.skipped_steps += update.is_skipped
        norm = None if update.is_skipped else update.gradient_norm
        progress.step_done(
            loss=update.loss, lr=lr, grad_norm=norm, skipped=update.is_skipped, **feed.after_step()
        )
        yield


def _likely_cause(engine: Engine, state: RunState) -> str:
    job, setup, losses = engine.network.runtime.job, engine.network.runtime.setup, state.losses
    has_risen = len(losses) > 1 and losses[-1] > 1.5 * statistics.median(losses[: len(losses) // 2])
    if setup.dtype == "fp16" and not has_risen:
        return "Most likely a value overflowed fp16. Add: --set dtype=fp32"
    if not losses:
        return "Nothing had been learned yet, so most likely the model's weights are damaged."
    rise = f"The loss had risen from {losses[0]:.3g} to {losses[-1]:.3g}. " if has_risen else ""
    return f"{rise}Most likely the learning rate is too high. Lower --lr, which is {job.lr}."
