"""Trying settings against each other."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from snugtune.api.inputs import rows_as_files
from snugtune.api.live import on_the_whole_device
from snugtune.api.training import request_to_train
from snugtune.data.rewards.reward import naming_reward
from snugtune.inference.evaluation.metrics import load_metrics
from snugtune.models.hub import quiet_libraries
from snugtune.monitor.peak import own_peak
from snugtune.spec.options import Name
from snugtune.spec.results import Event
from snugtune.spec.sweep import SweepResult, checked_tries
from snugtune.trainer.sweeping import sweep as sweeping


def sweep(
    model: Name,
    data: Any = None,
    tries: Mapping[str, Iterable[Any]] | list[str] | None = None,
    *,
    on_event: Callable[[Event], None] | None = None,
    **options: Any,
) -> SweepResult:
    """Try every combination of settings, stop the losers early, and finish the winner's run.

    `tries` looks like `{"lr": [1e-4, 1e-3], "rank": [8, 32]}`. The other arguments are those of `train`.
    """
    checked = checked_tries(tries, options)
    options["metric"] = load_metrics(options.get("metric"))
    with (
        on_the_whole_device(on_event) as on_event,
        own_peak(),
        quiet_libraries(),
        naming_reward(options) as options,
        rows_as_files({"data": data, **options}) as (options, files),
    ):
        return sweeping.sweep(lambda more: request_to_train(model, options | more), checked, files, on_event)
