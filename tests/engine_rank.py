"""One of two ranks that take every engine through a few steps. Run as: RANK FOLDER."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from feedback import begun_feed
from tiny import make_corpus, open_job

from snugtune.ops.device import Device
from snugtune.spec.setup import Setup
from snugtune.step.engines.building import build_engine
from snugtune.step.engines.group import Group
from snugtune.trainer.feeds.feed import own_batches

SHAPES = [(9, 2), (3, 200), (14, 7), (5, 5), (30, 12), (8, 3), (6, 6)]
# Uneven shares, then a step that leaves one rank with nothing.
STEPS = [[0, 1, 2, 3, 4], [5], [6, 0, 2], [1, 4, 5, 3]]


def build(case, group):
    job, source = open_job(case["folder"], **{"weight_decay": 0.1, "max_grad_norm": 0.5, **case["job"]})
    setup = Setup(**case["setup"]) if group.size > 1 else Setup(**case["setup"]).on_one_device()
    return build_engine(source, job, setup, Device("cpu"), group, new_token_ids=(5, 9), unknown_id=2)


def learn(engine, steps, lr=0.003):
    corpus = make_corpus(SHAPES, engine.network.model.config.is_encoder_decoder)
    updates = [
        engine.take(
            list(own_batches(engine, corpus, np.array(rows))), int(corpus.sizes[rows, 2].sum()), lr, seed=0
        )
        for rows in steps
    ]
    scored = engine.summed_loss(own_batches(engine, corpus, np.arange(len(SHAPES))))
    return [figure for update in updates for figure in update[:2]] + [scored]


def learn_from_feedback(case, group):
    """Against a reference that the ranks have computed between them."""
    setup = Setup(**case["setup"]) if group.size > 1 else Setup(**case["setup"]).on_one_device()
    feed, figures = begun_feed(case["folder"], case["data"], setup, group, **case["job"]), []
    for rows in STEPS:
        batches, divisor, _ = feed.lesson(np.array(rows), seed=0)
        figures += [
            *feed.engine.take(batches, divisor, 0.003, seed=0)[:2],
            feed.after_step().get("margin", 0),
        ]
    return figures


def saved_state(engine, path):
    fetches = engine.weights() | engine.optimizer_state()
    engine.group.lend(
        fetches, lambda lent: torch.save({key: fetch().clone() for key, fetch in lent.items()}, path)
    )
    engine.group.sum(0)
    return torch.load(path).items()


def run_case(case, group, path):
    """Half of the steps, and the rest on a new engine that has only the first one's saved state."""
    first = build(case, group)
    figures = learn(first, STEPS[:2])
    state, second = saved_state(first, path), build(case, group)
    second.restore(state)
    held = sum(
        (
            getattr(each, "ds_tensor", None)
            if hasattr(each, "ds_id")
            else getattr(each, "_local_tensor", each)
        ).numel()
        for each in second.network.parameters()
    )
    return {"figures": figures + learn(second, STEPS[2:]), "held": held}


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    cases = json.loads((folder / "cases.json").read_text())
    os.environ |= {"LOCAL_RANK": str(rank), "DS_ACCELERATOR": "cpu"}
    dist.init_process_group(
        "gloo",
        init_method=(folder / "meeting").as_uri(),
        rank=rank,
        world_size=2,
        timeout=timedelta(seconds=120),
    )
    for name, case in cases.items():
        group = Group(rank, 2)
        result = (
            learn_from_feedback(case, group)
            if "data" in case
            else run_case(case, group, folder / f"{name}.pt")
        )
        (folder / f"{name}.{rank}.json").write_text(json.dumps(result))
    os._exit(0)
