"""What the loop asks for each step, and the answer of supervised training, whose rows are ready as they are."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from snugtune.data.corpus import Corpus
from snugtune.data.packing import Batch, Ints, share_of
from snugtune.data.prepare import Prepared
from snugtune.planner.workload import Workload
from snugtune.spec.job import MOST_STEPS
from snugtune.spec.results import Emit
from snugtune.step.engines.engine import Engine
from snugtune.trainer.state import Order, RunState


class Lesson(NamedTuple):
    # This process's share of a step.
    batches: list[Batch]
    # Of the whole step: what its loss is divided by, and the tokens that it is fed.
    divisor: int
    tokens: int


@dataclass
class Feed:
    engine: Engine
    data: Prepared
    workload: Workload
    order: Order
    state: RunState
    emit: Emit
    # How far a run with `--time` may be stretched.
    most_steps: int = MOST_STEPS

    def begin(self) -> None:
        """While the engine still has the weights that the run started from, also in a resumed run."""

    def lesson(self, rows: Ints, seed: int) -> Lesson:
        tokens, _, trained, *_ = self.data.train.sizes[rows].sum(0).tolist()
        return Lesson(list(own_batches(self.engine, self.data.train, rows, is_step=True)), trained, tokens)

    def after_step(self) -> dict[str, float]:
        """More figures for the step's event."""
        return {}

    def loss_sums(self, corpus: Corpus, rows: Ints) -> tuple[float, float]:
        """The objective's loss on these rows, which are not trained on, and what it is to be divided by."""
        return self.engine.summed_loss(own_batches(self.engine, corpus, rows)), float(
            corpus.sizes[rows, 2].sum()
        )


def own_batches(engine: Engine, corpus: Corpus, rows: Ints, is_step: bool = False) -> Iterator[Batch]:
    """Only a step's rows share their prefix: attention copies it for each, and other rows may be any number."""
    setup, group = engine.network.runtime.setup, engine.group
    limit = 2**62 if is_step and setup.update_in_backward else setup.micro_batch_tokens
    return share_of(corpus, rows, limit, setup.pads, group.rank, group.size, setup.shared_prefix * is_step)
