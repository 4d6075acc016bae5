"""Sizes and durations, read from and written for people."""

import re

_UNITS = {"b": 1} | {
    f"{prefix}{infix}b": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for infix, base in (("", 1000), ("i", 1024))
}
_SIZE = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]{0,15})?|\.[0-9]{1,15})\s*([a-zA-Z]*)\s*")

_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


def parse_duration(text: str) -> float:
    """In seconds, from such as 90s, 45min or 1h30min."""
    parts = _SIZE.findall(text[:100])
    if parts and not _SIZE.sub("", text[:100]) and len(text) <= 100:
        if all(unit.lower() in _SECONDS for _, unit in parts):
            return sum(float(number) * _SECONDS[unit.lower()] for number, unit in parts)
        if len(parts) == 1 and not parts[0][1]:
            raise ValueError(
                f"{text!r} has no unit. Write {parts[0][0]}s, {parts[0][0]}min or {parts[0][0]}h"
            )
    raise ValueError(f"{text[:40]!r} is not a length of time. Write it like 90s, 45min, 2h or 1h30min")


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text)
    if match is None or match[2].lower() not in _UNITS:
        number = match[1] if match else "7"
        problem = "has no unit" if match and not match[2] else "is not a size"
        raise ValueError(f"{text!r} {problem}. Write {number}GB (10^9 bytes) or {number}GiB (2^30 bytes)")
    size = round(float(match[1]) * _UNITS[match[2].lower()])
    if size == 0:
        raise ValueError(f"{text!r} is zero bytes. Write a size such as 7GiB")
    return size


def format_size(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def sizes_apart(first: float, second: float) -> tuple[str, str]:
    """Two sizes that are compared, with as many digits as it takes to tell them apart."""
    if first == second or format_size(first) != format_size(second):
        return format_size(first), format_size(second)
    unit, name = (2**30, "GiB") if first >= 2**30 else (2**20, "MiB")
    forms = (
        (f"{first / unit:.{n}f} {name}", f"{second / unit:.{n}f} {name}")
        for n in range(1 + 2 * (name == "GiB"), 7)
    )
    return next(
        (pair for pair in forms if pair[0] != pair[1]), (f"{first:,.0f} bytes", f"{second:,.0f} bytes")
    )


def format_duration(seconds: float) -> str:
    for unit, length, least in (("days", 86400, 2), ("h", 3600, 1.5), ("min", 60, 1.5)):
        if seconds >= least * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
