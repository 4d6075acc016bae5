"""Whether decoding steps are replayed as CUDA graphs, and what that takes."""

from snugtune.inference.generation.generate import Batching
from snugtune.inference.generation.replaying import PLAIN_STEPS, STEPS_OF_A_GRAPH
from snugtune.inference.serving.footprint import Demand, Footprint
from snugtune.machine.allocator import MIB
from snugtune.planner.cost.estimate import cublas_workspace_bytes
from snugtune.planner.problem import Problem
from snugtune.spec.setup import DTYPE_BYTES, Setup

# The plain step that checks a graph, its capture, and about as much again to make it ready.
_STEPS_FOR_A_CAPTURE = 4
# Logits in the products' dtype and in fp32, and the plain step's beside them.
_BYTES_FOR_A_LOGIT = 12
# A token's activations, the allocator's pages, and the graph itself.
_OTHER_BYTES = 96 * MIB


def share_of_launches(limit: int) -> float:
    """Of the host's time for an answer of this length, what is left with graphs."""
    return min(1.0, (PLAIN_STEPS + _STEPS_FOR_A_CAPTURE * -(-limit // STEPS_OF_A_GRAPH)) / max(1, limit))


def pool_bytes(
    setup: Setup, batching: Batching, demand: Demand, footprint: Footprint, problem: Problem
) -> int:
    """Modelled. The pool can use nothing of what reading the prompts has freed."""
    rows = demand.beams * max(map(len, batching.groups(demand.prompts, demand.limit, demand.beams)))
    is_converted = setup.quantize != "none" or setup.storage != setup.dtype
    weight = 2 * is_converted * footprint.largest_numbers * DTYPE_BYTES[setup.dtype]
    logits = rows * problem.source.facts.vocab_size * _BYTES_FOR_A_LOGIT
    return logits + weight + cublas_workspace_bytes(problem.hardware) + _OTHER_BYTES
