"""The modules that a script's `target_modules` reaches, by PEFT's rules."""

import time
from typing import NamedTuple

import regex

from snugtune.doctor.case import Anatomy

_PATTERN_SECONDS = 1.0


class Reach(NamedTuple):
    # The linear layers, as few names as `--targets` needs for them. None stands for all.
    targets: tuple[str, ...] | None
    unmatched: tuple[str, ...] = ()
    is_empty: bool = False


def reach(targets: tuple[str, ...] | str, anatomy: Anatomy) -> Reach:
    if "all-linear" in ([targets] if isinstance(targets, str) else targets):
        return Reach(None)
    if isinstance(targets, str):
        found = _matching(targets, anatomy.modules)
        if found is None:
            return Reach(None)
        layers = [name for name in anatomy.linear_layers if name in found]
        short = tuple(dict.fromkeys(name.rpartition(".")[2] for name in layers))
        is_every_such = len(layers) == sum(name.rpartition(".")[2] in short for name in anatomy.linear_layers)
        return Reach(
            (short if is_every_such else tuple(layers)) or None, () if found else (targets,), not found
        )
    linear, every = _endings(anatomy.linear_layers), _endings(anatomy.modules)
    unmatched = tuple(each for each in targets if each not in every and not anatomy.expert_layers.get(each))
    stacks = dict.fromkeys(stack for each in targets for stack in anatomy.expert_layers.get(each, ()))
    return Reach(
        (*(each for each in targets if each in linear), *stacks) or None, unmatched, unmatched == targets
    )


def _endings(names: tuple[str, ...]) -> set[str]:
    return {name.split(".", skipped)[-1] for name in names for skipped in range(name.count(".") + 1)}


def _matching(pattern: str, names: tuple[str, ...]) -> set[str] | None:
    """A string is a regular expression for the whole name. None if it takes too long to tell."""
    # Compiling unrolls counted repeats, and has no time limit.
    if regex.search(r"\{[\d,]*\d{3}", pattern) or pattern.count("{") > 3:
        return None
    deadline = time.monotonic() + _PATTERN_SECONDS
    try:
        compiled = regex.compile(pattern)
        return {
            name for name in names if compiled.fullmatch(name, timeout=max(1e-3, deadline - time.monotonic()))
        }
    except (TimeoutError, RecursionError):
        return None
    except (regex.error, ValueError, KeyError):
        return set()
