"""Training."""

from collections.abc import Callable
from typing import Any

from snugtune.api.inputs import rows_as_files
from snugtune.api.live import on_the_whole_device
from snugtune.data.rewards.reward import naming_reward
from snugtune.inference.evaluation.metrics import load_metrics
from snugtune.models.hub import quiet_libraries
from snugtune.monitor.peak import own_peak
from snugtune.spec.errors import InputError
from snugtune.spec.options import Name
from snugtune.spec.request import Request
from snugtune.spec.results import Event, TrainResult
from snugtune.trainer.sweeping.sweep import train_finding_lr
from snugtune.trainer.training import carry_out


def train(
    model: Name, data: Any = None, *, on_event: Callable[[Event], None] | None = None, **options: Any
) -> TrainResult:
    """Plan, train, compare with the base model, and write a run folder.

    `model` is a hub name, a folder, a job file or an earlier result. `data` and `eval_data` are each a path, a hub
    name, a list of dicts, a DataFrame or a `Dataset`, and `data` may be a list of names.
    A notebook shows the progress. Elsewhere nothing is printed, and `on_event` hears of progress and findings.
    Under torchrun every rank makes the same call, and only the first one's result has an evaluation.
    """
    options["metric"] = load_metrics(options.get("metric"))
    with (
        on_the_whole_device(on_event) as on_event,
        own_peak(),
        quiet_libraries(),
        naming_reward(options) as options,
        rows_as_files({"data": data, **options}) as (options, given_files),
    ):
        if (request := request_to_train(model, options)).finds_lr:
            return train_finding_lr(lambda more: Request.of(model, options | more), given_files, on_event)
        return carry_out(request, given_files, on_event)


def request_to_train(model: Name, options: dict[str, Any]) -> Request:
    request = Request.of(model, options)
    if request.machine.gpu:
        raise InputError(
            "--gpu names another machine, which can be planned for but not trained on.", "Leave it out."
        )
    return request
