"""The setups that came nearest to the chosen one, and why each was rejected."""

import math

from snugtune.planner.cost.estimate import Estimate
from snugtune.planner.search.fitting import NOTICEABLE
from snugtune.planner.search.searching import Search
from snugtune.planner.search.variants import VARIANT_FIELDS
from snugtune.spec.plan import Rejected
from snugtune.spec.setup import Setup
from snugtune.spec.units import format_size, sizes_apart

_MOST_RIVALS = 6
# A share of the time that would be written as 0%.
_SAME_TIME = 0.005


def rivals(chosen: Estimate, search: Search) -> list[Rejected]:
    """Setups that look quicker or more exact, nearest first, and then slower ones."""
    start, seconds = search.variant_of(chosen.setup), search.pricer.rough(chosen.setup).seconds
    found: list[tuple[bool, int, Rejected]] = []
    shown = {chosen.setup}
    # A setup's full trace comes before any twin's rough price.
    for rival in (search.confirmed | search.weighed).values():
        setup = rival.setup
        if not setup.streamed_layers:
            setup = setup.model_copy(update={"stream_from": chosen.setup.stream_from})
        if setup in shown:
            continue
        shown.add(setup)
        gain = 1 - search.pricer.rough(rival.setup).seconds / seconds
        reason = _why_too_large(rival, search) or _why_passed_over(rival.setup, gain, chosen.setup, search)
        found.append((gain <= 0, len(setup.differences(chosen.setup)), Rejected(setup=setup, reason=reason)))
    for refused in search.refused:
        changes = refused.setup.differences(start)
        if len(changes) == 1:
            found.append(
                (False, 2, Rejected(setup=chosen.setup.model_copy(update=changes), reason=refused.reason))
            )
    return [rejected for *_, rejected in sorted(found, key=lambda entry: entry[:2])[:_MOST_RIVALS]]


def _why_too_large(rival: Estimate, search: Search) -> str | None:
    hardware, peak = search.problem.hardware, _likely_peak(rival, search)
    if peak > hardware.memory_bytes:
        about = "" if rival.setup in search.confirmed else "about "
        need, budget = sizes_apart(peak, hardware.memory_bytes)
        return f"needs {about}{need}, over the budget of {budget}"
    if rival.host_ram_bytes > (hardware.ram_bytes or math.inf):
        return f"needs {format_size(rival.host_ram_bytes)} of host RAM"
    return None


def _likely_peak(rival: Estimate, search: Search) -> int:
    """A rough price takes on the error of the most alike full trace, so that the two can stand in one list."""
    rough = search.pricer.rough
    alike = [
        each
        for each in search.confirmed.values()
        if not each.setup.differences(rival.setup).keys() & set(VARIANT_FIELDS)
    ]
    if not alike or rival.setup in search.confirmed:
        return rival.peak_bytes
    nearest = min(
        alike,
        key=lambda each: (
            len(each.setup.differences(rival.setup)),
            abs(rough(each.setup).peak_bytes - rival.peak_bytes),
        ),
    )
    return rival.peak_bytes + search.rough_error(nearest.setup)


def _why_passed_over(rival: Setup, gain: float, chosen: Setup, search: Search) -> str:
    """For a rival that seems to fit. `gain` is the share of the time that it would save."""
    start = search.variant_of(rival)
    if start in search.missed:
        return (
            "fits by a rough estimate, but similar setups did not when they were traced with all their layers"
        )
    if gain <= -_SAME_TIME:
        return f"takes {-gain:.0%} longer"
    # A dtype that the search ruled out beforehand has no variant.
    departures = {each.setup: each.departure for each in search.variants}
    is_less_exact = departures.get(start, math.inf) > departures.get(search.variant_of(chosen), math.inf)
    if is_less_exact and gain < _SAME_TIME:
        return "is no quicker, and less exact"
    if is_less_exact:
        return f"takes {gain:.0%} less time, which is too little to be worth a less exact result"
    if gain < 1 - 1 / NOTICEABLE:
        is_larger = search.pricer.rough(rival).peak_bytes > 1.02 * search.pricer.rough(chosen).peak_bytes
        return "is about as quick, and needs more memory" if is_larger else "is about as quick"
    return f"takes {gain:.0%} less time by a rough estimate, but is not sure to fit"
