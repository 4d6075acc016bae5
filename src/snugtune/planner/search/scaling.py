"""How many devices to use, and what other numbers of them would give."""

from collections.abc import Iterator

from snugtune.planner.problem import Problem
from snugtune.planner.search.searching import Search, ranked
from snugtune.spec.errors import InputError
from snugtune.spec.plan import Scaling

_SHOWN_COUNTS = (1, 2, 4, 8)
# More devices must be this much quicker to be worth taking.
_WORTH_MORE = 1.1


class Counts:
    def __init__(self, problem: Problem) -> None:
        devices, pins = problem.hardware.devices, problem.pins
        self._most = pins.get("processes") or (1 if pins.get("engine") == "local" else devices)
        self._least = self._most if "processes" in pins or pins.get("engine") in ("ddp", "fsdp") else 1
        counts = {self._most, *(_SHOWN_COUNTS if self._least < self._most else ())}
        self._searches: dict[int, Search] = {}
        refusals = []
        for count in sorted(counts):
            try:
                self._searches[count] = Search(problem.on(count))
            except InputError as error:
                refusals.append(error)
        self._usable = {
            count: each for count, each in self._searches.items() if self._least <= count <= self._most
        }
        if not self._usable:
            raise refusals[0]

    def chosen(self) -> Search:
        """If nothing fits, the search with most devices."""
        if len(self._usable) > 1 and (
            found := ranked([c for each in self._usable.values() for c in each.candidates[:1]])
        ):
            best = found[0]
            alike = [
                each.estimate.setup.processes
                for each in found
                if each.departure <= best.departure
                and each.estimate.seconds <= _WORTH_MORE * best.estimate.seconds
            ]
            return self._usable[min(alike)]
        return self._usable[max(self._usable)]

    def table(self) -> Iterator[Scaling]:
        for count, search in self._searches.items() if len(self._searches) > 1 else ():
            rough = search.candidates[0].estimate if search.candidates else search.leanest()
            yield Scaling(
                processes=count,
                fits=rough.fits,
                setup=rough.setup,
                peak_bytes=rough.peak_bytes,
                seconds=rough.seconds,
            )


def when_more_would_not_help(table: tuple[Scaling, ...], batch_size: int) -> Iterator[str]:
    fitting = [row for row in table if row.fits]
    for index, row in enumerate(fitting[:-1]):
        if all(row.seconds <= _WORTH_MORE * more.seconds for more in fitting[index + 1 :]):
            cause = (
                f"a step has only {batch_size} examples"
                if batch_size <= row.processes
                else "the time goes to launching kernels and to communication between GPUs"
            )
            cards = f"{row.processes} GPU{'s' * (row.processes > 1)}"
            yield f"More than {cards} would not help: {cause}. A larger --batch-size changes that."
            return
