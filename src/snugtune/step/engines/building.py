"""From a setup to its engine, with the model loaded."""

import importlib

from snugtune.models.assemble import assemble
from snugtune.models.source import ModelSource
from snugtune.ops.device import Device
from snugtune.spec.job import Job
from snugtune.spec.setup import Setup
from snugtune.step.engines.engine import Engine
from snugtune.step.engines.group import Group

# Each is imported only when it is wanted, since their libraries are slow to import or may be missing.
_ENGINES = {"local": "engine.Engine", "ddp": "ddp.Ddp", "fsdp": "fsdp.Fsdp", "deepspeed": "zero.Zero"}


def build_engine(
    source: ModelSource,
    job: Job,
    setup: Setup,
    device: Device,
    group: Group,
    new_token_ids: tuple[int, ...] = (),
    unknown_id: int | None = None,
) -> Engine:
    module, name = _ENGINES[setup.engine].split(".")
    kind: type[Engine] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    shard = kind.sharder(job, setup, device)
    network = assemble(
        source, job, setup, device, source.checkpoint(), new_token_ids, shard, None, unknown_id
    )
    return kind(network, group)
