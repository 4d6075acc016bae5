"""A model that stays in memory from one prompt to the next."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from threading import RLock

import numpy as np

from snugtune.inference.generation.generate import Generator
from snugtune.inference.saved import Saved
from snugtune.inference.serving.footprint import Demand
from snugtune.inference.serving.loaded import PlannedModel, free_memory
from snugtune.inference.serving.planning import Deployment

# Where more prompts will come, the model is planned for ones this long, and again when one is longer.
_ROOMY_PROMPT_TOKENS = 512
_RESIDENTS: "weakref.WeakSet[Resident]" = weakref.WeakSet()
# A budget changes the whole process's allocator, so one model answers at a time.
TURN = RLock()


class Resident:
    """Between prompts it holds its weights and nothing else: no thread, and no limit on the allocator."""

    def __init__(
        self,
        saved: Saved,
        deployment: Deployment,
        quantize: str,
        spare_rows: int = 0,
        say: Callable[[str], None] | None = None,
    ) -> None:
        """`spare_rows` is how many later prompts to plan for at once. `say` hears when it is loaded, and how."""
        self._saved, self._deployment, self._quantize = saved, deployment, quantize
        self._spare_rows, self._say = spare_rows, say
        self._loaded: tuple[Demand, PlannedModel, Generator] | None = None
        _RESIDENTS.add(self)

    @contextmanager
    def serving(self, demand: Demand) -> Iterator[tuple[Generator, Callable[[], int]]]:
        """Inside its budget, with a function that gives the peak of memory. It is loaded anew if it must be."""
        with TURN:
            if self._loaded and not _covers(self._loaded[0], demand):
                self.unload()
            demand, planned = self._loaded[:2] if self._loaded else self._planned(demand)
            with planned.within_budget():
                if self._loaded is None:
                    if self._say:
                        self._say(planned.description())
                    generator = planned.load()
                    planned.switch_on(generator)
                    self._loaded = demand, planned, generator
                yield self._loaded[2], planned.peak_bytes

    def unload(self) -> None:
        with TURN:
            if self._loaded:
                self._loaded = None
                free_memory()

    def _planned(self, demand: Demand) -> tuple[Demand, PlannedModel]:
        if self._spare_rows:
            longest = max(2 * demand.longest_input, _ROOMY_PROMPT_TOKENS)
            roomy = replace(demand, prompts=np.full(self._spare_rows, longest), samples=True)
            planned = PlannedModel.plan(self._saved, roomy, self._deployment, self._quantize)
            if planned.serving.fits:
                return roomy, planned
        planned = PlannedModel.plan(self._saved, demand, self._deployment, self._quantize)
        return demand, planned.fitting("--max-new-tokens or --beams")


def unload_residents() -> None:
    """Before work that is planned for the whole device. Each is loaded again when it is next asked."""
    for resident in list(_RESIDENTS):
        resident.unload()


def _covers(planned: Demand, asked: Demand) -> bool:
    """Any number of prompts will do, since they go in batches."""
    needs = ("longest_input", "widest_cache", "beams", "samples")
    return all(getattr(asked, need) <= getattr(planned, need) for need in needs)
