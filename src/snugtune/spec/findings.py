"""Something that the user should know about their data, plan or run."""

from typing import Literal, get_args

from snugtune.spec.base import Spec

Severity = Literal["error", "warning", "note"]


class Finding(Spec):
    code: str
    severity: Severity
    message: str
    fix: str = ""
    line: int | None = None


def gravest_first(finding: Finding) -> int:
    """A key for sorting."""
    return get_args(Severity).index(finding.severity)
