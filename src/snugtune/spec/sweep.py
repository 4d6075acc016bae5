"""What a sweep is asked to try, and what it reports."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from snugtune.spec.base import Shown, Spec
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.options import validated
from snugtune.spec.other_names import hint_for
from snugtune.spec.results import TrainResult

# These change neither a step's memory nor its time.
RECIPE_SETTINGS = ("lr", "alpha", "rslora", "lora_plus", "schedule", "warmup", "weight_decay")
ADAPTER_SETTINGS = ("rank", "dora")
# Any other setting would change the rows, their tokens or the meaning of the loss, so trials could not be compared.
_MAY_BE_TRIED = (
    *RECIPE_SETTINGS,
    *ADAPTER_SETTINGS,
    *("batch_size", "epochs", "max_steps", "max_grad_norm", "label_smoothing", "dropout", "lora_dropout"),
    *("method", "targets", "expert_rank", "freeze_embeddings", "optimizer", "quantize"),
)
_MOST_TRIALS = 64
LEDGER_FILE = "sweep.json"
_EXAMPLE = "Write it as KEY=A,B, such as --try lr=1e-4,1e-3."

# Each setting with its checked values.
Tries = dict[str, list[Any]]


class Trial(Spec):
    settings: dict[str, Any]
    # On the rows set aside, after `steps` steps. For the winner, that is in the last round. None if it failed.
    loss: float | None = None
    steps: int | None = None
    is_best: bool = False
    # Its loss less the winner's in the same round, the 95% interval of that, and whether it may be noise.
    behind: float | None = None
    interval: tuple[float, float] | None = None
    within_noise: bool | None = None
    failure: str | None = None
    out: str

    @property
    def outcome(self) -> str:
        if self.is_best or self.behind is None:
            return "won" if self.is_best else f"failed: {self.failure}"
        return f"{self.behind:+.4f} against the winner, {'within noise' if self.within_noise else 'clearly worse'}"


class SweepResult(Shown):
    format_version: int = 1
    trials: tuple[Trial, ...]
    best: dict[str, Any]
    # The winner's run folder.
    out: str
    # How many rows were set aside to choose on.
    rows: int
    verdict_text: str
    report: str
    # The winner's finished run, whose evaluation is on other rows.
    run: TrainResult

    def __fspath__(self) -> str:
        """So that it is accepted wherever the winner's run is."""
        return self.out


def checked_tries(given: Any, options: Mapping[str, Any]) -> Tries:
    """`given` maps settings to their values, or is a list of texts such as "lr=1e-4,1e-3"."""
    tries: Tries = {}
    for name, values in _pairs(given):
        key = name.strip().lstrip("-").replace("-", "_")
        flag = key.replace("_", "-")
        if key not in _MAY_BE_TRIED:
            why = "trials would not be comparable" if key in Job.model_fields else "there is no such setting"
            raise InputError(
                f"--try cannot vary {flag[:60]}: {why}.",
                f"{hint_for(key, _MAY_BE_TRIED)}It can vary: {', '.join(_MAY_BE_TRIED).replace('_', '-')}.",
            )
        if key in tries or options.get(key) is not None:
            other = "another --try" if key in tries else f"--{flag}"
            raise InputError(f"--try {flag} and {other} both set it.", "Leave one out.")
        if len(values) > _MOST_TRIALS:
            raise InputError(f"--try {flag} has over {_MOST_TRIALS} values.", "Try fewer.")
        checked = [_checked(key, value) for value in values]
        tries[key] = [each for place, each in enumerate(checked) if each not in checked[:place]]
        if not tries[key]:
            raise InputError(f"--try {flag} has no values.", _EXAMPLE)
    return tries


def grid_of(tries: Tries) -> list[dict[str, Any]]:
    """Every combination."""
    if not tries:
        raise InputError("A sweep needs something to try.", "Add, for example: --try lr=1e-4,3e-4,1e-3")
    if (count := math.prod(map(len, tries.values()))) > _MOST_TRIALS:
        raise InputError(
            f"That makes {count:,} trials, and a sweep takes up to {_MOST_TRIALS}.", "Try fewer."
        )
    return [dict(zip(tries, values, strict=True)) for values in itertools.product(*tries.values())]


def settings_text(settings: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, list):
            return "+".join(value)
        return f"{value:g}" if isinstance(value, float) else str(value).lower()

    return " ".join(f"{key.replace('_', '-')}={shown(value)}" for key, value in settings.items())


def refuse_sweep_folder(folder: Path) -> None:
    """Where a run is asked for. With `--lr auto`, a folder becomes a run once a rate has won."""
    if any(os.path.lexists(folder / name) for name in ("job.yaml", "config.json")):
        return
    for sweep in folder, folder / "sweep":
        if os.path.lexists(sweep / LEDGER_FILE) and any(sweep.glob("trial-*/job.yaml")):
            finished = " or ".join(sorted(str(each.parent) for each in sweep.glob("trial-*/model")))
            raise InputError(
                f"{folder} holds a sweep, and each of its trials is a run of its own.",
                f"Give the one that has finished: {finished}"
                if finished
                else "None has finished. Run the sweep's command again, with --resume.",
            )


def _pairs(given: Any) -> Iterable[tuple[str, list[Any]]]:
    if isinstance(given, Mapping):
        items = list(given.items())
    else:
        texts = given if isinstance(given, list | tuple) else [] if given is None else [given]
        for text in (str(each) for each in texts if "=" not in str(each)):
            raise InputError(f"--try {text[:60]} has no values.", _EXAMPLE)
        items = [str(each).partition("=")[::2] for each in texts]
    for name, values in items:
        if isinstance(values, str):
            values = [each.strip() for each in values.split(",") if each.strip()]
        is_several = isinstance(values, Iterable)
        yield str(name), list(itertools.islice(values, _MOST_TRIALS + 1)) if is_several else [values]


def _checked(key: str, value: Any) -> Any:
    # Commas separate the trials, so the layers of one trial are joined with a plus.
    value = value.split("+") if key == "targets" and isinstance(value, str) else value
    if value is None:
        raise InputError(
            f"--try {key.replace('_', '-')} has None among its values.", "Give the value itself."
        )
    job = validated(Job, {"model": "any", key: value}, lambda _: f"--try {key.replace('_', '-')}", "sweep")
    return job.model_dump(mode="json")[key]
