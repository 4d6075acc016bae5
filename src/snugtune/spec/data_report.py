"""What would be trained on: the result of `snugtune data`."""

from pydantic import Field

from snugtune.spec.base import Sparse, Spec
from snugtune.spec.findings import Finding
from snugtune.spec.job import Objective


class Segment(Spec):
    """A run of tokens that all carry a loss, or all do not."""

    text: str
    trained: bool
    # Whether training makes them less likely.
    is_rejected: bool = False


class ShownExample(Sparse):
    """One example, decoded from the ids that training gets, special tokens included."""

    context: str
    trained: str
    # The answer that DPO or KTO trains away from.
    rejected: str | None = None
    segments: tuple[Segment, ...] = Field(default=(), exclude=True)


class LengthBin(Spec):
    """How many examples have from `shortest` to `longest` tokens, both included."""

    shortest: int
    longest: int
    examples: int


class DataReport(Spec):
    """The counts describe the training data before its split. Excluded fields serve the terminal alone."""

    shape: str
    objective: Objective = "sft"
    examples: int
    # Split off from `examples`, or read from a validation file of their own.
    held_out: int
    dropped: int
    truncated: int
    tokens: int
    trained_tokens: int
    max_length: int
    max_target_length: int | None
    findings: tuple[Finding, ...]
    shown: tuple[ShownExample, ...]
    held_out_is_split: bool = Field(default=False, exclude=True)
    histogram: tuple[LengthBin, ...] = Field(default=(), exclude=True)
