"""Proofs for the modules that carry something from one token to another: attention, and a hybrid's mixers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugtune.models.passes import mixers
from snugtune.models.passes.attention_block import AttentionBlock
from snugtune.models.passes.context import Context, entered
from snugtune.models.passes.mixer_block import MixerBlock
from snugtune.models.probe.observing import Attended, Call, attention_result, observed
from snugtune.models.probe.proofs import agree, dropout_in, relative, seeded, wide_input
from snugtune.models.runtime import Runtime
from snugtune.models.traits import AttentionSite, Stream
from snugtune.ops.linear import Linear
from snugtune.ops.mixers.segments import Segments

# What the interface may be given beside a mask. `sliding_window` repeats what the mask says.
_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position", "decoder_position_ids")
# Some models scale their queries from a position on that no short input reaches.
_FAR = 10**5


def attention_site(call: Call, streams: dict[int, Stream]) -> AttentionSite | str:
    """The site, or why our attention cannot take this call. `streams` maps each stream's length to its name."""
    seen = call.attended[0]
    q, k, v, options = seen.q_BHLD, seen.k_BHSD, seen.v_BHSD, seen.options
    if others := [
        name for name, value in options.items() if isinstance(value, Tensor) and name not in _KNOWN_TENSORS
    ]:
        return f"its attention takes an extra input, {others[0]}"
    if any(each.reach is None or each.reach != seen.reach for each in call.attended) or seen.reach is None:
        return "its attention mask depends on more than the distance between two tokens"
    if len(q) != 1 or q.shape[2] not in streams or k.shape[2] not in streams:
        return "its attention regroups or adds tokens"
    return AttentionSite(
        streams[q.shape[2]],
        streams[k.shape[2]],
        seen.reach,
        max(q.shape[3], v.shape[3]),
        k.shape[1],
        float(options.get("dropout") or 0),
        bool(options.get("softcap")),
        options.get("s_aux") is not None,
    )


class _Noting(nn.Module):
    def forward(self, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, *_: Any) -> Tensor:
        self.seen = [each.transpose(0, 1)[None] for each in (q_THD, k_THD, v_THD)]
        return attention_result(self.seen[0], self.seen[2])[0]


def prove_attention_block(call: Call, runtime: Runtime) -> AttentionBlock | None:
    """Its queries, keys and values are compared, since attention itself would amplify their rounding."""
    module, hidden = call.module, call.given.get(call.hidden_at)
    if len(call.attended) != 1 or not isinstance(hidden, Tensor) or not isinstance(call.output, tuple):
        return None
    changes: dict[int | str, Any] = {call.hidden_at: wide_input(hidden)}
    if isinstance(positions := call.kwargs.get("position_ids"), Tensor):
        changes["position_ids"] = positions * _FAR
    with observed(module) as outer:
        expected = seeded(call.again, module, changes)[0]
    (seen,) = outer.children[0].attended
    module.attender = noting = _Noting()
    for block in _attention_blocks(call, seen):
        with entered(Context(pattern=NotImplemented)):
            ours = seeded(call.again, block.bind(module, runtime), changes)[0]
        if agree(ours, expected) and all(map(agree, noting.seen, (seen.q_BHLD, seen.k_BHSD, seen.v_BHSD))):
            return block
    return None


def _attention_blocks(call: Call, seen: Attended) -> list[AttentionBlock]:
    before, after = call.children[: seen.after], call.children[seen.after :]
    projections, outputs = (
        [each for each in part if isinstance(each.module, Linear)] for part in (before, after)
    )
    norms = [each for each in before if each not in projections]
    tensors, hidden = (seen.q_BHLD, seen.k_BHSD, seen.v_BHSD), call.given[call.hidden_at]
    heads, size = (tensors[0].shape[1], tensors[1].shape[1], tensors[2].shape[1]), seen.q_BHLD.shape[3]
    widths = [each.module.out_features for each in projections]
    is_usual = (
        widths in ([sum(heads) * size], [count * size for count in heads])
        and all(each.args[0] is hidden for each in projections)
        and [each.output.shape[-1] for each in norms] in ([], [size, size])
        and len(outputs) == 1
        and seen.options.get("s_aux") is None
    )
    angles = [at for at, value in call.given.items() if _are_angles(value, size)]
    return [
        AttentionBlock(
            tuple(relative(each.name, call) for each in projections),
            tuple(relative(each.name, call) for each in norms),
            relative(outputs[0].name, call),
            relative(dropout_in(after), call),
            heads,
            size,
            seen.options.get("scaling"),
            seen.options.get("softcap"),
            call.hidden_at,
            angles_at,
            len(call.output),
        )
        for angles_at in (*angles, None)
        if is_usual
    ]


def _are_angles(value: Any, head_size: int) -> bool:
    is_pair = isinstance(value, tuple) and len(value) == 2 and all(isinstance(each, Tensor) for each in value)
    return is_pair and value[0].dim() == 3 and value[0].shape[2] <= head_size


def prove_mixer(call: Call, runtime: Runtime) -> MixerBlock | None:
    module, hidden = call.module, call.given.get(call.hidden_at)
    if not isinstance(hidden, Tensor) or not (candidates := list(mixers.candidates(module))):
        return None
    hidden = torch.randn(hidden.shape) * 3
    output = call.again(module, {call.hidden_at: hidden.clone()})
    results, segments = (
        len(output) if isinstance(output, tuple) else 0,
        Segments(np.array([hidden.shape[1]]), runtime.device),
    )
    for formula in candidates:
        # A scan sums in another order.
        if agree(formula(module, hidden, segments), output[0] if results else output, 5e-4):
            return MixerBlock(formula, call.hidden_at, results)
    return None
