"""What replaying decoding steps as CUDA graphs saves."""

from snugtune.inference.generation.replaying import PLAIN_STEPS, STEPS_OF_A_GRAPH

# The plain step that checks a graph, its capture, and about as much again to make it ready.
_STEPS_FOR_A_CAPTURE = 4


def share_of_launches(limit: int) -> float:
    """Of the host's time for an answer of this length, what is left with graphs."""
    return min(1.0, (PLAIN_STEPS + _STEPS_FOR_A_CAPTURE * -(-limit // STEPS_OF_A_GRAPH)) / max(1, limit))
