"""Fine-tune the biggest language model a machine can hold, as fast as it can go.

The names in `__all__` are the public interface. Every submodule is internal, and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from snugtune.spec.collector import importing

if TYPE_CHECKING:
    from snugtune.api.doctor import diagnose
    from snugtune.api.evaluation import evaluate
    from snugtune.api.exporting import export
    from snugtune.api.generation import generate
    from snugtune.api.loading import LoadedModel, load, load_stock
    from snugtune.api.planning import gpus, hardware, inspect_data
    from snugtune.api.plans import plan
    from snugtune.api.sweeping import sweep
    from snugtune.api.training import train
    from snugtune.api.watching import report, watch
    from snugtune.spec.data_report import DataReport
    from snugtune.spec.diagnosis import Diagnosis
    from snugtune.spec.errors import DoesNotFitError, InputError, SnugtuneError
    from snugtune.spec.findings import Finding
    from snugtune.spec.hardware import Gpu, Hardware
    from snugtune.spec.plan import Plan
    from snugtune.spec.readings import WatchResult
    from snugtune.spec.results import Evaluation, Event, ReportResult, TrainResult
    from snugtune.spec.setup import Setup
    from snugtune.spec.shipping import Export
    from snugtune.spec.sweep import SweepResult
    from snugtune.spec.using import Generation

__version__ = "0.1.0"
__all__ = [
    "DataReport",
    "Diagnosis",
    "DoesNotFitError",
    "Evaluation",
    "Event",
    "Export",
    "Finding",
    "Generation",
    "Gpu",
    "Hardware",
    "InputError",
    "LoadedModel",
    "Plan",
    "ReportResult",
    "Setup",
    "SnugtuneError",
    "SweepResult",
    "TrainResult",
    "WatchResult",
    "diagnose",
    "evaluate",
    "export",
    "generate",
    "gpus",
    "hardware",
    "inspect_data",
    "load",
    "load_stock",
    "plan",
    "report",
    "sweep",
    "train",
    "watch",
]

# Each name is imported on first use, since torch takes seconds.
_HOMES = {
    "api.doctor": ("diagnose",),
    "api.evaluation": ("evaluate",),
    "api.exporting": ("export",),
    "api.generation": ("generate",),
    "api.loading": ("LoadedModel", "load", "load_stock"),
    "api.planning": ("gpus", "hardware", "inspect_data"),
    "api.plans": ("plan",),
    "api.sweeping": ("sweep",),
    "api.training": ("train",),
    "api.watching": ("report", "watch"),
    "spec.data_report": ("DataReport",),
    "spec.diagnosis": ("Diagnosis",),
    "spec.errors": ("DoesNotFitError", "InputError", "SnugtuneError"),
    "spec.findings": ("Finding",),
    "spec.hardware": ("Gpu", "Hardware"),
    "spec.plan": ("Plan",),
    "spec.readings": ("WatchResult",),
    "spec.results": ("Evaluation", "Event", "ReportResult", "TrainResult"),
    "spec.setup": ("Setup",),
    "spec.sweep": ("SweepResult",),
    "spec.shipping": ("Export",),
    "spec.using": ("Generation",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            with importing():
                return getattr(importlib.import_module(f"snugtune.{home}"), name)
    raise AttributeError(f"module 'snugtune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
