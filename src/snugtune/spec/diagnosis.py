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


class Diagnosis(Spec):
    """Every figure is predicted. Without the model's config there are findings alone."""

    findings: tuple[ScriptFinding, ...]
    # Of the script as it is written.
    estimate: Plan | None = None
    # snugtune's own, for the same job on the same machine.
    plan: Plan | None = None
