"""The gated delta rule on flash-linear-attention's kernels, once they have reproduced the plain form.

Like the plain form it keeps only its inputs, and goes a few examples at a time to bound its scratch memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from snugtune.ops.fusing import one_operation
from snugtune.ops.mixers.pieces import run_backward, run_forward
from snugtune.ops.mixers.segments import Run, Segments
from snugtune.spec.errors import cause_of

Result = TypeVar("Result")

# Examples that end inside a chunk, after one token, and after several chunks.
_PROBE_LENGTHS = (30, 1, 135)
# Of each result's length. Rounding gives a tenth of it or less, and a state that leaks gives ten times as much.
_TOLERANCES = {torch.bfloat16: 0.05, torch.float16: 0.02}


@dataclass
class Fla:
    # Why the kernels cannot be used. From then on the plain form runs.
    failure: str | None = None
    proven: set[Any] = field(default_factory=set)


# For the whole process, since a GPU's backward pass runs on another thread.
FLA = Fla()


def takes(inputs: Sequence[Tensor]) -> bool:
    """The kernels would round fp32 to fewer bits."""
    return inputs[2].dtype in _TOLERANCES


class FlaDeltaRule(torch.autograd.Function):
    """It falls back inside, so that a checkpointed layer saves the same tensors before and after a failure."""

    @staticmethod
    def forward(ctx: Any, segments: Segments, *inputs: Tensor) -> Tensor:
        ctx.segments, runs = segments, segments.runs
        ctx.save_for_backward(*inputs)
        if segments.device.is_traced:
            return _traced_forward(list(inputs), _sizes(runs))
        _prove(inputs, segments)
        return _either(lambda: _forward(inputs, runs), lambda: _plain(inputs, segments)[0])

    @staticmethod
    def backward(ctx: Any, dy_THV: Tensor) -> tuple[Tensor | None, ...]:
        inputs, segments = ctx.saved_tensors, ctx.segments
        if segments.device.is_traced:
            return None, *_traced_backward(list(inputs), _sizes(segments.runs), dy_THV)
        return None, *_either(
            lambda: _backward(inputs, segments.runs, dy_THV),
            lambda: _plain_backward(inputs, segments, dy_THV),
        )


def _kernel(inputs: Sequence[Tensor], run: Run) -> Tensor:
    query, key, value, strength, log_decay = (each.unsqueeze(0) for each in inputs)
    y_1THV, _ = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(
        query,
        key,
        value,
        g=log_decay.squeeze(3),
        beta=strength.squeeze(3),
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=run.bounds,
        # Left to itself, it would wait for the card to work these out.
        chunk_indices=run.chunks,
    )
    return y_1THV.squeeze(0)


def _forward(inputs: Sequence[Tensor], runs: list[Run]) -> Tensor:
    y_THV = _fla_delta_rule(list(inputs), [])
    for run in runs:
        y_THV[run.rows] = _kernel([each[run.rows] for each in inputs], run)
    return y_THV


def _backward(inputs: Sequence[Tensor], runs: list[Run], dy_THV: Tensor) -> list[Tensor]:
    gradients = _fla_delta_rule_backward(list(inputs), [], dy_THV)

    def fill(run: Run) -> None:
        leaves = [each[run.rows].detach().requires_grad_() for each in inputs]
        with torch.enable_grad():
            parts = torch.autograd.grad(_kernel(leaves, run), leaves, dy_THV[run.rows])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient[run.rows] = part

    for run in runs:
        fill(run)
    return gradients


def _plain(inputs: Sequence[Tensor], segments: Segments) -> tuple[Tensor, Tensor]:
    return run_forward("delta", list(inputs), segments.position_T)


def _plain_backward(inputs: Sequence[Tensor], segments: Segments, dy_THV: Tensor) -> list[Tensor]:
    return run_backward("delta", list(inputs), segments.position_T, dy_THV, _plain(inputs, segments)[1])


def _either(kernel: Callable[[], Result], plain: Callable[[], Result]) -> Result:
    if FLA.failure is None:
        try:
            return kernel()
        except torch.OutOfMemoryError:
            raise
        # Importing, compiling and launching each have errors of their own.
        except Exception as error:
            FLA.failure = cause_of(error)
    return plain()


def _prove(inputs: Sequence[Tensor], segments: Segments) -> None:
    """The kernels are compiled and tuned for each number and width of heads, so each is proven by itself."""
    kind = (inputs[2].device, *((each.shape[1:], each.dtype) for each in inputs))
    if kind in FLA.proven:
        return
    # A checkpoint around this call must not count the probe's saved tensors as its own.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    with torch.inference_mode(False), torch.no_grad(), unhooked:
        _either(lambda: _compare(inputs, segments), lambda: None)
    FLA.proven.add(kind)
    # Tuning takes a block of 256 MiB, which later tensors would be cut from and pin.
    torch.cuda.empty_cache()


def _compare(like: Sequence[Tensor], segments: Segments) -> None:
    probe, random = Segments(np.array(_PROBE_LENGTHS), segments.device), np.random.default_rng(0)
    shapes = [(sum(_PROBE_LENGTHS), *each.shape[1:]) for each in like]
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes[:3]]
    # Slow decays, so that a state lasts into later chunks, and would into later examples.
    arrays += [random.random(shapes[3], np.float32), -0.02 * random.random(shapes[4], np.float32)]
    inputs = [probe.device.put(array).to(each.dtype) for array, each in zip(arrays, like, strict=True)]
    dy_THV = probe.device.put(random.standard_normal(shapes[2], np.float32)).to(like[2].dtype)
    found = [_forward(inputs, probe.runs), *_backward(inputs, probe.runs, dy_THV)]
    expected = [_plain(inputs, probe)[0], *_plain_backward(inputs, probe, dy_THV)]
    names = ["result", *(f"{name}' gradient" for name in "queries keys values strengths decays".split())]
    for name, theirs, ours in zip(names, found, expected, strict=True):
        error, length = (theirs.float() - ours).norm().item(), ours.float().norm().item()
        # Written so that NaN fails.
        if not error <= _TOLERANCES[like[2].dtype] * length:
            raise ArithmeticError(f"the {name} differs from plain PyTorch's by {error / length:.0%}")


def _sizes(runs: list[Run]) -> list[int]:
    """Each run's tokens and then its chunks, for the cost rule."""
    return [size for run in runs for size in (run.rows.stop - run.rows.start, len(run.chunks))]


def _fla_delta_rule(inputs: list[Tensor], sizes: list[int]) -> Tensor:
    return inputs[2].new_empty(inputs[2].shape)


def _fla_delta_rule_backward(inputs: list[Tensor], sizes: list[int], dy_THV: Tensor) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in inputs]


def _only_traced(*_: Any) -> None:
    raise NotImplementedError("This operation only stands for flash-linear-attention's kernels in a trace.")


_traced_forward = one_operation(_only_traced, _fla_delta_rule)
_traced_backward = one_operation(_only_traced, _fla_delta_rule_backward)
