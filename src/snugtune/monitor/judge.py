"""From a job's events to findings, each said once."""

from snugtune.monitor.rules.learning import Divergence, Overfitting, SkippedSteps
from snugtune.monitor.rules.machine import Heat, SlowPace, Swapping, Underuse
from snugtune.monitor.rules.rule import History, Rule
from snugtune.monitor.rules.spill import Spill
from snugtune.spec.findings import Finding
from snugtune.spec.machine import OperatingSystem
from snugtune.spec.results import Event

_CAUSES_OF_SLOWNESS = (Spill, Swapping, Heat, Underuse)
_OF_LEARNING = (SkippedSteps, Divergence, Overfitting)


class Judge:
    def __init__(self, os: OperatingSystem) -> None:
        self._history = History(os)
        kinds = (*_CAUSES_OF_SLOWNESS, SlowPace, *_OF_LEARNING)
        self._rules: dict[type[Rule], Rule] = {kind: kind(self._history) for kind in kinds}

    def hear(self, event: Event) -> list[Finding]:
        self._history.add(event)
        found = {kind: finding for kind, rule in self._rules.items() if (finding := rule.hear(event))}
        for kind in found:
            self._rules.pop(kind, None)
            if kind in _CAUSES_OF_SLOWNESS:
                # It would add nothing to a finding that names the cause.
                self._rules.pop(SlowPace, None)
        return list(found.values())

    def recall(self, event: Event) -> None:
        """For what a resumed run did earlier. Its learning carries over, and its machine's state does not."""
        for kind in _OF_LEARNING:
            self._rules[kind].hear(event)
