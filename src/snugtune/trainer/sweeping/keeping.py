"""The frozen model, kept in memory from one trial to the next, which then only needs new adapters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from torch import Tensor, nn

from snugtune.inference.serving.loaded import free_memory
from snugtune.models.network import Network
from snugtune.models.passes.linear import new_adapter
from snugtune.ops.device import TORCH_DTYPES
from snugtune.ops.linear import Linear
from snugtune.spec.job import Job
from snugtune.spec.sweep import ADAPTER_SETTINGS, RECIPE_SETTINGS
from snugtune.step.engines.engine import Engine
from snugtune.step.engines.group import Group
from snugtune.trainer.state import Order

_MAY_DIFFER = {*RECIPE_SETTINGS, *ADAPTER_SETTINGS, "epochs", "max_steps", "batch_size", "resized"}


@dataclass
class _Kept:
    network: Network
    # The change to the head's new rows, before any step.
    first_rows: Tensor | None

    def suits(self, order: Order) -> bool:
        runtime = self.network.runtime
        jobs = [job.model_dump(exclude=_MAY_DIFFER) for job in (runtime.job, order.job)]
        return jobs[0] == jobs[1] and runtime.setup == order.plan.setup

    def started_anew(self, job: Job) -> Network:
        network = self.network
        runtime = network.runtime = replace(network.runtime, job=job)
        for name, layer in list(network.model.named_modules()):
            if isinstance(layer, Linear) and (old := layer.adapter):
                layer.adapter = new_adapter(name, layer, runtime, old.dropout, is_idle=not old.scale)
                for matrix in (layer.adapter.down_RI, layer.adapter.up_OR):
                    matrix.data = matrix.data.to(TORCH_DTYPES[runtime.setup.adapter_storage])
        if network.new_rows is not None and self.first_rows is not None:
            network.new_rows.change_ND = nn.Parameter(self.first_rows.clone())
        return network.train()


_SHELF = ContextVar[list[_Kept] | None]("shelf", default=None)


@contextmanager
def model_kept() -> Iterator[None]:
    shelf: list[_Kept] = []
    token = _SHELF.set(shelf)
    try:
        yield
    finally:
        _SHELF.reset(token)
        shelf.clear()
        free_memory()


def kept_or_loaded(order: Order, group: Group, load: Callable[[], Engine]) -> Engine:
    if (shelf := _SHELF.get()) is None:
        return load()
    if shelf and not shelf[0].suits(order):
        shelf.clear()
    # Reference cycles still hold the optimizer's state of the previous trial.
    free_memory()
    if shelf:
        return Engine(shelf[0].started_anew(order.job), group)
    engine = load()
    if _has_only_linear_adapters(network := engine.network) and not order.job.adapter:
        rows = network.new_rows
        shelf.append(_Kept(network, None if rows is None else rows.change_ND.detach().clone()))
    return engine


def _has_only_linear_adapters(network: Network) -> bool:
    layers = [each for each in network.model.modules() if isinstance(each, Linear) and each.adapter]
    return 0 < len(layers) == len(network.adapters())
