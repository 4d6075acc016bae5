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

from snugtune.ops.kernels import native
from snugtune.ops.kernels.proof import Reads, Sampler, Writes, few_rows, prove
from snugtune.spec.errors import cause_of
from snugtune.spec.setup import Kernels


@dataclass
class Switch:
    kind: Kernels = "plain"
    # Why a kernel cannot be used. From then on the plain forms of all of them run.
    failure: str | None = None
    proven: set[Any] = field(default_factory=set)

    @property
    def is_on(self) -> bool:
        return self.kind != "plain"


# For the whole process, since a GPU's backward pass runs on another thread.
KERNELS = Switch()
_BY_NAME: dict[str, "Kernel"] = {}


@contextmanager
def using_kernels(kernels: Kernels) -> Iterator[None]:
    earlier, KERNELS.kind = KERNELS.kind, kernels
    try:
        yield
    finally:
        KERNELS.kind = earlier


class Kernel:
    """`plain(reads, writes, *options)`, and the programs of the same name in `programs` and `c` that do the same."""

    # Whether a CPU runs its program whatever the switch says.
    is_native_only = False

    def __init__(self, plain: Callable[..., None], sample: Sampler = few_rows) -> None:
        self.name, self.plain, self._sample = plain.__name__.lstrip("_"), plain, sample
        self._module = f"{__package__}.programs.{plain.__module__.rpartition('.')[2]}"
        _BY_NAME[self.name] = self

    def __call__(self, reads: Reads, writes: Writes, *options: float) -> None:
        if not writes[0].numel():
            return
        if writes[0].is_cuda:
            self.run(reads, writes, options)
        else:
            torch.ops.snugtune.kernel.default(self.name, reads, writes, options)

    def run(self, reads: Reads, writes: Writes, options: Sequence[float]) -> None:
        is_native = (KERNELS.kind == "c" or self.is_native_only) and native.has_program(self.name)
        if (
            KERNELS.failure
            or not (writes[0].is_cuda or is_native)
            or not self._launched(reads, writes, options)
        ):
            self.plain(reads, writes, *options)

    def launch(self, reads: Reads, writes: Writes, *options: float) -> None:
        if not writes[0].is_cuda:
            native.launch(self.name, reads, writes, *options)
            return
        with torch.cuda.device(writes[0].device):
            getattr(import_module(self._module), self.name)(reads, writes, *options)

    def for_proof(
        self, reads: Reads, writes: Writes, options: Sequence[float]
    ) -> tuple[Any, Sampler, Sequence[float]]:
        """What tells this call from others that need a proof of their own, and that proof's tensors and options."""
        # A program is compiled for each width and dtype, or takes other branches for it.
        layouts = (each if each is None else (each.dtype, each.shape[1:]) for each in (*reads, *writes))
        return (*options, *layouts), self._sample, options

    def _launched(self, reads: Reads, writes: Writes, options: Sequence[float]) -> bool:
        traits, sample, sampled_options = self.for_proof(reads, writes, options)
        kind = self.name, writes[0].device, traits
        try:
            if kind not in KERNELS.proven:
                # A proof waits for the card, which a graph cannot record.
                if writes[0].is_cuda and torch.cuda.is_current_stream_capturing():
                    return False
                prove(self.launch, self.plain, sample, reads, writes, sampled_options)
                KERNELS.proven.add(kind)
            self.launch(reads, writes, *options)
        except (torch.OutOfMemoryError, MemoryError):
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


def dense_heads(x_THD: Tensor) -> Tensor:
    """Only the tokens may lie apart."""
    return x_THD if x_THD.stride()[1:] == (x_THD.shape[2], 1) else x_THD.contiguous()


def _run(name: str, reads: Reads, writes: Writes, options: Sequence[float]) -> None:
    _BY_NAME[name].run(reads, writes, options)


# Off a card, a kernel is one operation for a trace to count. A notebook that reloads modules comes here again.
if not hasattr(torch.ops.snugtune, "kernel"):
    torch.library.define(
        "snugtune::kernel", "(str name, Tensor?[] reads, Tensor(a!)[] writes, Scalar[] options) -> ()"
    )
    torch.library.impl("snugtune::kernel", "default", _run)
    torch.library.impl("snugtune::kernel", "Meta", lambda *_: None)
