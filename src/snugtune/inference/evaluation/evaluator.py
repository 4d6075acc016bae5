"""A run's model against its base on the same rows, with one copy of the weights in memory."""

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from snugtune.data.held_out import HeldOut, Question
from snugtune.data.prompting import answer_lengths, answer_limit
from snugtune.data.rewards.reward import Answer, Reward
from snugtune.data.tokens.notices import counted
from snugtune.data.tokens.repair import added_ids
from snugtune.inference.evaluation.comparing import SAMPLES, Performance, by_source, compare, prediction_lines
from snugtune.inference.evaluation.label_scores import can_be_held, label_findings, labels_for
from snugtune.inference.evaluation.losses import example_losses
from snugtune.inference.evaluation.metrics import Metric, measure
from snugtune.inference.evaluation.verdict import FEWEST_ROWS, NO_VERDICT
from snugtune.inference.generation.generate import Generator
from snugtune.inference.generation.held import HeldToLabels
from snugtune.inference.saved import Saved
from snugtune.inference.serving.footprint import Demand
from snugtune.inference.serving.loaded import PlannedModel, free_memory
from snugtune.inference.serving.planning import Deployment
from snugtune.machine import heap
from snugtune.spec.errors import InputError, RewardError
from snugtune.spec.findings import Finding, Severity
from snugtune.spec.hardware import Hardware
from snugtune.spec.results import Emit, Evaluation
from snugtune.spec.units import format_duration
from snugtune.spec.using import Decoding

# Longer answers than this, on average, take long to write and never match exactly, so only some are
# written, unless the user named the rows.
_SHORT_ANSWER_TOKENS, _LONG_ANSWERS = 64, 32
_SECONDS_BETWEEN_REPORTS = 10
# A few unscored samples may take this multiple of the time allowed, since showing no answer at all is worse.
_PATIENCE_FOR_SAMPLES = 3


def usual_answer_count(rows: int, mean_answer_tokens: float, is_named: bool) -> int:
    return rows if is_named or mean_answer_tokens <= _SHORT_ANSWER_TOKENS else _LONG_ANSWERS


