"""A trial's pause in a sweep: it is scored on the rows that were set aside, and writes a checkpoint."""

import numpy as np

from snugtune.spec.errors import StoppedError
from snugtune.step.graphs.capturing import drop_graphs
from snugtune.trainer.checkpointer import Checkpointer
from snugtune.trainer.feeds.feed import Feed
from snugtune.trainer.state import RunState

# An engine gives only sums, so the noise of a comparison is told from so many blocks of rows.
_BLOCKS = 24


def paused(feed: Feed, checkpointer: Checkpointer, signals: list[int]) -> RunState:
    engine, state, corpus = feed.engine, feed.state, feed.data.set_aside
    assert corpus is not None
    checkpointer.save()
    state.block_losses = [
        feed.loss_sums(corpus, rows)
        for rows in np.array_split(np.arange(len(corpus)), min(_BLOCKS, len(corpus)))
    ]
    if engine.framed:
        drop_graphs(engine)
    if number := int(engine.group.max(max(signals, default=0))[0]):
        raise StoppedError(f"Stopped at step {state.steps}.", signal=number)
    return state
