"""What every process does in a run: load, train and save."""

import contextlib
import shlex
from functools import partial
from pathlib import Path

import numpy as np
import torch

from snugtune.data.frames import Frame
from snugtune.data.packing import Batch
from snugtune.data.prepare import Prepared
from snugtune.machine.budget import Budget, is_out_of_memory
from snugtune.models.assemble import assemble
from snugtune.models.checking import check_backbone
from snugtune.models.source import ModelSource
from snugtune.models.weights.saving import save_weights
from snugtune.ops.device import Device
from snugtune.ops.fusing import COMPILER
from snugtune.ops.kernels.kernel import KERNELS
from snugtune.ops.mixers.fla import FLA
from snugtune.planner.workload import Workload
from snugtune.spec.errors import OverflowedError, RewardError, SnugtuneError, StoppedError
from snugtune.spec.findings import Finding
from snugtune.spec.results import Emit
from snugtune.step.engines.building import build_engine
from snugtune.step.engines.engine import Engine
from snugtune.step.engines.group import LONG_PATIENCE_SECONDS, Fetch, Group
from snugtune.step.graphs.capturing import drop_graphs, use_graphs
from snugtune.trainer.checkpointer import Checkpointer
from snugtune.trainer.checkpoints import Checkpoints
from snugtune.trainer.draft import finishing
from snugtune.trainer.feeds.choosing import FEEDS
from snugtune.trainer.feeds.feed import Feed
from snugtune.trainer.loop import UnsoundStepError, train_steps
from snugtune.trainer.progress import Progress
from snugtune.trainer.signals import stop_requests
from snugtune.trainer.state import Order, RunState
from snugtune.trainer.sweeping.keeping import kept_or_loaded
from snugtune.trainer.sweeping.pausing import paused
from snugtune.trainer.validation import Validation

# Processes that pass no layer for this long, or for ten planned steps, are taken to hang.
_LEAST_PATIENCE_SECONDS = 60
# Their tokens fill the batches on which graphs are checked.
_TRIAL_EXAMPLES = 64


