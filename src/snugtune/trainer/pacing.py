"""Following the clock in a run with `--time`: after each step, how many steps there will be in all."""

import math
import time

from snugtune.spec.base import Spec
from snugtune.step.engines.group import Group

# The steps that are left are changed only if they are off by this share of themselves, and by this of the run.
_OF_THE_REST, _OF_THE_RUN = 0.1, 0.005
# However late a run is, it keeps this share of its steps to lower the learning rate in.
_LEAST_DECAY = 0.02
_FEWEST_STEPS_TIMED = 8
# Steps of a small model differ from their prediction for reasons that the evaluation does not share.
_SLOWDOWNS = (0.5, 3.0)


class Deadline(Spec):
    # Of the whole run, over all the commands that go on with it.
    seconds: float
    # By `time.monotonic` on the first rank's machine.
    ends_at: float
    # Predicted: for one step, and for saving and evaluating after the last.
    step_seconds: float
    ending_seconds: float
    # From --epochs or --max-steps.
    most_steps: int

    @property
    def seconds_left(self) -> float:
        return self.ends_at - time.monotonic()


class Pacer:
    """Only the first rank reads a clock, and the others take its decision."""

    def __init__(self, deadline: Deadline, group: Group) -> None:
        self._deadline, self._group = deadline, group
        # Held-out losses and checkpoints come between two of these, and so count in the pace.
        self._marks = [time.monotonic()]

    @property
    def spent_seconds(self) -> float:
        return self._deadline.seconds - self._deadline.seconds_left

    def steps_in_all(self, done: int, planned: int) -> int:
        self._marks.append(time.monotonic())
        return int(self._group.max(self._decide(done, planned) if self._group.leads else 0)[0])

    def _decide(self, done: int, planned: int) -> int:
        deadline, rest = self._deadline, planned - done
        # It looks back as far as it must look ahead. The first step bears one-off costs, and soon drops out.
        window = min(max(_FEWEST_STEPS_TIMED, rest), max(1, len(self._marks) - 2))
        pace = max(1e-6, (self._marks[-1] - self._marks[-1 - window]) / window)
        # A machine that trains slower than predicted evaluates slower too.
        slowdown = min(max(pace / deadline.step_seconds, _SLOWDOWNS[0]), _SLOWDOWNS[1])
        affordable = round((deadline.seconds_left - slowdown * deadline.ending_seconds) / pace)
        wanted = min(max(affordable, min(rest, math.ceil(_LEAST_DECAY * done))), deadline.most_steps - done)
        is_off = abs(wanted - rest) > max(_OF_THE_REST * rest, _OF_THE_RUN * planned)
        return done + wanted if is_off else planned
