"""A trial's pause in a sweep: it is scored on the rows that were set aside, and writes a checkpoint."""

import numpy as np

from snugtune.data.prepare import Prepared
from snugtune.spec.errors import StoppedError
from snugtune.step.engines.engine import Engine
from snugtune.step.graphs.capturing import drop_graphs
from snugtune.trainer.checkpointer import Checkpointer
from snugtune.trainer.loop import own_batches
from snugtune.trainer.state import RunState

# An engine gives only sums, so the noise of a comparison is told from so many blocks of rows.
_BLOCKS = 24


def paused(
    engine: Engine, data: Prepared, state: RunState, checkpointer: Checkpointer, signals: list[int]
) -> RunState:
    corpus = data.set_aside
    assert corpus is not None
    checkpointer.save()
    state.block_losses = [
        (engine.summed_loss(own_batches(engine, corpus, rows)), float(corpus.sizes[rows, 2].sum()))
        for rows in np.array_split(np.arange(len(corpus)), min(_BLOCKS, len(corpus)))
    ]
    if engine.framed:
        drop_graphs(engine)
    if number := int(engine.group.max(max(signals, default=0))[0]):
        raise StoppedError(f"Stopped at step {state.steps}.", signal=number)
    return state