class Worker:
    def __init__(
        self, order: Order, source: ModelSource, data: Prepared, workload: Workload, group: Group, emit: Emit
    ) -> None:
        self._order, self._source, self._data, self._workload = order, source, data, workload
        self._group, self._emit = group, emit
        self._checkpoints = Checkpoints(Path(order.out))
        self._patience = max(_LEAST_PATIENCE_SECONDS, 10 * (order.plan.seconds or 3600) / order.plan.steps)
        self._told: set[str] = set()

    def run(self, device: Device, budget: Budget) -> RunState:
        order = self._order
        state = self._checkpoints.state(order.start_from) if order.start_from else RunState(data=order.data)
        state.base, state.format_version = order.base, RunState.model_fields["format_version"].default
        gpus = [device.torch.index] if device.torch.type == "cuda" else []
        with budget.kept(), torch.random.fork_rng(gpus):
            engine = kept_or_loaded(order, self._group, partial(self._load, device))
            budget.give_back()
            if (sample := self._workload.sample(order.plan.setup)).frames:
                self._capture(engine, sample.frames)
            if sample.is_worth_rehearsing and not (engine.framed or order.pause_at):
                self._emit(
                    "stage",
                    phase="rehearsing",
                    stage="Checking that the largest batch fits"
                    + ", and compiling" * order.plan.setup.compile,
                )
                # Kernels are loaded and links set up at their first use, and no layer is counted.
                with self._group.patient_for(5 * self._patience):
                    engine.rehearse(map(sample.batch, sample.worst), sample.accumulates)
                self._tell_of_kernels()
            feed = FEEDS[order.job.objective](engine, self._data, self._workload, order, state, self._emit)
            with self._group.patient_for(LONG_PATIENCE_SECONDS):
                feed.begin()
            if order.start_from:
                engine.restore(self._checkpoints.tensors(order.start_from))
                engine.scale.value, engine.scale.good_steps = state.loss_scale or (engine.scale.value, 0)
            with stop_requests() as signals:
                self._emit("stage", phase="training", stage="Training")
                checkpointer = Checkpointer(engine, order, state, self._emit)
                self._train(feed, checkpointer, budget, signals)
                self._tell_of_kernels()
                if order.pause_at:
                    return paused(feed, checkpointer, signals)
                self._emit("stage", phase="saving", stage="Saving")
                engine.optimizer.states.clear()
                if engine.framed:
                    drop_graphs(engine)
                budget.give_back()
                state.peak_bytes = max(state.peak_bytes, round(self._group.max(budget.peak_bytes())[0]))
                self._save(engine, checkpointer, state)
                if number := int(self._group.max(max(signals, default=0))[0]):
                    raise StoppedError("Stopped with the model saved.", "--resume finishes the run.", number)
        return state

    def _capture(self, engine: Engine, frames: tuple[Frame, ...]) -> None:
        """It meets the largest batch too, and so stands for the rehearsal."""
        self._emit("stage", phase="rehearsing", stage="Capturing and checking CUDA graphs")
        corpus = self._data.train
        first = Batch.of(corpus, np.arange(min(len(corpus), _TRIAL_EXAMPLES)))
        if failure := use_graphs(engine, frames, np.append(first.source, first.tokens), engine.scale.value):
            self._emit("finding", finding=failure)
        self._tell_of_kernels()

    def _tell_of_kernels(self) -> None:
        setup = self._order.plan.setup
        if setup.compile and COMPILER.failure:
            self._tell_once("compile-failed", f"torch.compile failed: {COMPILER.failure}", "compile=false")
        if (setup.kernels != "plain" or setup.attention == "c") and KERNELS.failure:
            self._tell_once("kernel-failed", f"A fused kernel failed: {KERNELS.failure}", "kernels=plain")
        if setup.mixer == "fla" and FLA.failure:
            self._tell_once("fla-failed", f"flash-linear-attention failed: {FLA.failure}", "mixer=plain")

    def _tell_once(self, code: str, failure: str, pin: str) -> None:
        if code not in self._told:
            self._told.add(code)
            fix = (
                f"The run goes on without it, and is slower. To start without it next time, add: --set {pin}"
            )
            self._emit("finding", finding=Finding(code=code, severity="warning", message=failure, fix=fix))

    def _load(self, device: Device) -> Engine:
        job, setup, source, data = self._order.job, self._order.plan.setup, self._source, self._data
        self._emit("stage", phase="loading", stage="Loading the model")
        if setup.path != "stock" and setup.shards_weights and self._group.leads:
            # The model's own forward cannot run on shards, so its first layer stands in for it.
            alone = setup.on_one_device().model_copy(update={"checkpointed_layers": 0})
            if (first := source.first_layer_alone()) is not None:
                check_backbone(assemble(first, job, alone, device, source.checkpoint()), data.train)
        engine = build_engine(
            source, job, setup, device, self._group, data.new_token_ids, data.tokenizer.unk_token_id
        )
        if setup.path != "stock" and not setup.shards_weights:
            check_backbone(engine.network, data.train)
        return engine

    def _train(self, feed: Feed, checkpointer: Checkpointer, budget: Budget, signals: list[int]) -> None:
        engine, state, data, group = feed.engine, feed.state, self._data, self._group
        progress = Progress(self._emit, budget, state, group)
        checks = self._workload.checks(self._order.job)
        validation = (
            Validation(feed, checks, state, checkpointer, self._emit) if data.held_out and checks else None
        )
        steps = train_steps(feed, progress)
        try:
            with progress.following(engine.network), group.patient_for(self._patience):
                for _ in () if validation and validation.has_stalled else steps:
                    if validation:
                        validation.after_step(is_last=state.is_at_end)
                    is_due, number = group.max(checkpointer.is_due, max(signals, default=0))
                    if is_due or number:
                        checkpointer.save()
                    if number:
                        raise StoppedError(
                            f"Stopped at step {state.steps}.", self._how_to_go_on(checkpointer), int(number)
                        )
                    if validation and validation.has_stalled:
                        break
        except (UnsoundStepError, OverflowedError, RewardError) as error:
            self._rescue(engine, checkpointer)
            kept = f" The state of step {checkpointer.saved_step} is in {self._checkpoints.path}." * bool(
                checkpointer.saved_step
            )
            go_on = f" {self._how_to_go_on(checkpointer)}" * isinstance(error, RewardError)
            raise type(error)(error.message + kept, error.fix + go_on) from None
        except (RuntimeError, MemoryError) as error:
            # Other processes would be waiting in the middle of the step.
            if is_out_of_memory(error) and group.size == 1:
                # Its frames hold the failed step's activations.
                error.__traceback__ = None
                budget.free_reserve()
                self._rescue(engine, checkpointer)
            raise
        if validation and not self._order.pause_at:
            validation.finish()

    def _rescue(self, engine: Engine, checkpointer: Checkpointer) -> None:
        """Saves the state from before the step that failed, if that is still what the engine holds."""
        engine.discard_gradients()
        if engine.is_intact:
            checkpointer.save()

    def _how_to_go_on(self, checkpointer: Checkpointer) -> str:
        reward = self._order.job.reward
        again = f" --reward {shlex.quote(reward)}" if reward and ".py:" in reward else ""
        return f"To go on from step {checkpointer.saved_step}, run: snugtune train {self._order.out} --resume{again}"

    def _save(self, engine: Engine, checkpointer: Checkpointer, state: RunState) -> None:
        out, failure = Path(self._order.out), ""

        def write(fetches: dict[int, Fetch]) -> None:
            def whole(tensor: torch.Tensor) -> torch.Tensor:
                return fetches[id(tensor)]() if id(tensor) in fetches else tensor

            with finishing(out) as folder:
                save_weights(engine.network, self._source, folder, whole)
                # The model is worth more than the record of how it came about.
                with contextlib.suppress(OSError):
                    self._checkpoints.mark_finished(state)

        parameters = engine.network.parameters()
        try:
            self._group.lend({id(each): partial(engine.whole, each) for each in parameters}, write)
        except StoppedError:
            raise
        except Exception as error:
            # The others cannot be asked for anything after a failure of their own, or in the middle of a fetch.
            if self._group.size > 1 and not isinstance(error, OSError | SnugtuneError):
                raise
            failure = str(getattr(error, "strerror", None) or getattr(error, "message", None) or repr(error))
        if not self._group.max(bool(failure))[0]:
            return
        is_kept = checkpointer.save_weights()
        # The first error is the one that every process reports, and only the leader knows the cause.
        if self._group.leads:
            kept = (
                f"The trained weights are in {self._checkpoints.path}."
                if is_kept
                else "No checkpoint could be written either."
            )
            step = state.steps if is_kept else checkpointer.saved_step
            raise SnugtuneError(
                f"{out / 'model'} could not be written: {failure.rstrip('.')}. {kept}",
                f"Fix the cause. To go on from step {step}, run: snugtune train {out} --resume",
            )
        self._group.max(0)
