"""A saved model planned for this machine, and then in memory inside its budget."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from snugtune.inference.generation.generate import Generator
from snugtune.inference.generation.replaying import Graphs
from snugtune.inference.saved import Saved
from snugtune.inference.serving.footprint import Demand
from snugtune.inference.serving.placement import devices_to_share
from snugtune.inference.serving.placing import PlacedLoader
from snugtune.inference.serving.planning import Deployment, Serving, plan_serving
from snugtune.machine import heap
from snugtune.machine.budget import Budget
from snugtune.models.assemble import assemble
from snugtune.ops.device import Device
from snugtune.planner.machines import machines_of
from snugtune.spec.errors import DoesNotFitError, InputError
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine
from snugtune.spec.units import sizes_apart

# Of a run's own pins, those that say how its model must be computed.
_INHERITED_PINS = ("path", "dtype", "storage")
_PINS = (*_INHERITED_PINS, "attention", "matmul", "streamed_layers", "stream_from", "cuda_graphs")


def deployment_of(saved: Saved, machine: Machine, may_split: bool = False) -> Deployment:
    for key in machine.set.keys() - _PINS:
        raise InputError(f"--set {key} applies only to training.", f"Here you can set: {', '.join(_PINS)}.")
    ((hardware, rates),) = machines_of(machine)
    return Deployment(
        devices_to_share(hardware) if may_split else (hardware,),
        rates,
        inherited_pins(saved) | machine.set,
    )


def inherited_pins(saved: Saved) -> dict[str, Any]:
    pins = saved.request.machine.set if saved.request else {}
    inherited = {key: pins[key] for key in _INHERITED_PINS if key in pins}
    if saved.request and saved.request.earlier_setup and saved.request.earlier_setup.fp32_residual:
        inherited["fp32_residual"] = True
    if pins.get("cuda_graphs") is False:
        inherited["cuda_graphs"] = False
    if inherited.get("path") == "stock" or pins.get("autocast") or pins.get("attention") in ("sdpa", "eager"):
        return {**inherited, "path": "stock"}
    return inherited


@dataclass
class PlannedModel:
    saved: Saved
    job: Job
    serving: Serving
    _budgets: list[Budget] = field(default_factory=list)

    @classmethod
    def plan(
        cls, saved: Saved, demand: Demand, deployment: Deployment, quantize: str | None = None
    ) -> "PlannedModel":
        if quantize in (None, "auto"):
            quantize = (
                saved.source.saved_quantization if saved.usage.quantize == "none" else saved.usage.quantize
            )
        # With no adapter there is nothing to add to the weights, as in training them all.
        settings = saved.adapter.settings if saved.adapter else {"method": "full"}
        job = Job(model=saved.source.name).model_copy(update={**settings, "quantize": quantize})
        return cls(saved, job, plan_serving(saved.source, job, tuple(saved.new_rows), demand, deployment))

    def fitting(self, smaller: str) -> "PlannedModel":
        """`smaller` names what the user can make smaller."""
        serving = self.serving
        if not serving.fits:
            needed, given = sizes_apart(serving.peak_bytes[0], serving.devices[0].memory_bytes)
            how = "with every layer streamed" if serving.setup.path != "stock" else "and cannot be streamed"
            raise DoesNotFitError(
                f"{self.saved.name} needs {needed} {how}, and there is {given}.",
                f"Allow more with --memory, or lower {smaller}.",
            )
        return self

    def description(self) -> str:
        """Where the layers go, if they are not all on one device."""
        serving = self.serving
        placement = serving.placement
        counts = zip(placement.resident, serving.devices, strict=True)
        places = [f"{count} on {device.device}" for count, device in counts if count]
        places += [f"{placement.streamed} streamed from {serving.setup.stream_from}"] * bool(
            placement.streamed
        )
        layers = f", with these layers: {', '.join(places)}" if placement.streamed or len(places) > 1 else ""
        return f"{'Loading' if self.saved.source.is_downloaded else 'Downloading'} the model{layers}"

    @contextmanager
    def loaded(self) -> Iterator[Generator]:
        """An adapter starts switched off: see `switch_on`. Afterwards, drop the result and `free_memory`."""
        with self.within_budget():
            yield self.load()

    @contextmanager
    def within_budget(self) -> Iterator[None]:
        self._budgets = [
            Budget.of(each, peak)
            for each, peak in zip(self.serving.devices, self.serving.peak_bytes, strict=True)
            if peak
        ]
        with ExitStack() as stack:
            # The first device comes last, and so stays the current one.
            for budget in reversed(self._budgets):
                stack.enter_context(budget.kept())
            yield

    def load(self) -> Generator:
        """Call it, and use its result, only `within_budget`."""
        saved, serving, source = self.saved, self.serving, self.saved.source
        devices = [Device.named(each.device or "cpu") for each in serving.devices]
        checkpoint, is_fast = source.checkpoint(), serving.setup.path != "stock"
        loader = (
            PlacedLoader(source, serving.setup, devices, checkpoint, serving.placement) if is_fast else None
        )
        network = assemble(
            source, self.job, serving.setup, devices[0], checkpoint, tuple(saved.new_rows), loader=loader
        )
        layer_devices = serving.placement.of_layers(devices)
        network.backbone.place(layer_devices)
        heap.release()
        network.requires_grad_(False).eval()
        graphs = Graphs() if serving.setup.cuda_graphs else None
        return Generator(
            network, layer_devices, serving.batching, source.facts, saved.stop_ids, saved.generation, graphs
        )

    def peak_bytes(self) -> int:
        """Measured on the fullest device, until another model is loaded."""
        return max(budget.peak_bytes() for budget in self._budgets)

    def switch_on(self, generator: Generator) -> None:
        if self.saved.adapter:
            self.saved.adapter.load_into(generator.network, self.saved.new_rows)


def free_memory() -> None:
    """After a network has been dropped. It has cycles, and its memory is needed now."""
    gc.collect()
    heap.release()
