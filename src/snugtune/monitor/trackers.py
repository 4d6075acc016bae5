"""TensorBoard and Weights & Biases, fed from a run's events."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

from snugtune.monitor.rules.rule import pace_between
from snugtune.spec.errors import import_extra
from snugtune.spec.findings import Finding
from snugtune.spec.results import Event

_OF_FEEDBACK = ("preference_accuracy", "margin", "reward", "answer_tokens")


class Tracker(Protocol):
    def open(self, folder: Path, settings: dict[str, Any]) -> None: ...
    def log(self, step: int, time: float, scalars: dict[str, float]) -> None: ...
    def close(self, has_failed: bool) -> None: ...


class TensorBoard:
    def __init__(self) -> None:
        self._protos, self._files = (
            import_extra(f"tensorboard.{module}", "tensorboard", "--track tensorboard")
            for module in ("compat.proto.event_pb2", "summary.writer.event_file_writer")
        )
        self._has_begun = False

    def open(self, folder: Path, settings: dict[str, Any]) -> None:
        self._writer = self._files.EventFileWriter(os.fspath(folder / "tensorboard"))

    def log(self, step: int, time: float, scalars: dict[str, float]) -> None:
        if not self._has_begun and "train/loss" in scalars:
            # Tells readers to drop what was logged from this step on before the run was resumed.
            self._write(wall_time=time, step=step, session_log={"status": self._protos.SessionLog.START})
            self._has_begun = True
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._write(wall_time=time, step=step, summary={"value": values})

    def close(self, has_failed: bool) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.add_event(self._protos.Event(**fields))
        self._writer.flush()


class WeightsAndBiases:
    def __init__(self) -> None:
        self._wandb = import_extra("wandb", "wandb", "--track wandb")

    def open(self, folder: Path, settings: dict[str, Any]) -> None:
        self._run = self._wandb.init(
            project=os.environ.get("WANDB_PROJECT", "snugtune"),
            name=os.environ.get("WANDB_NAME", folder.resolve().name),
            dir=folder,
            config=settings,
            reinit="create_new",
            settings=self._wandb.Settings(console="off", silent=True, init_timeout=30),
        )
        # W&B's own step may only rise, and several events share one of ours.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, time: float, scalars: dict[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


_KINDS: dict[str, Callable[[], Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


class Trackers:
    """A tracker that fails is dropped with a finding, and the run goes on."""

    def __init__(self, names: Iterable[str]) -> None:
        """Refuses at once a tracker that is not installed."""
        self._waiting = {name: _KINDS[name]() for name in names}
        self.are_wanted = bool(self._waiting)
        self._open: dict[str, Tracker] = {}
        self._last_step: Event | None = None
        self._step = 0

    def open(self, folder: Path, settings: dict[str, Any]) -> list[Finding]:
        self._open, self._waiting = self._waiting, {}
        return self._each(lambda tracker: tracker.open(folder, settings))

    def hear(self, event: Event) -> list[Finding]:
        if not (self._open and (scalars := self._scalars(event))):
            return []
        return self._each(lambda tracker: tracker.log(self._step, event.time, scalars))

    def close(self, has_failed: bool) -> list[Finding]:
        findings = self._each(lambda tracker: tracker.close(has_failed))
        self._open = {}
        return findings

    def _each(self, action: Callable[[Tracker], None]) -> list[Finding]:
        findings = []
        for name, tracker in list(self._open.items()):
            try:
                action(tracker)
            except Exception as error:
                del self._open[name]
                with contextlib.suppress(Exception):
                    tracker.close(False)
                message = f"The tracker {name} failed, and gets no more of this run: {error}"
                fix = "The run is not harmed, and events.jsonl holds every figure."
                findings.append(Finding(code="tracker-failed", severity="warning", message=message, fix=fix))
        return findings

    def _scalars(self, event: Event) -> dict[str, float]:
        scalars: dict[str, float | None] = {}
        if event.kind in ("step", "held_out") and event.step is not None:
            self._step = event.step
        if event.kind == "held_out":
            scalars["held_out/loss"] = event.loss
        elif event.kind == "step":
            last, self._last_step = self._last_step, event
            for name in ("loss", "lr", "grad_norm", "tokens", "memory_bytes", *_OF_FEEDBACK):
                scalars[f"train/{name}"] = getattr(event, name)
            scalars["train/tokens_per_second"] = pace_between(last, event)
        elif event.reading and self._last_step:
            scalars = {
                f"machine/{name}": getattr(event.reading, name) for name in ("ram_bytes", "swap_bytes")
            }
            for gpu in event.reading.gpus:
                for name in ("used_bytes", "utilization", "watts", "celsius"):
                    scalars[f"gpu{gpu.index}/{name}"] = getattr(gpu, name)
        return {name: value for name, value in scalars.items() if value is not None}
