"""The training loop, and the rehearsal that comes before it."""

import math
import time
from dataclasses import dataclass, field

import numpy as np
import torch

from snugtune.data.corpus import Corpus
from snugtune.data.packing import Batch, pack
from snugtune.data.schedule import Schedule
from snugtune.planner.workload import Sample
from snugtune.spec.errors import SnugtuneError
from snugtune.step.step import Step
from snugtune.trainer.progress import Progress
from snugtune.trainer.recipe import LossScale, clipping_factor, learning_rate


@dataclass
class Outcome:
    losses: list[float] = field(default_factory=list)
    tokens: int = 0
    skipped_steps: int = 0
    seconds: float = 0.0


def train_steps(step: Step, corpus: Corpus, schedule: Schedule, progress: Progress) -> Outcome:
    kit = step.network.kit
    job, setup = kit.job, kit.setup
    token_limit = 2**62 if setup.update_in_backward else setup.micro_batch_tokens
    outcome, scale, started = Outcome(), LossScale(setup.dtype == "fp16"), time.perf_counter()
    for number, indices in enumerate(schedule):
        groups = pack(corpus.sizes[indices], token_limit, padded=setup.path == "stock")
        batches = [Batch.of(corpus, indices[group]) for group in groups]
        lr = learning_rate(job, number, schedule.steps)
        # From the step's number alone, so that no step depends on how much randomness earlier ones used.
        seed = int(np.random.default_rng([job.seed, number, 1]).integers(2**62))
        torch.manual_seed(seed)
        loss, scaled_norm = step.accumulate(batches, lr, seed, scale.value).tolist()
        norm = scaled_norm / scale.value
        is_skipped = not math.isfinite(norm)
        if not math.isfinite(loss) or (is_skipped and not scale.back_off()):
            raise SnugtuneError(
                f"The loss or its gradient is not finite at step {number + 1}.",
                f"Lower --lr, which is {job.lr}."
                + (" Or add: --set dtype=fp32" if setup.dtype == "fp16" else ""),
            )
        if is_skipped:
            step.discard_gradients()
        else:
            step.update(clipping_factor(job, norm) / scale.value)
            scale.note_good_step()
        outcome.losses.append(loss)
        outcome.tokens += sum(batch.token_count for batch in batches)
        outcome.skipped_steps += is_skipped
        progress.step_done(
            outcome.tokens, loss=loss, lr=lr, grad_norm=None if is_skipped else norm, skipped=is_skipped
        )
    kit.device.synchronize()
    outcome.seconds = time.perf_counter() - started
    return outcome


def rehearse(step: Step, sample: Sample) -> None:
    """Meets the run's peak of memory now, with optimizer state in place, and changes no weight."""
    step.prime(with_gradients=sample.accumulates)
    # With a learning rate of zero, an update during backward changes nothing.
    step.accumulate([Batch.of_sizes(sample.worst[0])], lr=0.0, seed=0, loss_scale=0.0)
    step.discard_gradients()
    step.optimizer.states.clear()
