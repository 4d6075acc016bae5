"""Fine-tune the biggest language model a machine can hold, as fast as it can go.

The names in `__all__` are the public interface. Every submodule is internal, and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snugtune.api import gpus, hardware, inspect_data, plan, train
    from snugtune.spec.data_report import DataReport
    from snugtune.spec.errors import DoesNotFitError, InputError, SnugtuneError
    from snugtune.spec.findings import Finding
    from snugtune.spec.hardware import Gpu, Hardware
    from snugtune.spec.plan import Plan
    from snugtune.spec.results import Event, TrainResult
    from snugtune.spec.setup import Setup

__version__ = "0.1.0"
__all__ = [
    "DataReport",
    "DoesNotFitError",
    "Event",
    "Finding",
    "Gpu",
    "Hardware",
    "InputError",
    "Plan",
    "Setup",
    "SnugtuneError",
    "TrainResult",
    "gpus",
    "hardware",
    "inspect_data",
    "plan",
    "train",
]

_HOMES = ("spec.errors", "spec.results", "spec.plan", "spec.hardware", "spec.data_report", "api")


def __getattr__(name: str) -> Any:
    """Names are imported on first use, and the light modules are asked first, since torch takes seconds."""
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"snugtune.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'snugtune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
