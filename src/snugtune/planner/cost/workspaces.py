"""Modelled memory on a card that no trace sees: cuBLAS's workspace, and the pool of a graph that decodes."""

from snugtune.machine.allocator import MIB
from snugtune.planner.problem import Problem
from snugtune.spec.hardware import Hardware
from snugtune.spec.setup import DTYPE_BYTES, Setup

# Logits in the products' dtype and in fp32, and the plain step's beside them.
_BYTES_FOR_A_LOGIT = 12
# A token's activations, the allocator's pages, and the graph itself.
_OTHER_BYTES = 96 * MIB


def cublas_workspace_bytes(hardware: Hardware) -> int:
    """One for the forward pass's thread, and one for the backward's."""
    return 64 * MIB if int(hardware.capability or 0) in (9, 10, 12) else 17 * MIB


def pool_bytes(rows: int, largest_weight_numbers: float, setup: Setup, problem: Problem) -> int:
    """The pool can use nothing of what reading the prompts has freed."""
    is_converted = setup.quantize != "none" or setup.storage != setup.dtype
    weight = round(2 * is_converted * largest_weight_numbers * DTYPE_BYTES[setup.dtype])
    logits = rows * problem.source.facts.vocab_size * _BYTES_FOR_A_LOGIT
    return logits + weight + cublas_workspace_bytes(problem.hardware) + _OTHER_BYTES
