"""A machine that slows a job down: swapping, heat, a GPU that waits, and a pace far below the plan."""

from itertools import pairwise
from statistics import fmean, median

from snugtune.monitor.rules.rule import History, Rule, known
from snugtune.spec.findings import Finding
from snugtune.spec.results import Event
from snugtune.spec.units import format_duration, format_size


class Swapping(Rule):
    """Idle pages in swap cost nothing, and loading a model faults too. It takes both, for a while."""

    code = "swapping"
    _SECONDS, _FAULTS_A_SECOND, _SWAP_BYTES = 10.0, 100, 2**27

    def hear(self, event: Event) -> Finding | None:
        if not event.reading or (swap := event.reading.swap_bytes or 0) < self._SWAP_BYTES:
            return None
        start = event.time - self.history.span(self._SECONDS)
        recent = self.history.between(start, event.time)
        if len(recent) < 3 or not self.history.covers(start):
            return None
        marks = [
            (time, each.major_faults or 0) for time, each in (recent[0], recent[len(recent) // 2], recent[-1])
        ]
        rates = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(marks) if b[0] > a[0]]
        if min(rates, default=0) < self._FAULTS_A_SECOND:
            return None
        fix = "Close other programs, or use fewer data workers and less offloading."
        if plan := self.history.plan:
            flag = "--memory" if plan.hardware.kind == "cpu" else "--ram"
            fix = f"Close other programs, or plan for less: {flag} {0.9 * event.reading.ram_bytes / 2**30:.2f}GiB"
        return self.finding(
            f"The job is swapping: {format_size(swap)} of it is on disk, and it waits for a page "
            f"{fmean(rates):,.0f} times a second.",
            fix,
        )


class Heat(Rule):
    code = "thermal-throttling"
    _SECONDS = 10.0

    def hear(self, event: Event) -> Finding | None:
        start = event.time - self.history.span(self._SECONDS)
        for gpu in event.reading.gpus if event.reading else ():
            if gpu.throttle != "heat" or not self.history.covers(start):
                continue
            recent = self.history.card(gpu.index, start, event.time)
            hot = [each for each in recent if each.throttle == "heat"]
            if len(hot) >= max(3, len(recent) / 2):
                celsius = "" if gpu.celsius is None else f", at {gpu.celsius:.0f} °C"
                return self.finding(
                    f"GPU {gpu.index} lowered its clock to cool down in {len(hot)} of its last {len(recent)} "
                    f"readings{celsius}.",
                    "Clear its vents or add airflow. A lower power limit often gives a steadier pace.",
                )
        return None


class Underuse(Rule):
    code = "gpu-underused"
    _SECONDS, _IDLE, _UNDERUSED, _LOW_PACE = 60.0, 0.02, 0.5, 0.8

    def hear(self, event: Event) -> Finding | None:
        if not (event.reading and event.reading.gpus):
            return None
        busiest = max(known(gpu.utilization for gpu in event.reading.gpus), default=1)
        start = event.time - self._SECONDS
        if busiest >= self._UNDERUSED or not self.history.covers(start) or not self._is_unplanned(start):
            return None
        # Cards may take turns, so the busiest stands for all.
        shares = [
            max(known(gpu.utilization for gpu in each.gpus), default=0)
            for _, each in self.history.between(start, event.time)
        ]
        # A card that does nothing at all is waiting for a download or a model, and has not begun.
        parts = [shares[len(shares) * part // 4 : len(shares) * (part + 1) // 4] for part in range(4)]
        if not all(part and self._IDLE < fmean(part) < self._UNDERUSED for part in parts):
            return None
        return self.finding(
            f"The GPU worked for {fmean(shares):.0%} of the last {self._SECONDS:.0f} s, and waited for the rest.",
            "Look for other programs that keep the CPU or the disk busy."
            if self.history.plan
            else "Raise the micro-batch size, tokenize beforehand, and read values from the GPU less often.",
        )

    def _is_unplanned(self, start: float) -> bool:
        """A small model leaves a card idle by its nature, and the plan's pace already allows for that."""
        if not (plan := self.history.plan):
            return True
        paces = [each.tokens_per_second for each in self.history.paces if each.ended > start]
        return len(paces) >= 3 and median(paces) < self._LOW_PACE * (plan.tokens_per_second or 0)


class SlowPace(Rule):
    """Judged over several spans in a row, so that one pause for a checkpoint or an evaluation does not count."""

    code = "slow-pace"
    _SPAN_SECONDS, _SPANS = 20.0, 3
    # One other busy program halves a CPU's pace, which is no fault.
    _LOW_PACE_ON_A_CPU, _LOW_PACE = 0.3, 0.5
    # The loop's own work is not in the plan, and is most of a very quick step.
    _SECONDS_A_STEP = 0.05

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._marks: list[tuple[float, int]] = []

    def hear(self, event: Event) -> Finding | None:
        plan, seconds, tokens = self.history.plan, event.train_seconds, event.tokens
        if event.plan:
            self._marks = []
        if not (plan and plan.tokens_per_second and seconds and tokens):
            return None
        if self._marks and seconds - self._marks[-1][0] < self._SPAN_SECONDS:
            return None
        marks = self._marks = [*self._marks[-self._SPANS :], (seconds, tokens)]
        expected = 1 / (1 / plan.tokens_per_second + self._SECONDS_A_STEP * plan.steps / plan.tokens)
        low = expected * (self._LOW_PACE_ON_A_CPU if plan.hardware.kind == "cpu" else self._LOW_PACE)
        # A span with no tokens at all was spent on something other than steps.
        slow = [0 < b[1] - a[1] < low * (b[0] - a[0]) for a, b in pairwise(marks)]
        if sum(slow) < self._SPANS:
            return None
        span = seconds - marks[0][0]
        pace = (tokens - marks[0][1]) / span
        in_all = plan.tokens * (event.steps or plan.steps) / plan.steps
        rest = format_duration(max(0, in_all - tokens) / pace)
        return self.finding(
            f"For {format_duration(span)} the run has made {pace:,.0f} tokens/s, against a predicted "
            f"{plan.tokens_per_second:,.0f}. The rest would take {rest}.",
            "Look for other programs that use the machine, and for a power-saving mode.",
        )
