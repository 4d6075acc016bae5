"""Steps for DPO and KTO: each answer goes with what the starting model made of it."""

import hashlib
import math
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from snugtune.data.corpus import Corpus
from snugtune.data.packing import Batch, Ints
from snugtune.objectives.likelihood import Preference
from snugtune.spec.units import format_duration
from snugtune.trainer.checkpoints import Checkpoints
from snugtune.trainer.feeds import reference
from snugtune.trainer.feeds.feed import Feed, Lesson, own_batches
from snugtune.trainer.feeds.reference import Reference

_SECONDS_BETWEEN_REPORTS = 10
# A run with `--time` scores rows for so many times the steps that it sets out for, in case it turns out quicker.
STRETCH = 1.25


class PreferenceFeed(Feed):
    def begin(self) -> None:
        data, order, schedule = self.data, self.order, self.workload.schedule
        corpora = [data.train, *filter(None, [data.held_out, data.set_aside])]
        self._references = [
            Reference(self.engine, each, each is data.train, data.max_length) for each in corpora
        ]
        # A step at a time, and only the rows that the run will reach.
        epoch = math.ceil(schedule.examples / schedule.batch_size)
        reach = max(schedule.steps, math.ceil(STRETCH * order.job.sizings[0]) if order.deadline else 0)
        self.most_steps = reach if reach < epoch else self.most_steps
        steps = replace(schedule, steps=min(reach, epoch))
        wanted = [(self._references[0], rows) for rows in steps]
        if checks := self.workload.checks(order.job):
            wanted.append((self._references[1], checks.rows))
        if data.set_aside and order.pause_at:
            wanted.append((self._references[-1], np.arange(len(data.set_aside))))
        settings = order.plan.setup.model_dump_json(include={"dtype", "storage", "quantize"})
        facts = [order.data.digest, order.base.model_dump_json(), order.job.adapter, order.job.seed, settings]
        self._key = hashlib.sha256(repr(facts).encode()).hexdigest()
        self._path = Checkpoints(Path(order.out)).path / "reference.npz"
        reference.load(self._path, self._key, self._references)
        self._is_saved = not self.engine.group.max(any(each.lacks(rows) for each, rows in wanted))[0]
        if not self._is_saved:
            self._compute(wanted)

    def _compute(self, wanted: list[tuple[Reference, Ints]]) -> None:
        self.emit("stage", phase="scoring", stage="Scoring the answers with the starting model")
        started = reported = time.monotonic()
        for done, (each, rows) in enumerate(wanted, 1):
            each.compute(rows)
            self.engine.group.pulse += 1
            if (now := time.monotonic()) - reported > _SECONDS_BETWEEN_REPORTS:
                left, reported = format_duration((now - started) * (len(wanted) / done - 1)), now
                self.emit("stage", phase="scoring", stage=f"{done / len(wanted):.0%} scored, {left} left")
        self.state.reference_seconds = time.monotonic() - started

    def lesson(self, rows: Ints, seed: int) -> Lesson:
        self._objective.rewards.clear()
        batches = self._batches(self._references[0], rows)
        self._taken = [each for each in batches if not each.is_filler]
        return Lesson(batches, len(rows), int(self.data.train.sizes[rows, 0].sum()))

    def after_step(self) -> dict[str, float]:
        if not self._is_saved and self.engine.group.leads:
            # Only now is the run's folder sure to be open.
            reference.save(self._path, self._key, self._references)
        self._is_saved = True
        rewards = torch.cat(kept).cpu().numpy() if (kept := self._objective.rewards) else np.zeros(0)
        if self.data.train.forks is not None:
            margins = rewards[::2] - rewards[1::2]
            pairs, right, total = self.engine.group.sum(len(margins), (margins > 0).sum(), margins.sum())
            return {"preference_accuracy": right / pairs, "margin": total / pairs}
        is_bad = np.array([bad for batch in self._taken for bad in self.data.train.bad[batch.indices]], bool)
        sums = [figure for kind in (~is_bad, is_bad) for figure in (kind.sum(), rewards[kind].sum())]
        good, good_total, bad, bad_total = self.engine.group.sum(*sums)
        return {"margin": good_total / good - bad_total / bad} if good and bad else {}

    def loss_sums(self, corpus: Corpus, rows: Ints) -> tuple[float, float]:
        known = next(each for each in self._references if each.corpus is corpus)
        return self.engine.summed_loss(self._batches(known, rows)), len(rows)

    @property
    def _objective(self) -> Preference:
        objective = self.engine.network.objective
        assert isinstance(objective, Preference)
        return objective

    def _batches(self, known: Reference, rows: Ints) -> list[Batch]:
        corpus, job = known.corpus, self.order.job
        if corpus.forks is None:
            divergence = known.divergence(rows)

            def completed(batch: Batch) -> Batch:
                weights = np.where(corpus.bad[batch.indices], -(job.undesirable_weight or 1.0), 1.0)
                return replace(batch, weights=weights, reference=known.values[batch.indices, 0] + divergence)

        else:
            # The supervised term is a mean over the step's chosen tokens, and the loss is divided by its pairs.
            chosen_tokens = sum(int(corpus.sequences(row)[0][1].sum()) for row in rows)
            weight = (job.sft_weight or 0.0) * len(rows) / chosen_tokens

            def completed(batch: Batch) -> Batch:
                weights = np.where(batch.is_first_answer, weight, 0.0)
                return replace(batch, weights=weights, reference=known.values[batch.indices].ravel())

        batches = own_batches(self.engine, corpus, rows, known.is_trained_on)
        return [each if each.is_filler else completed(each) for each in batches]
