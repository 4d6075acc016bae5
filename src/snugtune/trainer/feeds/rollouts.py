"""Steps for GRPO: the training weights answer each prompt several times, and a reward ranks the answers."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from snugtune.data.corpus import Corpus
from snugtune.data.held_out import records_of
from snugtune.data.packing import Batch, Floats, Ints, pack, pack_in_order
from snugtune.data.prompting import Prompter
from snugtune.data.rewards.reward import Answer, Reward
from snugtune.data.sources import open_parts
from snugtune.data.tokens.notices import counted
from snugtune.data.trained_rows import Rows
from snugtune.inference.generation.generate import Batching, Generator
from snugtune.inference.generation.replaying import Graphs
from snugtune.objectives.grpo import advantages_of
from snugtune.ops.graphs import give_back
from snugtune.spec.findings import Finding
from snugtune.spec.using import Decoding
from snugtune.trainer.feeds.feed import Feed, Lesson

# After so many steps in a row in which no group had any spread, the run says so.
_IDLE_STEPS = 3


class RolloutFeed(Feed):
    def begin(self) -> None:
        data, job, network, setup = self.data, self.order.job, self.engine.network, self.order.plan.setup
        self._reward = Reward(job.reward)
        self._records = records_of(Rows(data.train, data.tables[0]), open_parts(job))
        self._reward.check(self._records)
        self._is_seq2seq = data.facts.is_seq2seq
        self._prompter = Prompter(data.tokenizer, is_seq2seq=self._is_seq2seq)
        # The model's generation config is left out, since the loss is that of its unchanged probabilities.
        self._generator = Generator(
            network,
            [network.runtime.device] * len(network.layers()),
            Batching(setup.sampled_rows or 1, 2**62),
            data.facts,
            data.stop_ids,
            graphs=Graphs() if setup.sampling_graphs else None,
        )
        self._start = [each.detach().clone() for each in self.engine.optimizer.parameters if job.beta]
        self._figures: dict[str, float] = {}
        self._idle_steps, self._told = 0, set[str]()

    def lesson(self, rows: Ints, seed: int) -> Lesson:
        """`rows` has each prompt's row once for each of its answers."""
        job = self.order.job
        prompts = [self.data.train.prompt_and_answer(row)[0].astype(np.int64) for row in rows]
        answers = self._sampled(prompts, seed)
        scored = [Answer(self._records[row], ids) for row, ids in zip(rows, answers, strict=True)]
        rewards = self._reward(scored, self._prompter, self.state.steps).reshape(-1, job.generations or 1)
        count = sum(map(len, answers))
        self._figures = {"reward": float(rewards.mean()), "answer_tokens": count / len(answers)}
        self._note_spread(rewards)
        batches = self.batches(prompts, answers, advantages_of(rewards))
        return Lesson(batches, count, count + sum(map(len, prompts)))

    def after_step(self) -> dict[str, float]:
        self.state.rewards.append(self._figures["reward"])
        return self._figures

    def batches(self, prompts: list[Ints], answers: list[list[int]], advantages_PG: Floats) -> list[Batch]:
        """With no KL term the loss is linear in the advantages, so equal answers go as one, and zeros not at all."""
        has_kl, alike = bool(self.order.job.beta), defaultdict[object, list[int]](list)
        for number, answer in enumerate(answers):
            alike[number if has_kl else (number // advantages_PG.shape[1], *answer)].append(number)
        sums = {numbers[0]: advantages_PG.flat[numbers].sum() for numbers in alike.values()}
        if not (kept := [number for number, total in sums.items() if total or has_kl]):
            # The optimizer still takes its step, as it would on a gradient of zero.
            return [Batch.filler(self._is_seq2seq)]
        corpus = Corpus.of([prompts[n] for n in kept], [answers[n] for n in kept], self._is_seq2seq)
        groups, weights = np.array(kept) // advantages_PG.shape[1], np.array([sums[n] for n in kept])
        batches = []
        for indices in map(np.sort, self._packed(corpus.sizes)):
            batch = Batch.of(corpus, indices, self.order.plan.setup.shared_prefix)
            counts = np.unique(groups[indices], return_counts=True)[1]
            batches.append(replace(batch, answers=counts, weights=weights[indices]))
        if not has_kl:
            return batches
        with self._as_at_the_start():
            references = self.engine.log_probabilities(batches)
        return [replace(batch, reference=each) for batch, each in zip(batches, references, strict=True)]

    def _packed(self, sizes: Ints) -> list[Ints]:
        """No micro-batch is larger than the largest that was planned, where every answer ran to the limit."""
        setup = self.order.plan.setup
        sample = self.workload.sample(setup)
        if not sample.accumulates:
            return [np.arange(len(sizes))]
        limit = max(int(each[:, 0].sum()) for each in sample.worst)
        return pack(sizes, limit, padded=True) if setup.pads else pack_in_order(sizes, limit)

    def _sampled(self, prompts: list[Ints], seed: int) -> list[list[int]]:
        decoding = Decoding(max_new_tokens=self.order.job.max_target_length, temperature=1, seed=seed % 2**32)
        found: dict[int, list[int]] = {}
        with self.engine.evaluating():
            for batch in self._generator.answers(prompts, decoding):
                found |= batch
        for finding in self._generator.findings:
            self._tell_once(finding)
        if self._generator.graphs:
            give_back()
        return [found[number] for number in range(len(prompts))]

    @contextmanager
    def _as_at_the_start(self) -> Iterator[None]:
        """The reference model is this one with the adapter that it began with."""

        def swap() -> None:
            for parameter, other in zip(self.engine.optimizer.parameters, self._start, strict=True):
                parameter.data, other.data = other.data, parameter.data

        swap()
        try:
            yield
        finally:
            swap()

    def _note_spread(self, rewards_PG: Floats) -> None:
        self._idle_steps = 0 if np.ptp(rewards_PG, axis=1).any() else self._idle_steps + 1
        if self._idle_steps < min(_IDLE_STEPS, self.order.plan.steps):
            return
        message = (
            f"In {counted(self._idle_steps, 'step')} up to step {self.state.steps + 1}, all the answers to "
            f"each prompt got the same reward, with a mean of {rewards_PG.mean():.3g}. "
            "GRPO learns only from a spread inside a group."
        )
        fix = (
            "If the model never succeeds, tune it on example answers first, raise --generations or "
            "--max-target-length, or give partial credit. If it always does, use harder prompts."
        )
        self._tell_once(Finding(code="no-reward-spread", severity="warning", message=message, fix=fix))

    def _tell_once(self, finding: Finding) -> None:
        if finding.code not in self._told:
            self._told.add(finding.code)
            self.emit("finding", finding=finding)
