"""Attention over flat tokens, with no padding and no copy of a shared prefix. Only a CPU has a program for it.

Both kernels first read the queries, keys and values, and then:

- `examples`: for each, its first row of queries, their count, its first place in `key_rows`, and its count of keys.
- `key_rows`: the rows of each example's keys in turn. Examples that share a prefix name the same rows.
- `bias`, or None: for each head or for all, by the key's position less the query's, with zero in the middle.
- `mask`, or None: dropout, with a row for each head and key, and a column for each of an example's queries.

The options are the scale, whether it is causal, the window or 0, the most keys of an example, and the count of scores.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugtune.ops.kernels.kernel import Kernel
from snugtune.ops.kernels.proof import Reads, Writes, random_like

# A program reads the mask a whole vector at a time.
SPARE_MASK_COLUMNS = 16
# The plain forms go by pieces, so that their scores stay inside a plan that was made for the programs.
_PIECE_SCORES = 2**17


def _pieces(
    reads: Reads, scale: float, causal: float, window: float
) -> Iterator[tuple[slice, Tensor, Tensor, Any]]:
    """For some of an example's queries: their rows, their keys' rows, their scores, and their dropout."""
    q_THD, k_THD, _, examples, key_rows, bias_HN, mask = reads[:7]
    heads = q_THD.shape[1]
    for first_query, queries, first_key, keys in examples.tolist():
        # An answer of one token is predicted from the prompt, which an earlier example may hold.
        if not queries:
            continue
        rows_S = key_rows[first_key : first_key + keys]
        for own_L in torch.arange(queries).split(max(1, _PIECE_SCORES // keys)):
            rows = slice(first_query + int(own_L[0]), first_query + int(own_L[-1]) + 1)
            ahead_LS = torch.arange(keys) - own_L[:, None] - (keys - queries) * bool(causal)
            scores_HLS = torch.einsum(
                "lhd,shd->hls", q_THD[rows] * scale, _for_each_head(k_THD[rows_S], heads)
            )
            if bias_HN is not None:
                scores_HLS += bias_HN[:, bias_HN.shape[1] // 2 + ahead_LS]
            if causal:
                scores_HLS.masked_fill_((ahead_LS > 0) | (ahead_LS <= -(window or keys)), -torch.inf)
            kept = 1 if mask is None else mask.unflatten(0, (heads, -1))[:, rows_S[None], own_L[:, None]]
            yield rows, rows_S, scores_HLS, kept


def _for_each_head(x_SHD: Tensor, heads: int) -> Tensor:
    return x_SHD.repeat_interleave(heads // x_SHD.shape[1], 1)


def _attention(reads: Reads, writes: Writes, *options: float) -> None:
    (out_THD, log_sums_TH), v_THD = writes, reads[2]
    for rows, rows_S, scores_HLS, kept in _pieces(reads, *options[:3]):
        log_sums_TH[rows] = scores_HLS.logsumexp(2).t()
        v_SHD = _for_each_head(v_THD[rows_S], len(scores_HLS))
        out_THD[rows] = torch.einsum("hls,shd->lhd", scores_HLS.softmax(2) * kept, v_SHD)


def _attention_backward(reads: Reads, writes: Writes, *options: float) -> None:
    """It also reads forward's two results, and the first one's gradient."""
    (q_THD, k_THD, v_THD), (out_THD, log_sums_TH, dout_THD), scale = reads[:3], reads[7:], options[0]
    dq_THD, dk_THD, dv_THD = (each.zero_() for each in writes)
    for rows, rows_S, scores_HLS, kept in _pieces(reads, *options[:3]):
        k_SHD, v_SHD = (_for_each_head(each[rows_S], len(scores_HLS)) for each in (k_THD, v_THD))
        weights_HLS = (scores_HLS - log_sums_TH[rows].t()[:, :, None]).exp()
        along_HL1 = (out_THD[rows] * dout_THD[rows]).sum(2).t()[:, :, None]
        dscores_HLS = (
            weights_HLS * (torch.einsum("lhd,shd->hls", dout_THD[rows], v_SHD) * kept - along_HL1) * scale
        )
        dq_THD[rows] = torch.einsum("hls,shd->lhd", dscores_HLS, k_SHD)
        for total_THD, left, right in ((dk_THD, dscores_HLS, q_THD), (dv_THD, weights_HLS * kept, dout_THD)):
            by_head_SHD = torch.einsum("hls,lhd->shd", left, right[rows])
            total_THD.index_add_(0, rows_S, by_head_SHD.unflatten(1, (k_THD.shape[1], -1)).sum(2))


# A proof's examples. The first ends inside a later block, and under causal attention the second shares its start.
_LENGTHS, _SHARED = (70, 21), 5


def _sample(
    reads: Reads, writes: Writes, random: np.random.Generator, *options: float
) -> tuple[Reads, Writes]:
    (first, second), shared = _LENGTHS, _SHARED * bool(options[1])
    rows, (bias_HN, mask) = first + second - shared, reads[5:7]

    def few(like: Tensor) -> Tensor:
        return random_like(like, rows, random).mul_(0.25)

    def normal(*shape: int) -> Tensor:
        return torch.from_numpy(random.standard_normal(shape, np.float32))

    few_reads = [
        *map(few, reads[:3]),
        torch.tensor([[0, first, 0, first], [first, second - shared, first, second]]),
        torch.from_numpy(np.r_[:first, :shared, first:rows]),
        None if bias_HN is None else normal(len(bias_HN), 2 * first - 1),
        None if mask is None else (normal(reads[0].shape[1] * rows, first + SPARE_MASK_COLUMNS) > -1).float(),
    ]
    if others := list(map(few, reads[7:])):
        _attention(few_reads, others[:2], *options)
    return [*few_reads, *others], list(map(few, writes))


class _Attention(Kernel):
    is_native_only = True

    def for_proof(self, reads: Reads, writes: Writes, options: Any) -> tuple[Any, Any, Any]:
        # The last two options are the batch's own, and so is the width of the bias and of the mask.
        options = (*options[:3], max(_LENGTHS), 0)
        layouts = (reads[0].shape[1:], reads[1].shape[1:], reads[5] is None, reads[6] is None)
        return (*options, *layouts), lambda *tensors: _sample(*tensors, *options), options


attention, attention_backward = _Attention(_attention), _Attention(_attention_backward)
