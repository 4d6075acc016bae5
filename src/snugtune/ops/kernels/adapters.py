"""Up to three adapters of one rank as a single one in the products' dtype, and its gradients as theirs.

The matrices that go down are stacked. Those that go up lie on the diagonal of one that is zero elsewhere.
"""

import numpy as np
from torch import Tensor

from snugtune.ops.kernels.kernel import Kernel
from snugtune.ops.kernels.proof import Reads, Writes, random_like

MOST_ADAPTERS = 3


def places_in(down_RI: Tensor, up_OR: Tensor, heights: list[int]) -> list[Tensor]:
    """Where each adapter's two matrices lie in the joined ones: down, up, down, up."""
    rank = len(down_RI) // len(heights)
    pairs = enumerate(zip(down_RI.split(rank), up_OR.split(heights), strict=True))
    return [each for number, (down, rows) in pairs for each in (down, rows.narrow(1, number * rank, rank))]


def _join_adapters(reads: Reads, writes: Writes) -> None:
    places = places_in(writes[0], writes[1].zero_(), [len(each) for each in reads[1::2]])
    for place, matrix in zip(places, reads, strict=True):
        place.copy_(matrix)


def _part_adapters(reads: Reads, writes: Writes) -> None:
    places = places_in(reads[0], reads[1], [len(each) for each in writes[1::2]])
    for place, matrix in zip(places, writes, strict=True):
        matrix.copy_(place)


def _sample(reads: Reads, writes: Writes, random: np.random.Generator) -> tuple[Reads, Writes]:
    few_reads, few_writes = (
        [random_like(each, len(each), random) for each in side] for side in (reads, writes)
    )
    return few_reads, few_writes


join_adapters, part_adapters = Kernel(_join_adapters, _sample), Kernel(_part_adapters, _sample)
