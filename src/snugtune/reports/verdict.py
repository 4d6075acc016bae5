"""What a run came to, in words and in a few figures."""

import re
from typing import Any, Literal, NamedTuple

from snugtune.monitor.rules.learning import held_out_trend
from snugtune.reports.record import Run
from snugtune.reports.scores import is_number
from snugtune.spec.units import format_duration, format_size


class Verdict(NamedTuple):
    tone: Literal["good", "bad", "open"]
    text: str
    detail: str = ""


class Figure(NamedTuple):
    name: str
    measured: str
    predicted: str


def verdict(run: Run) -> Verdict:
    if not run.summary:
        done = f"{run.log.steps[-1].step if run.log.steps else 0:,} of {run.plan.steps:,} steps"
        if stop := run.log.stop:
            tone: Any = "bad" if stop.severity == "error" else "open"
            return Verdict(tone, f"No verdict: the run ended after {done}.", f"{stop.message} {stop.fix}")
        return Verdict("open", f"No verdict yet: the run has done {done}.")
    if not (comparison := run.summary.eval):
        return Verdict("open", "No verdict: nothing was held out, so the base model was not compared.")
    examples = f"{comparison.examples:,} held-out example{'s' * (comparison.examples != 1)}"
    if comparison.verdict_text:
        tone = {"better": "good", "worse": "bad"}.get(comparison.verdict or "", "open")
        headline, *rest = re.split(r"[.:] ", comparison.verdict_text, maxsplit=1)
        if not rest:
            return Verdict(tone, headline)
        return Verdict(tone, f"{headline}.", rest[0][:1].upper() + rest[0][1:])
    base, tuned = comparison.base.get("loss"), comparison.tuned.get("loss")
    if is_number(base) and is_number(tuned) and tuned < base:
        return Verdict("good", f"Better than the base model, by the loss on {examples}.")
    return Verdict("bad", f"No better than the base model, by the loss on {examples}.")


def outlook(run: Run) -> str:
    """Whether more training would help."""
    curve = run.log.held_out
    match held_out_trend(list(curve.values())):
        case "improving":
            return f"Held-out loss was still improving at step {max(curve):,}, so more steps or data should help."
        case "level":
            return f"Held-out loss had levelled off by step {max(curve):,}, so try more data rather than more steps."
        case "near zero":
            return (
                f"Held-out loss was near zero by step {max(curve):,}, so this data has little left to teach."
            )
        case "rising":
            best = min(curve, key=curve.__getitem__)
            return (
                f"Held-out loss was lowest at step {best:,} and rose after it, so more steps would not help."
            )
    return ""


def figures(run: Run) -> list[Figure]:
    plan, last = run.plan, run.log.last_step
    if summary := run.summary:
        steps, tokens, seconds, peak = (
            summary.steps,
            summary.tokens,
            summary.train_seconds,
            summary.peak_bytes,
        )
    elif last:
        steps, tokens, seconds = last.step or 0, last.tokens or 0, last.train_seconds or 0
        peak = max(row.memory_bytes or 0 for row in run.log.steps)
    else:
        return []
    return [
        Figure("Steps", f"{steps:,}", f"{plan.steps:,}"),
        Figure(
            "Training time", format_duration(seconds), format_duration(plan.seconds) if plan.seconds else ""
        ),
        Figure(
            "Tokens a second",
            f"{tokens / seconds:,.0f}" if seconds else "",
            f"{plan.tokens_per_second:,.0f}" if plan.tokens_per_second else "",
        ),
        Figure("Peak memory", format_size(peak), format_size(plan.peak_bytes) if plan.peak_bytes else ""),
    ]
