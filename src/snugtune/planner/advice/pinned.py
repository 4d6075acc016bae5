"""What `plan` and `train` say of the user's own choices."""

import contextlib
from collections.abc import Iterator

from snugtune.planner.advice.judgements import highest_learning_rate, saving, too_high
from snugtune.planner.cost.pricing import Pricer, UntraceableError
from snugtune.planner.problem import Problem
from snugtune.planner.search.limits import why_not
from snugtune.spec.findings import Finding
from snugtune.spec.setup import Setup

# A field of the setup, its value with no saving, the finding's code, and the saving's name.
_SAVINGS = (
    ("quantize", "none", "needless-quantization", "quantization"),
    ("checkpointed_layers", 0, "needless-checkpointing", "checkpointing"),
)


def advice(setup: Setup, problem: Problem) -> Iterator[Finding]:
    yield from _learning_rate(problem)
    with contextlib.suppress(UntraceableError):
        yield from _needless_savings(setup, problem)


def _learning_rate(problem: Problem) -> Iterator[Finding]:
    job, source = problem.job, problem.source
    # Counting parameters builds the model, and matters only for this method.
    parameters = source.parameter_count if job.method == "full" else None
    highest = highest_learning_rate(job.method, source.is_seq2seq, parameters)
    if job.lr and job.lr > highest:
        fix = "Leave --lr out for the default."
        yield Finding(
            code="high-learning-rate", severity="warning", message=too_high(job.lr, highest), fix=fix
        )


def _needless_savings(setup: Setup, problem: Problem) -> Iterator[Finding]:
    for name, plain, code, noun in _SAVINGS:
        without = setup.model_copy(update={name: plain})
        if name not in problem.asked_for or without == setup or why_not(without, problem):
            continue
        pricer = Pricer(problem)
        if gain := saving(pricer.rough(setup), pricer.rough(without), problem.hardware.memory_bytes):
            message = f"The job needs no {noun}. Without it, {gain.evidence}."
            fix = f"Leave out {f'--set {name}' if name in problem.pins else f'--{name}'}."
            yield Finding(code=code, severity=gain.severity, message=message, fix=fix)
