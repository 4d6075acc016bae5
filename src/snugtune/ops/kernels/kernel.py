"""What every kernel shares: the switch, the proof before its first use, and the way back to its plain form.

A kernel only fills tensors that its caller has made, so a trace allocates exactly as a run does.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from snugtune.ops.kernels.proof import Reads, Sampler, Writes, few_rows, prove
from snugtune.spec.errors import cause_of
from snugtune.spec.setup import Kernels


@dataclass
class Switch:
    is_on: bool = False
    # Why a kernel cannot be used. From then on the plain forms of all of them run.
    failure: str | None = None
    proven: set[Any] = field(default_factory=set)


# For the whole process, since a GPU's backward pass runs on another thread.
KERNELS = Switch()
_PLAIN_FORMS: dict[str, Callable[..., None]] = {}


@contextmanager
def using_kernels(kernels: Kernels) -> Iterator[None]:
    earlier, KERNELS.is_on = KERNELS.is_on, kernels == "triton"
    try:
        yield
    finally:
        KERNELS.is_on = earlier


class Kernel:
    """`plain(reads, writes, *options)`, and the function of the same name in `programs` that does the same."""

    def __init__(self, plain: Callable[..., None], sample: Sampler = few_rows) -> None:
        self.name, self.plain, self._sample = plain.__name__.lstrip("_"), plain, sample
        self._module = f"{__package__}.programs.{plain.__module__.rpartition('.')[2]}"
        _PLAIN_FORMS[self.name] = plain

    def __call__(self, reads: Reads, writes: Writes, *options: float) -> None:
        if not writes[0].numel():
            return
        if not writes[0].is_cuda:
            torch.ops.snugtune.kernel.default(self.name, reads, writes, options)
        elif KERNELS.failure or not self._launched(reads, writes, options):
            self.plain(reads, writes, *options)

    def launch(self, reads: Reads, writes: Writes, *options: float) -> None:
        with torch.cuda.device(writes[0].device):
            getattr(import_module(self._module), self.name)(reads, writes, *options)

    def _launched(self, reads: Reads, writes: Writes, options: Sequence[float]) -> bool:
        # A program is compiled for each width and dtype, so each is proven by itself.
        layouts = (each if each is None else (each.dtype, each.shape[1:]) for each in (*reads, *writes))
        kind = (self.name, writes[0].device, *options, *layouts)
        try:
            if kind not in KERNELS.proven:
                # A proof waits for the card, which a graph cannot record.
                if torch.cuda.is_current_stream_capturing():
                    return False
                prove(self.launch, self.plain, self._sample, reads, writes, options)
                KERNELS.proven.add(kind)
            self.launch(reads, writes, *options)
        except torch.OutOfMemoryError:
            raise
        # Importing, compiling and launching each have errors of their own, and all come before anything is written.
        except Exception as error:
            cause = cause_of(error)
            KERNELS.failure = f"{self.name} ({cause})"
        return KERNELS.failure is None


def as_rows(x: Tensor) -> Tensor:
    """With two dimensions, of which the last is dense. The rows may lie apart."""
    x_TD = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    return x_TD if x_TD.stride(1) == 1 else x_TD.contiguous()


def _run_plain(name: str, reads: Reads, writes: Writes, options: Sequence[float]) -> None:
    _PLAIN_FORMS[name](reads, writes, *options)


# Off a card, a kernel is one operation for a trace to count. A notebook that reloads modules comes here again.
if not hasattr(torch.ops.snugtune, "kernel"):
    torch.library.define(
        "snugtune::kernel", "(str name, Tensor?[] reads, Tensor(a!)[] writes, Scalar[] options) -> ()"
    )
    torch.library.impl("snugtune::kernel", "default", _run_plain)
    torch.library.impl("snugtune::kernel", "Meta", lambda *_: None)
