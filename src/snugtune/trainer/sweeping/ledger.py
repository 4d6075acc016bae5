"""What a sweep has found so far, which is kept in its folder so that it can be resumed."""

import math
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from snugtune.reports.record import read_checked
from snugtune.spec.disk import replace_file
from snugtune.spec.errors import InputError, SnugtuneError
from snugtune.spec.sweep import LEDGER_FILE, settings_text


class Score(BaseModel):
    step: int
    # The summed loss and the count of each block of the rows that were set aside.
    blocks: list[tuple[float, float]]

    @property
    def loss(self) -> float:
        return math.fsum(total for total, _ in self.blocks) / math.fsum(count for _, count in self.blocks)


class Entry(BaseModel):
    settings: dict[str, Any]
    # One for each round that it took part in.
    scores: list[Score] = []
    failure: str | None = None


class Ledger(BaseModel):
    format_version: Literal[1] = 1
    entries: list[Entry]
    # How many rows were set aside.
    rows: int = 0
    winner: int | None = None
    # By all the commands so far, for `--time`.
    spent_seconds: float = 0.0

    @classmethod
    def of(cls, folder: Path, grid: list[dict[str, Any]], resume: bool) -> "Ledger":
        if not (path := folder / LEDGER_FILE).exists():
            names = ("job.yaml", "report.html", "given-data", "trial-*")
            for taken in (each for name in names for each in folder.glob(name)):
                raise InputError(f"{folder} already holds {taken.name}.", "Give another --out.")
            return cls(entries=[Entry(settings=each) for each in grid])
        if not resume:
            fix = "Add --resume to go on with it. For a new one, give another --out."
            raise InputError(f"{folder} already holds a sweep.", fix)
        ledger = read_checked(cls, path)
        if (earlier := [each.settings for each in ledger.entries]) != grid:
            raise InputError(
                f"The sweep in {folder} began with other trials: {'; '.join(map(settings_text, earlier))}.",
                "Resume with the same --try flags, or start a new sweep with another --out.",
            )
        return ledger

    def save(self, folder: Path) -> None:
        try:
            replace_file(folder / LEDGER_FILE, self.model_dump_json() + "\n")
        except OSError as error:
            message = f"{folder / LEDGER_FILE} cannot be written: {error.strerror}."
            raise SnugtuneError(message, "Check the disk, and add --resume.") from error


def trial_folder(folder: Path, number: int) -> Path:
    return folder / f"trial-{number + 1}"
