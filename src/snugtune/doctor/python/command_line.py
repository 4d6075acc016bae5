"""What argparse or click would hand the script: its declared defaults, under the flags of its launch line."""

from typing import Any

from snugtune.doctor.values import Options, Thing, scalar_of

_SWITCH_DEFAULTS = {"store_true": False, "store_false": True}


def parsed(calls: list[Thing], flags: Options, decorators_only: bool = False) -> Options:
    """With `decorators_only`, it is for a function's own parameters, which take any flag by name."""
    values = Options().merge(flags if decorators_only else {})
    for call in calls:
        if call.name == ("option" if decorators_only else "add_argument"):
            _declare(call, flags, values)
        elif call.name == "set_defaults" and not decorators_only:
            values.update({name: value for name, value in call.options.items() if name not in flags})
    return values


def _declare(call: Thing, flags: Options, values: Options) -> None:
    spellings = [each.partition("/")[0] for each in call.arguments or () if isinstance(each, str)]
    if not spellings:
        return
    names = [each.lstrip("-").replace("-", "_") for each in spellings]
    first_long = next((index for index, each in enumerate(spellings) if each.startswith("--")), 0)
    name = dest if isinstance(dest := call.options.get("dest"), str) else names[first_long]
    action = "store_true" if call.options.get("is_flag") is True else call.options.get("action")
    action = action if isinstance(action, str) else ""
    if given := next((each for each in names if each in flags), None):
        value = not _SWITCH_DEFAULTS[action] if action in _SWITCH_DEFAULTS else flags[given]
        values.put(name, value, flags.places.get(given))
    elif name not in values:
        is_required = call.options.get("required") is True or not spellings[0].startswith("-")
        fallback = Thing(name) if is_required else _SWITCH_DEFAULTS.get(action)
        values.put(name, _typed(call.options.get("default", fallback), call.options.get("type")), call.place)


def _typed(default: Any, kind: Any) -> Any:
    """argparse converts a default that is a string."""
    is_number = isinstance(kind, Thing) and kind.name in ("int", "float")
    return scalar_of(default) if is_number and isinstance(default, str) else default
