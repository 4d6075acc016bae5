"""A loss for each example, from a network that would only give the sum of a batch's losses."""

import numpy as np
import torch
from numpy.typing import NDArray

from snugtune.data.corpus import Corpus
from snugtune.data.packing import Batch, pack
from snugtune.models.network import Network
from snugtune.spec.errors import SnugtuneError


@torch.no_grad()
def example_losses(network: Network, corpus: Corpus) -> NDArray[np.float64]:
    """Summed over each example's trained tokens, with a second column for a pair's rejected answer."""
    setup, losses = network.runtime.setup, np.zeros((len(corpus), 1 if corpus.forks is None else 2))
    # The stock path holds every logit, so it takes one example at a time.
    for indices in pack(
        corpus.sizes, 1 if setup.path == "stock" else setup.micro_batch_tokens, padded=setup.pads
    ):
        batch = Batch.of(corpus, indices)
        of_tokens = network.token_losses(batch).cpu().numpy().astype(np.float64)
        losses[indices] = batch.summed(of_tokens)
    if not np.isfinite(losses).all():
        raise SnugtuneError(
            f"The model's loss is not finite in {setup.dtype}.",
            "Its weights may be damaged." if setup.dtype == "fp32" else "Add: --set dtype=fp32",
        )
    return losses
