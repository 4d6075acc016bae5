"""What every kind of file offers: numbered rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snugtune.data.reading.limits import BadRow
from snugtune.spec.findings import Finding

Fields = dict[str, Any]
Rows = Iterator[tuple[int, Fields | BadRow]]


class Container(ABC):
    """One file, pair of files, sheet or hub split."""

    # What its numbers count: lines of text, or rows where there are no lines.
    unit = "line"
    # The codes of the source and target languages, where the container's name tells them.
    languages: tuple[str, str] | None = None

    def __init__(self, name: str, paths: list[Path], findings: list[Finding] | None = None) -> None:
        self.name = name
        self.paths = paths
        self.findings = findings or []

    @abstractmethod
    def rows(self) -> Rows:
        """Each row that is not blank, with the number of the line on which it starts."""

    def part(self, split: str) -> "Container | None":
        """The "validation" or "test" part that is stored in the same file, if there is one."""
        return None

    def version(self) -> str:
        """What tells its rows from others, apart from the bytes of `paths`."""
        return ""

    def note(self, code: str, message: str, fix: str = "", line: int | None = None) -> None:
        finding = Finding(code=code, severity="note", message=f"{self.name}: {message}", fix=fix, line=line)
        if finding not in self.findings:
            self.findings.append(finding)
