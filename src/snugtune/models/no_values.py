"""Building a model on "meta" without drawing values that it will never have."""

from typing import Any

from torch.nn import init
from torch.overrides import TorchFunctionMode

_DRAWS = (init.kaiming_uniform_, init.uniform_, init.normal_)


class NoFirstValues(TorchFunctionMode):
    """On "meta" these draws are written in Python, and take a third of the time to build a model."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DRAWS and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs or {})
