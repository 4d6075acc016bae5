"""Stretches of elementwise work that run as one kernel. Each is one operation to a trace, as it is in a run."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Compiler:
    is_on: bool = False
    # Why compiling failed. From then on the formulas run as they are written.
    failure: str | None = None


# For the whole process, since a GPU's backward pass runs on another thread.
COMPILER = Compiler()


@contextmanager
def compiling(is_on: bool) -> Iterator[None]:
    COMPILER.is_on = is_on
    try:
        yield
    finally:
        COMPILER.is_on = False


def one_operation(function: Callable[..., Any], shapes: Callable[..., Any]) -> Callable[..., Any]:
    """`shapes` takes the same arguments on "meta". Neither has a gradient, or changes its arguments."""
    name = shapes.__name__.lstrip("_")
    # A notebook that reloads modules comes here again.
    if not hasattr(torch.ops.snugtune, name):
        torch.library.define(f"snugtune::{name}", torch.library.infer_schema(shapes, mutates_args=()))
        torch.library.impl(f"snugtune::{name}", "default", function)
        torch.library.impl(f"snugtune::{name}", "Meta", shapes)
    return getattr(torch.ops.snugtune, name).default


def compiled(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles at the first call, once for tensors of any size."""

    @functools.cache
    def kernel() -> Callable[..., Any]:
        # Whether a CPU's loop is shared among threads must not depend on the first call's size.
        options: dict[str, Any] = {"cpp.dynamic_threads": True, "compile_threads": 1}
        # Timing rival kernels on a card would take memory that no plan has.
        options["triton.autotune_pointwise"] = False
        return torch.compile(formula, dynamic=True, options=options)

    def run(*arguments: Any) -> Any:
        if COMPILER.failure is None:
            from torch._dynamo.exc import TorchDynamoException

            try:
                # Which inputs need a gradient is no reason to compile again.
                return kernel()(*map(_detached, arguments))
            except TorchDynamoException as error:
                COMPILER.failure = str(error).strip().partition("\n")[0][:200]
        return formula(*arguments)

    return one_operation(run, formula)


def _detached(value: Any) -> Any:
    if isinstance(value, list):
        return [_detached(each) for each in value]
    return value.data if isinstance(value, torch.Tensor) else value
