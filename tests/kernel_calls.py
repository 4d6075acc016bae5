"""A call of every branch of every kernel, with widths that fill no block. As a script, it makes them on a card."""

import functools
import itertools

import torch

from snugtune.machine.libraries import why_missing
from snugtune.ops.device import Device
from snugtune.ops.formats import Nf4
from snugtune.ops.kernels import activation, adapters, loss, nf4, norm, rotary

TOKENS = 5


def calls(dtype, device):
    """Each is a kernel, what it reads, what it writes, and its options."""

    def new(*shape, dtype=dtype):
        return torch.ones(shape, dtype=dtype, device=device)

    rows, wide = functools.partial(new, TOKENS), {"dtype": torch.float32}
    yield norm.norm, [rows(4100), new(4100), None], [rows(4100), rows(1, **wide)], (1e-6,)
    yield norm.norm, [rows(72), new(72, **wide), rows(72)], [rows(72), rows(1, **wide), rows(72)], (0.5,)
    for dstream in (None, rows(72)):
        yield norm.norm_backward, [rows(72), rows(72), new(72), rows(1, **wide), dstream], [rows(72)], ()

    for kind, (is_gated, is_masked) in enumerate(itertools.product((False, True), repeat=2)):
        (x, up), (dx, dup) = (rows(2 * 1030).chunk(2, 1) for _ in range(2))
        reads = [x, up if is_gated else None, rows(1033)[:, 3:] if is_masked else None]
        yield activation.activation, reads, [rows(1030)], (kind,)
        yield activation.activation_backward, [*reads, rows(1030)], [dx, dup][: 1 + is_gated], (kind,)

    # With norms, and without them on a part of the head.
    for half, weights in ((12, [new(24), new(24)]), (5, [None, None])):
        (q, k, v), joined = (rows(5, 24).split([3, 1, 1], 1) for _ in range(2))
        apart, first = [rows(3, 24), rows(1, 24), rows(1, 24)], [rows(1, half), rows(1, half), *weights]
        has_norms = weights[0] is not None
        yield rotary.rotary, [*first, q, k, None if has_norms else v], apart[: 3 - has_norms], (0.5,)
        yield (
            rotary.rotary_backward,
            [*first, *apart, *((q, k) if has_norms else (None, None))],
            joined,
            (0.5,),
        )

    for words, options in ((8300, (0.0, 0.0)), (300, (0.1, 3.0))):
        yield loss.cross_entropy, [rows(1, dtype=torch.int64)], [rows(words), rows(1, **wide)], options

    for heights in ([50], [70, 9, 20]):
        matrices = [each for height in heights for each in (new(6, 200, **wide), new(height, 6, **wide))]
        joined = [new(6 * len(heights), 200), new(sum(heights), 6 * len(heights))]
        yield adapters.join_adapters, matrices, joined, ()
        yield adapters.part_adapters, joined, matrices, ()

    if not why_missing("bitsandbytes"):
        parts = [new(*shape, dtype=kind) for shape, kind in Nf4(Device(device)).parts((10, 64))]
        yield nf4.nf4, parts, [new(640)], ()


if __name__ == "__main__":
    # As the planner would choose: bf16 from capability 8.0.
    narrow = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    for kernel, reads, writes, options in calls(narrow, "cuda"):
        kernel.launch(reads, writes, *options)
        print(kernel.name)
