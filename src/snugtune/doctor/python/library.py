"""The few functions whose results the doctor works out: pure ones, and questions about the machine."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from snugtune.doctor.python.operators import LONGEST, attempt, is_flat
from snugtune.doctor.values import SCALARS, Options, Place, Thing

NOT_KNOWN: Any = object()
# transformers takes a dtype's name wherever it takes the dtype.
_DTYPES = {"float16": "float16", "half": "float16", "bfloat16": "bfloat16"} | dict.fromkeys(
    ("float32", "float"), "float32"
)
_PURE: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (int, float, bool, str, abs, len, range, math.ceil, math.floor)},
    "round": lambda number, digits=None: round(number, digits and max(-20, min(20, digits))),
    "sqrt": math.sqrt,
    "Path": lambda *parts: "/".join(parts),
    "device": str,
    "expanduser": str,
}
_OVER_ITEMS: dict[str, Callable[..., Any]] = {"max": max, "min": min, "sum": sum, "sorted": sorted}
_OVER_ITEMS |= {"list": list, "set": list, "tuple": tuple, "any": any, "all": all}
_TEXT_METHODS = {"lower", "upper", "strip", "lstrip", "rstrip", "split", "rsplit", "startswith", "endswith"}


@dataclass(frozen=True)
class Host:
    """What the script would be told if it asked about its machine."""

    # None on a CPU.
    capability: float | None = 8.0
    devices: int = 1
    processes: int = 1


def attribute(owner: Thing, name: str, host: Host, environment: Options) -> Any:
    if owner.name == "torch" and name in _DTYPES:
        return _DTYPES[name]
    if owner.name == "os" and name == "environ":
        return environment
    if name in ("world_size", "num_processes") and name not in owner.options:
        return host.processes
    if owner.name == "get_device_properties" and name == "major":
        return int(host.capability or 0)
    return owner.member(name)


def function_result(callee: Thing, arguments: list[Any], keywords: Options, host: Host) -> Any:
    name, owner, first = callee.name, callee.owner_name, arguments[0] if arguments else None
    if (answer := _about_machine(name, owner, arguments, keywords, host)) is not NOT_KNOWN:
        return answer
    if name in ("dict", "OrderedDict", "vars", "asdict", "deepcopy") and not isinstance(first, list):
        if name == "deepcopy" and not isinstance(first, Options):
            return first
        source = first.options if isinstance(first, Thing) else first
        return Options().merge(source if isinstance(source, Options) else {}).merge(keywords)
    if name == "field" and (keywords.keys() & {"default", "default_factory"}):
        return keywords.get("default", keywords.get("default_factory"))
    if owner == "typer" and name in ("Option", "Argument"):
        return keywords.get("default", first)
    if not all(map(is_flat, arguments)) or owner not in ("", "math", "path", "pathlib", "torch", "builtins"):
        return NOT_KNOWN
    if name in _PURE and not (name == "str" and not isinstance(first, SCALARS)):
        return attempt(_PURE[name], *arguments)
    if name == "join" and owner == "path":
        return attempt(_PURE["Path"], *arguments)
    if name in _OVER_ITEMS and not any(isinstance(each, range) and each[LONGEST:] for each in arguments):
        return attempt(_OVER_ITEMS[name], *arguments)
    return NOT_KNOWN


def _about_machine(name: str, owner: str, arguments: list[Any], keywords: Options, host: Host) -> Any:
    capability = host.capability or 0
    if name == "get_world_size":
        return host.processes
    if name in ("is_bfloat16_supported", "is_torch_tf32_available"):
        return capability >= 8
    if name in ("is_bf16_supported", "is_torch_bf16_gpu_available"):
        # torch says yes on any card unless told to leave emulation out.
        emulated = keywords.get("including_emulation", arguments[0] if arguments else True)
        return capability >= 8 or (capability > 0 and emulated is not False)
    answers = {
        "is_available": capability > 0,
        "device_count": host.devices if capability else 0,
        "get_device_capability": divmod(round(10 * capability), 10),
    }
    return answers.get(name, NOT_KNOWN) if owner == "cuda" else NOT_KNOWN


def method_result(owner: Any, name: str, arguments: list[Any], keywords: Options, place: Place) -> Any:
    """Of a string, a list or a dict."""
    first = arguments[0] if arguments else None
    if isinstance(owner, Options):
        return _dict_method(owner, name, arguments, keywords, place)
    if isinstance(owner, list) and name in ("append", "extend") and len(owner) < LONGEST:
        owner += first[:LONGEST] if name == "extend" and isinstance(first, list | tuple) else [first]
        return None
    if not isinstance(owner, str) or not all(map(is_flat, [*arguments, *keywords.values()])):
        return Thing()
    if name in _TEXT_METHODS:
        return attempt(getattr(owner, name), *arguments)
    if name == "replace" and len(owner) * len(str(arguments[1:2])[:LONGEST]) <= 16 * LONGEST:
        return attempt(owner.replace, *arguments)
    if name == "format" and owner.count("{") < 16 and not re.search(r"\{\w*[^\w}]", owner):
        # Plain fields only: a format's width, or an attribute, is the script's own code.
        is_plain = all(isinstance(each, SCALARS) for each in (*arguments, *keywords.values()))
        return attempt(lambda: owner.format(*arguments, **keywords)) if is_plain else Thing()
    return owner if name in ("resolve", "expanduser", "as_posix") else Thing()


def _dict_method(owner: Options, name: str, arguments: list[Any], keywords: Options, place: Place) -> Any:
    key, default = [*arguments, None, None][:2]
    if name == "update":
        owner.merge(key if isinstance(key, Options) else {}).merge(keywords)
        return None
    if name == "copy":
        return Options().merge(owner)
    if name in ("keys", "values", "items"):
        return attempt(list, getattr(owner, name)())
    if name not in ("get", "pop", "setdefault") or not isinstance(key, SCALARS):
        return Thing()
    if name == "setdefault" and key not in owner:
        owner.put(key, default, place)
    return owner.pop(key, default) if name == "pop" else owner.get(key, keywords.get("default", default))
