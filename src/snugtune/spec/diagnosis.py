"""What is wrong with someone else's training script: the result of `snugtune doctor`."""

from pydantic import Field

from snugtune.spec.base import Spec
from snugtune.spec.findings import Finding
from snugtune.spec.plan import Plan


class ScriptFinding(Finding):
    file: str | None = None
    # In a notebook, counted from 1. `line` is then the line in that cell.
    cell: int | None = None
    # The share of the run that it wastes, which orders findings of one severity.
    cost: float = Field(default=1.0, exclude=True)


class Emitted(Spec):
    """What the job file from `--emit` lacks of the original."""

    # Keys and code that may change what is learned. Each also has a `not-carried` finding.
    differences: tuple[str, ...] = ()
    # Keys that only say how the original is run, logged or saved, or that ask for what snugtune does anyway.
    not_needed: tuple[str, ...] = ()

    @property
    def summary(self) -> list[str]:
        verdict = "It is the same job."
        if self.differences:
            verdict = (
                f"It differs from the original, since it does not carry over: {', '.join(self.differences)}."
            )
        rest = f"These keys are left out because snugtune does not need them: {', '.join(self.not_needed)}."
        own = (
            "snugtune chooses the precision, the quantization, the kind of AdamW and the micro-batches itself. "
            "It holds out some rows for evaluation, and keeps the checkpoint that does best on them."
        )
        return [verdict, *[rest] * bool(self.not_needed), own]


class Diagnosis(Spec):
    """Every figure is predicted. Without the model's config there are findings alone."""

    findings: tuple[ScriptFinding, ...]
    # Of the script as it is written. None where it uses kernels or a trainer that are not modelled.
    estimate: Plan | None = None
    # snugtune's own, for the same job on the same machine.
    plan: Plan | None = None
    emitted: Emitted | None = None