class Evaluator:
    """Call `choose`, then `plan`, then `announce` and `run`."""

    def __init__(
        self,
        saved: Saved,
        held_out: HeldOut,
        decoding: Decoding,
        emit: Emit,
        quantize: str | None = None,
        metrics: Sequence[Metric] = (),
    ) -> None:
        self._saved, self._held_out, self._emit, self._quantize = saved, held_out, emit, quantize
        # A reward judges what the model writes freely.
        self._reward = Reward(held_out.job.reward) if held_out.job.objective == "grpo" else None
        if self._reward:
            self._reward.check([each.record for each in held_out.questions])
        self._labels = () if self._reward else labels_for(held_out.questions, saved.usage.labels)
        self._metrics, self._start = metrics, saved.start()
        is_held = decoding.hold_to_labels and can_be_held(self._labels, saved, held_out)
        self._held = HeldToLabels(self._labels, saved.prompter, saved.stop_ids) if is_held else None
        room = self._held.limit if self._held else max(saved.answer_limit, answer_limit(held_out.corpus))
        room = saved.answer_limit if self._reward else room
        self._decoding, self._limit = decoding, decoding.max_new_tokens or room
        self._mean_answer = float(np.mean(answer_lengths(held_out.corpus)))
        self._questions: list[Question] = []
        self._are_scored, self._peak_bytes = True, 0
        self._findings: list[Finding] = []
        # In the order of loading. One serves as both where its adapter can be switched on.
        self.models: list[PlannedModel] = []

    @property
    def fits(self) -> bool:
        return all(model.serving.fits for model in self.models)

    @property
    def streams(self) -> bool:
        return any(model.serving.placement.streamed for model in self.models)

    def choose(self, count: int | None) -> None:
        """The rows to answer, spread evenly through the data."""
        every = self._held_out.questions
        if count is None:
            count = usual_answer_count(
                len(every), self._mean_answer, self._held_out.is_named or bool(self._reward)
            )
        count = min(count, len(every))
        self._questions = [every[number * len(every) // count] for number in range(count)]

    def plan(self, deployment: Deployment) -> None:
        demand = Demand(self._held_out.corpus.sizes, self._lengths(), self._limit, self._decoding.beams)
        is_switchable = self._saved.adapter and not self._saved.source.replaced and not self._start
        needed = [self._saved] if is_switchable else [self._start or self._saved.base(), self._saved]
        self.models = [PlannedModel.plan(each, demand, deployment, self._quantize) for each in needed]

    def allow(self, hardware: Hardware) -> None:
        """Keeps the plan, and lets it take all that this device has."""
        for model in self.models:
            model.serving = replace(model.serving, devices=(hardware,))

    def shorten(self, seconds: float) -> bool:
        """Answers fewer rows, until that is predicted to take no longer. True if it had to."""
        before = len(self._questions), self._limit
        while self._questions and self._answering_seconds() > seconds:
            if len(self._questions) >= 2 * FEWEST_ROWS:
                self.choose(len(self._questions) // 2)
            elif self._are_scored:
                # The starts of a few answers are still worth seeing, but not worth scoring.
                self._are_scored, self._limit = False, min(self._limit, _SHORT_ANSWER_TOKENS)
                self.choose(SAMPLES)
                seconds *= _PATIENCE_FOR_SAMPLES
            else:
                self.choose(0)
        return before != (len(self._questions), self._limit)

    def announce(self, how_to_limit: str) -> None:
        if count := len(self._questions):
            time_needed = f"about {format_duration(self._answering_seconds())} (predicted)"
            self._emit(
                "stage",
                phase="evaluating",
                stage=f"Answering {counted(count, 'row')} with both models takes {time_needed}. {how_to_limit}",
            )

    def run(self, predictions: Path | None) -> Evaluation:
        saved, held_out, questions = self._saved, self._held_out, self._questions
        for finding in held_out.findings:
            self._tell(finding)
        repaired_ids = added_ids(saved.prompter.encoder)
        base, tuned = self._measured(self._rewarded(self._performances()))
        are_scored = self._are_scored and bool(questions)
        result = compare(
            held_out,
            questions,
            base,
            tuned,
            repaired_ids,
            are_scored,
            self._labels,
            held_out.job.beta or 0.1,
        )
        sources = tuple(by_source(held_out, questions * are_scored, self._labels, base, tuned))
        result = result.model_copy(update={"trained_examples": held_out.trained_examples, "sources": sources})
        if held_out.is_all_trained:
            result = result.model_copy(update=NO_VERDICT)
        written = self._write(prediction_lines(questions, base, tuned), predictions) if questions else None
        self._explain(result, is_repaired=bool(repaired_ids))
        peak_bytes = max(self._peak_bytes, self.models[-1].peak_bytes())
        return result.model_copy(
            update={"predictions": written, "peak_bytes": peak_bytes, "findings": tuple(self._findings)}
        )

    def _lengths(self) -> np.ndarray:
        return np.array([len(question.ids) for question in self._questions], np.int64)

    def _answering_seconds(self) -> float:
        # A base model's answers tend to be longer than the data's.
        tokens = round(len(self._questions) * min(self._limit, 2 * self._mean_answer))
        serving = self.models[-1].serving
        return 2 * serving.answering_seconds(self._lengths(), tokens, self._limit, self._decoding.beams)

    def _performances(self) -> list[Performance]:
        found: list[Performance] = []
        for model in self.models:
            self._emit("stage", phase="loading", stage=model.description())
            with model.loaded() as generator:
                if model.saved is self._start:
                    model.switch_on(generator)
                if not found:
                    found.append(self._perform(generator, "base"))
                if model.saved is self._saved:
                    model.switch_on(generator)
                    found.append(self._perform(generator, "tuned"))
                del generator
            self._peak_bytes = max(self._peak_bytes, model.peak_bytes())
            # The next model, or the libraries that score answers, need the room.
            free_memory()
        return found

    def _rewarded(self, models: list[Performance]) -> list[Performance]:
        """If the reward fails, the other scores and the answers are still worth having."""
        if not (self._reward and self._questions):
            return models
        records, prompter = [each.record for each in self._questions], self._saved.prompter
        try:
            return [
                replace(each, rewards=self._reward(list(map(Answer, records, each.ids)), prompter).tolist())
                for each in models
            ]
        except RewardError as error:
            self._note("metric-failed", "error", error.message, error.fix)
            return models

    def _measured(self, models: list[Performance]) -> list[Performance]:
        """With the user's metrics. If one fails, the other scores and the answers are still worth having."""
        if self._metrics and not self._questions:
            fix = "It scores answers, so it needs held-out rows that have a prompt and an answer."
            self._note("metric-failed", "error", "No row was answered, so --metric was not used.", fix)
        try:
            return [
                replace(each, metrics=measure(self._metrics, self._questions, each.answers))
                if self._metrics
                else each
                for each in models
            ]
        except InputError as error:
            self._note("metric-failed", "error", error.message, error.fix)
            return models

    def _perform(self, generator: Generator, which: str) -> Performance:
        self._emit("stage", phase="evaluating", stage=f"Scoring the {which} model")
        losses, reported = example_losses(generator.network, self._held_out.corpus), time.monotonic()
        found: dict[int, list[int]] = {}
        decoding = self._decoding.model_copy(update={"max_new_tokens": self._limit})
        heap.release()
        for batch in generator.answers(
            [question.ids for question in self._questions], decoding, held=self._held
        ):
            found |= batch
            # The next batch's caches have other sizes, and would not fit the holes that these leave.
            heap.release()
            if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                reported = time.monotonic()
                self._emit(
                    "stage",
                    phase="evaluating",
                    stage=f"The {which} model has answered {len(found):,} of {len(self._questions):,}",
                )
        for finding in generator.findings:
            self._tell(finding)
        answers = [found[number] for number in range(len(found))]
        texts = [self._saved.prompter.read(ids)[1] for ids in answers]
        asked = zip(self._questions, answers, strict=True)
        return Performance(
            losses, texts, [generator.was_cut(each.ids, ids, self._limit) for each, ids in asked], ids=answers
        )

    def _write(self, lines: Iterable[str], path: Path | None) -> str | None:
        run = self._saved.run
        names = (
            "predictions.jsonl" if number == 1 else f"predictions-{number}.jsonl"
            for number in itertools.count(1)
        )
        if path is None:
            # Nothing is added to another program's folder unasked.
            if run is None:
                return None
            path = next(each for name in names if not (each := run / name).exists())
        try:
            with path.open("x", encoding="utf-8") as file:
                file.writelines(lines)
        except OSError as error:
            message = f"The answers could not be saved in {path}: {error.strerror}."
            self._note("predictions-not-saved", "warning", message, "Name a file for them: --out FILE")
            return None
        return str(path)

    def _explain(self, result: Evaluation, is_repaired: bool) -> None:
        for finding in (
            label_findings(self._questions, self._labels, bool(self._held)) if result.labels else ()
        ):
            self._tell(finding)
        if self._start:
            message = (
                f"The base is the model that this run started from, with the adapter in {self._start.name}."
            )
            self._note("base-is-the-start", "note", message)
        if is_repaired:
            message = (
                "The tokenizer was repaired. The base model's loss includes tokens that it has never seen, "
                "so the two losses are not comparable, and the verdict does not rest on them."
            )
            self._note("losses-not-comparable", "note", message)
        if result.answered < (asked := len(self._held_out.questions)):
            message = (
                f"The loss covers every row, but only {result.answered:,} of {asked:,} had answers scored."
            )
            self._note(
                "some-rows-answered",
                "note",
                message,
                f"To score all, run `snugtune eval` with --answers {asked}.",
            )
        if cut := result.tuned.hit_limit:
            message = (
                f"{cut:,} of {result.answered:,} tuned answers had not ended after {self._limit} tokens."
            )
            fix = "Train longer, or run `snugtune eval` with --repetition-penalty 1.2 or a higher --max-new-tokens."
            self._note(
                "answers-hit-limit", "warning" if cut > 0.1 * result.answered else "note", message, fix
            )

    def _note(self, code: str, severity: Severity, message: str, fix: str = "") -> None:
        self._tell(Finding(code=code, severity=severity, message=message, fix=fix))

    def _tell(self, finding: Finding) -> None:
        if finding not in self._findings:
            self._findings.append(finding)
            self._emit("finding", finding=finding)
