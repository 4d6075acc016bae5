"""Keys and values kept from a prompt and from earlier tokens, for generating a token at a time."""

from dataclasses import dataclass

from torch import Tensor

from snugtune.ops.attention.kernels import Kernel, Scoring
from snugtune.ops.attention.pattern import Pattern


class Cache:
    """Of one attention in one layer: a row for each sequence, and a column for each token."""

    def __init__(self, rows: int, columns: int) -> None:
        self._rows, self._columns = rows, columns
        # Keys, then values. They take their widths, dtype and device from the first that are written.
        self.tensors: list[Tensor] = []

    def write(self, k_THD: Tensor, v_THD: Tensor, rows: Tensor | slice, columns: Tensor | int) -> None:
        if not self.tensors:
            # Zeros, since padding that held a NaN would pass through its mask.
            self.tensors = [
                x.new_zeros((self._rows, x.shape[1], self._columns, x.shape[2])) for x in (k_THD, v_THD)
            ]
        for kept_BHSD, x_THD in zip(self.tensors, (k_THD, v_THD), strict=True):
            kept_BHSD[rows, :, columns] = x_THD

    def move(self, sources: Tensor, targets: Tensor, used: int) -> None:
        """Copies rows over other rows, as far as the column `used`."""
        for kept_BHSD in self.tensors:
            here = kept_BHSD.device
            kept_BHSD[targets.to(here), :, :used] = kept_BHSD[sources.to(here), :, :used]


@dataclass(frozen=True)
class Filling:
    """Attention over whole prompts, which leaves each token's key and value at its place in the cache."""

    pattern: Pattern
    cache: Cache
    rows_T: Tensor
    columns_T: Tensor

    def attend(self, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, scoring: Scoring) -> Tensor:
        self.cache.write(k_THD, v_THD, self.rows_T, self.columns_T)
        return self.pattern.attend(q_THD, k_THD, v_THD, scoring)


@dataclass(frozen=True)
class Recalling:
    """Attention of one token in each of the cache's first rows, over as many columns as the bias has."""

    cache: Cache
    kernel: Kernel
    bias: Tensor
    # For a graph, whose bias has columns to spare: the token's own.
    column_1: Tensor | None = None

    def attend(self, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, scoring: Scoring) -> Tensor:
        """The token's own key and value go into its column, which is otherwise the last of those."""
        if self.column_1 is None:
            self.cache.write(k_THD, v_THD, slice(len(q_THD)), self.bias.shape[-1] - 1)
        else:
            self.cache.write(k_THD[:, :, None], v_THD[:, :, None], slice(len(q_THD)), self.column_1)
        return self.recall(q_THD, scoring)

    def recall(self, q_BHD: Tensor, scoring: Scoring) -> Tensor:
        k_BHSD, v_BHSD = (kept[: len(q_BHD), :, : self.bias.shape[-1]] for kept in self.cache.tensors)
        # Heads that share their keys pass as several queries of one head, so that no key is repeated.
        q_BHGD = q_BHD.unflatten(1, (k_BHSD.shape[1], -1))
        bias = self.bias.to(q_BHD.device)
        return self.kernel(q_BHGD, k_BHSD, v_BHSD, bias, False, scoring, 0).flatten(1, 2)
