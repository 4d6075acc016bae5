"""What T5's repaired tokens cost after a few steps, from their own rows of the head and from the unknown token's."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from running import print_header, print_row, scratch_folder

from snugtune.data.packing import Batch
from snugtune.data.prepare import prepare
from snugtune.data.schedule import Schedule
from snugtune.models.hub import quiet_libraries
from snugtune.ops.device import Device
from snugtune.spec.job import Job
from snugtune.spec.setup import Setup
from snugtune.step import optimizer
from snugtune.step.engines.building import build_engine
from snugtune.step.engines.group import Group
from snugtune.step.recipe import learning_rate
from snugtune.trainer.continuing import open_model
from snugtune.trainer.loop import own_batches

TEMPLATES = {"prompt": "Write SQL for {context}: {question}", "response": "{answer}"}
ROWS_OF_A_KIND = 24


def telling_rows(source: Path, target: Path) -> Path:
    """Some whose answer has a `<`, and some whose answer is not ASCII."""
    lines = source.read_text(encoding="utf-8").splitlines(keepends=True)
    kinds = (lambda answer: "<" in answer), (lambda answer: not answer.isascii())
    chosen = ([each for each in lines if kind(json.loads(each)["answer"])][:ROWS_OF_A_KIND] for kind in kinds)
    target.write_text("".join(line for group in chosen for line in group), encoding="utf-8")
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="JSON Lines with question, context and answer")
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--ratios", type=float, nargs="*", default=[optimizer._STARTED_ROWS_RATIO])
    parser.add_argument("--no-baseline", action="store_true")
    options = parser.parse_args()
    with scratch_folder() as folder, quiet_libraries():
        held_out = telling_rows(options.held_out, folder / "held_out.jsonl")
        job, source = open_model(
            Job(model=options.model, data=options.data, eval_data=str(held_out), **TEMPLATES)
        )
        data = prepare(job, source.facts)
        assert data.held_out is not None
        scored = Batch.of(data.held_out, np.arange(len(data.held_out)))
        pieces = np.array(data.tokenizer.convert_ids_to_tokens(scored.labels.tolist()))
        is_new = np.isin(scored.labels, data.new_token_ids)
        kinds = pieces == "<", is_new & np.char.startswith(pieces, "<0x"), ~is_new
        print_header("Start", "Rate of the new rows", "Nats for `<`", "For a byte", "For other tokens")
        cases = [(None, 1.0)] * (not options.no_baseline)
        for unknown_id, ratio in (*cases, *((data.tokenizer.unk_token_id, each) for each in options.ratios)):
            optimizer._STARTED_ROWS_RATIO = ratio
            engine = build_engine(
                source, job, Setup(), Device.named("cpu"), Group(), data.new_token_ids, unknown_id
            )
            schedule = Schedule(len(data.train), job.batch_size or 1, options.steps, job.seed)
            for step, rows in enumerate(schedule):
                batches, trained = (
                    list(own_batches(engine, data.train, rows)),
                    data.train.sizes[rows, 2].sum(),
                )
                engine.take(batches, int(trained), learning_rate(job, step, options.steps), step)
            with torch.no_grad():
                losses = engine.network.eval().token_losses(scored).numpy()
            start = "Their own rows" if unknown_id is None else "The unknown token's row"
            print_row([start, ratio, *(f"{losses[each].mean():.2f}" for each in kinds)])


if __name__ == "__main__":
    main()
