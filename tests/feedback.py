"""Small data with feedback, and a feed for it with no run around it."""

import json
from types import SimpleNamespace

import numpy as np
import torch
from tiny import open_job

from snugtune.data.objective import with_objective
from snugtune.data.prepare import prepare
from snugtune.ops.device import Device
from snugtune.planner.workload import Workload
from snugtune.spec.setup import Setup
from snugtune.step.engines.building import build_engine
from snugtune.step.engines.group import Group
from snugtune.trainer.feeds.choosing import FEEDS
from snugtune.trainer.resuming import stamp_of
from snugtune.trainer.state import RunState


def pairs(count):
    return [
        {
            "prompt": f"Say {'so ' * (n % 4)}{n}.",
            "chosen": f"Yes{'!' * (n % 3)}",
            "rejected": f"No{' no' * (n % 5)}",
        }
        for n in range(count)
    ]


def labelled(count):
    sides = ((row, ("chosen", "rejected")[n % 3 == 0]) for n, row in enumerate(pairs(count)))
    return [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"} for row, side in sides
    ]


def save_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def begun_feed(folder, data, setup=None, group=None, device="cpu", **settings):
    """Its reference is the model as it was loaded, and its trained weights have then moved away from that."""
    job, source = open_job(folder, data=data, **{"eval": False, "epochs": 1, **settings})
    job, setup = with_objective(job), setup or Setup()
    prepared = prepare(job, source.facts)
    job = job.model_copy(update={"max_target_length": prepared.max_target_length})
    engine = build_engine(source, job, setup, Device.named(device), group or Group())
    plan = SimpleNamespace(setup=setup, steps=9)
    order = SimpleNamespace(
        job=job, plan=plan, data=stamp_of(prepared), base=setup, out=data, deadline=None, pause_at=None
    )
    workload, state = Workload.of(job, prepared), RunState(data=order.data)
    feed = FEEDS[job.objective](engine, prepared, workload, order, state, lambda *_, **__: None)
    feed.begin()
    random, moved = torch.Generator().manual_seed(1), {}
    for name, fetch in sorted(engine.weights().items()):
        value = fetch().cpu()
        moved[name] = value + torch.randn(value.shape, generator=random) * (
            0.05 if job.method == "lora" else 0.01
        )
    engine.restore(moved.items())
    return feed


def step_of(feed, batches=None, count=None):
    """The loss and the gradients of a step on every row, in the form that `tiny.assert_same` takes."""
    if batches is None:
        batches, count, _ = feed.lesson(np.arange(len(feed.data.train)), seed=0)
    loss, _ = feed.engine.accumulate(batches, 0.0, 0, trained=count).tolist()
    gradients = {
        name: each.grad.float().cpu() for name, each in feed.engine.network.trained_parameters().items()
    }
    feed.engine.discard_gradients()
    return loss, gradients
