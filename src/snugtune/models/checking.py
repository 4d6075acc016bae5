"""The check on loading: packed examples against each alone on the model's untouched forward, token by token."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from snugtune.data.corpus import Corpus
from snugtune.data.packing import Batch
from snugtune.models.experts import routers
from snugtune.models.network import Network
from snugtune.models.stock import own_logits
from snugtune.models.t5 import T5Backbone
from snugtune.spec.errors import OverflowedError, SnugtuneError

# The most tokens of each example. Unlike lengths bring in padding.
_LENGTHS = (32, 13, 22)
# In nats, for a token's loss, or as a share of it above one nat. By the dtype that rounds most.
_TOLERANCES = {"fp32": 2e-3, "fp16": 0.1, "bf16": 0.5}
# The same kernels on the same shapes round alike, so a leak shows in any dtype.
_LEAK_TOLERANCE = 1e-3
_ROUTED_SHARE = 0.75


@torch.no_grad()
def check_backbone(network: Network, corpus: Corpus) -> None:
    """Guards against weights, kernels or a library version under which the stand-in's proof does not hold."""
    batch, setup = _short_examples(corpus), network.runtime.setup
    is_routed = bool(routers(network.model))
    network.eval()
    try:
        ours_T = network.token_losses(batch).cpu()
        if not ours_T.isfinite().all():
            kind = OverflowedError if setup.dtype == "fp16" else SnugtuneError
            raise kind(
                f"The model's loss is not finite in {setup.dtype}, before any training.",
                "Its weights may be damaged." if setup.dtype == "fp32" else "Add: --set dtype=fp32",
            )
        first = next(batch.each_alone())
        beside_others_T = network.token_losses(_with_first_reversed(batch, first)).cpu()
        later = slice(first.trained_count, None)
        tolerance = _TOLERANCES[setup.dtype] if is_routed else _LEAK_TOLERANCE
        _compare(beside_others_T[later], ours_T[later], tolerance, "beside another example", is_routed)
        theirs_T = torch.cat([_own_losses(network, each) for each in batch.each_alone()])
    finally:
        network.train()
    # T5's own forward computes in the dtype that it is stored in. In fp16 it overflows or clamps, and says nothing.
    dtypes = (setup.dtype, setup.storage) if isinstance(network.backbone, T5Backbone) else (setup.dtype,)
    if dtypes[1:] != ("fp16",):
        _compare(
            theirs_T,
            ours_T,
            max(_TOLERANCES[each] for each in dtypes),
            "with the model's own code",
            is_routed,
        )


def _own_losses(network: Network, example: Batch) -> Tensor:
    device = network.runtime.device
    with network.backbone.own_forward(untouched=True):
        logits_TV = own_logits(network.model, example, device)
    return functional.cross_entropy(logits_TV.float(), device.put(example.labels), reduction="none").cpu()


def _compare(theirs_T: Tensor, ours_T: Tensor, tolerance: float, how: str, is_routed: bool) -> None:
    errors_T = (ours_T - theirs_T).abs() / theirs_T.clamp_min(1)
    # Rounding can send a token to another expert, and so change a few losses by any amount.
    if not (errors_T.quantile(_ROUTED_SHARE) if is_routed else errors_T.max()) <= tolerance:
        worst = errors_T.argmax()
        raise SnugtuneError(
            f"The fast path gives one of this model's tokens a loss of {ours_T[worst]:.4f}, "
            f"and {how} it is {theirs_T[worst]:.4f}.",
            "Add `--set path=stock` to train it with its own code, and please report the model.",
        )


def _short_examples(corpus: Corpus) -> Batch:
    """The ends of the first examples, with every token trained."""
    sources, targets = [], []
    for number, length in enumerate(_LENGTHS):
        index = number % len(corpus)
        ids, cut = corpus.example(index)[0].astype(np.int64), int(corpus.sizes[index, 1])
        sources.append(ids[:cut][-length:])
        targets.append(ids[cut:][-length:])
    lengths, source_lengths = (
        np.array([len(each) for each in part if len(each)], np.int64) for part in (targets, sources)
    )
    trained_at = np.arange(lengths.sum())
    if not len(source_lengths):
        trained_at = np.delete(trained_at, np.cumsum(lengths) - lengths)
    return Batch(np.concatenate(targets), lengths, trained_at, np.concatenate(sources), source_lengths)


def _with_first_reversed(batch: Batch, first: Batch) -> Batch:
    tokens, source = batch.tokens.copy(), batch.source.copy()
    tokens[: len(first.tokens)], source[: len(first.source)] = first.tokens[::-1], first.source[::-1]
    return Batch(tokens, batch.lengths, batch.trained_at, source, batch.source_lengths)
