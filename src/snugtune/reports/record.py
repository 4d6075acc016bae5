"""All that a run folder says, finished or not."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from snugtune.reports.log import RunLog
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding, gravest_first
from snugtune.spec.plan import Plan
from snugtune.spec.request import Request
from snugtune.spec.results import LabelScores
from snugtune.spec.sweep import refuse_sweep_folder

Model = TypeVar("Model", bound=BaseModel)


class Answers(BaseModel):
    prompt: str
    expected: str
    base: str
    tuned: str


class Comparison(BaseModel):
    """A summary's `eval`, with whatever scores it has."""

    # Of one source among several.
    name: str = ""
    examples: int
    answered: int = 0
    base: dict[str, Any]
    tuned: dict[str, Any]
    sources: tuple["Comparison", ...] = ()
    verdict: str | None = None
    verdict_text: str | None = None
    confusion: dict[str, dict[str, int]] = {}
    labels: tuple[LabelScores, ...] = ()
    samples: tuple[Answers, ...] = ()
    wins: tuple[Answers, ...] = ()
    losses: tuple[Answers, ...] = ()


class Summary(BaseModel):
    format_version: Literal[1]
    steps: int
    tokens: int
    train_seconds: float
    peak_bytes: int
    plan: Plan
    eval: Comparison | None = None
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]
    plan: Plan
    log: RunLog
    # None until the run has finished.
    summary: Summary | None

    @property
    def findings(self) -> list[Finding]:
        found = dict.fromkeys((*self.log.findings, *(self.summary.findings if self.summary else ())))
        return sorted(found, key=gravest_first)


def read_run(folder: Path, name: str) -> Run:
    refuse_sweep_folder(folder)
    try:
        if not (folder / "job.yaml").is_file() or not (folder / "plan.json").is_file():
            problem = "has no job.yaml and plan.json" if folder.is_dir() else "is not a folder"
            raise InputError(
                f"{folder} {problem}, so it is not a run.", "Give a folder that `snugtune train` wrote."
            )
        summary = (
            read_checked(Summary, folder / "summary.json") if (folder / "summary.json").exists() else None
        )
        plan = summary.plan if summary else read_checked(Plan, folder / "plan.json")
        return Run(name, read_settings(folder, plan), plan, RunLog.of(folder), summary)
    except OSError as error:
        raise InputError(
            f"{error.filename or folder} cannot be read: {error.strerror}.", "Check its permissions."
        ) from error


def read_settings(folder: Path, plan: Plan) -> dict[str, Any]:
    request = Request.of(folder / "job.yaml", {})
    return {
        **request.job.model_dump(mode="json"),
        **request.machine.model_dump(mode="json", exclude={"set", "gpu", "os"}),
        "hardware": plan.hardware.name,
        **{f"setup.{key}": value for key, value in plan.setup},
    }


def differences(runs: list[Run]) -> dict[str, tuple[Any, ...]]:
    """Each setting that is not the same in all, with its value in each."""
    settings = {key: tuple(run.settings[key] for run in runs) for key in runs[0].settings}
    return {key: values for key, values in settings.items() if any(each != values[0] for each in values)}


def read_checked(kind: type[Model], path: Path) -> Model:
    try:
        return kind.model_validate_json(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", "Restore the file.") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(
            f"{path} is damaged, or from a newer snugtune: {where}{': ' * bool(where)}{first['msg']}.",
            "Restore the file, or upgrade snugtune."
            + " Without it, the run is reported as unfinished." * (kind is Summary),
        ) from None
