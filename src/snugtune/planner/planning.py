"""From a problem to a plan."""

from snugtune.planner import explain
from snugtune.planner.calibrate import slowdown_now
from snugtune.planner.estimate import Estimate
from snugtune.planner.limits import why_not
from snugtune.planner.problem import Problem
from snugtune.planner.remedies import at_length, length_ceiling, longest_fitting, remedies
from snugtune.planner.search import Search
from snugtune.planner.variants import usable_dtypes, variants
from snugtune.spec.findings import Finding
from snugtune.spec.plan import Plan
from snugtune.spec.setup import Setup

# The expected time is a range of this factor either way: for a calibrated machine, and for a named one.
_TIME_SPREAD = {True: 1.25, False: 1.5}


def make_plan(problem: Problem, earlier_setup: Setup | None = None) -> Plan:
    search = Search(problem)
    if earlier_setup is not None and why_not(earlier_setup, problem) is None:
        agrees = all(getattr(earlier_setup, key) == value for key, value in problem.asked_for.items())
        if agrees and (same := search.pricer.exact(earlier_setup)).fits:
            reason = "The setup is that of the run that wrote the job file, and it still fits."
            return _plan(same, search).model_copy(update={"reasons": (reason,), "rejected": ()})
    chosen = search.best()
    plan = _plan(chosen, search)
    return plan if chosen.fits else plan.model_copy(update={"remedies": tuple(remedies(problem, chosen))})


def plan_longest(problem: Problem) -> Plan:
    ceiling = length_ceiling(problem)
    length = longest_fitting(problem, ceiling, stretch=True)
    if length is None:
        return make_plan(at_length(problem, min(16, ceiling), stretch=True))
    search = Search(at_length(problem, length, stretch=True))
    chosen = search.best()
    plan = _plan(chosen, search)
    if length == ceiling and not problem.source.facts.positions_are_learned:
        reason = f"Lengths beyond {ceiling:,} tokens are not searched for this model, and may fit too."
        return plan.model_copy(update={"reasons": (*plan.reasons, reason)})
    return plan


def plan_blind(problem: Problem, why: str) -> Plan:
    """For a model that cannot be traced: one example at a time, and no figure."""
    start = variants(problem, usable_dtypes(problem))[0][0].setup
    cautious = {
        "micro_batch_tokens": 1,
        "checkpointed_layers": problem.source.layer_count * problem.source.can_checkpoint,
    }
    setup = start.model_copy(update=cautious | problem.pins)
    fix = "It runs one example at a time with checkpointing, and --memory cannot be promised."
    untraceable = Finding(code="untraceable", severity="warning", message=why, fix=fix)
    return _bare_plan(setup, problem).model_copy(
        update={"findings": (untraceable, *explain.findings(setup, problem))}
    )


def _bare_plan(setup: Setup, problem: Problem) -> Plan:
    return Plan(
        fits=True,
        steps=problem.workload.schedule.steps,
        tokens=problem.workload.tokens,
        max_length=problem.job.max_length or 0,
        hardware=problem.hardware,
        setup=setup,
    )


def _plan(chosen: Estimate, search: Search) -> Plan:
    problem = search.problem
    spread = _TIME_SPREAD[problem.hardware.device is not None]
    setup, seconds = chosen.setup, chosen.seconds
    if problem.is_cpu:
        # Applied last, so that a passing slowness changes no choice.
        seconds *= slowdown_now(problem.rates, "onednn" if setup.matmul == "onednn" else setup.dtype)
    figures = {
        "fits": chosen.fits,
        "peak_tensor_bytes": chosen.peak_tensor_bytes,
        "peak_bytes": chosen.peak_bytes,
        "host_ram_bytes": chosen.host_ram_bytes,
        "disk_bytes": chosen.disk_bytes,
        "seconds": seconds,
        "seconds_range": (seconds / spread, seconds * spread),
        "tokens_per_second": problem.workload.tokens / seconds,
        "memory": chosen.parts,
        "modelled": chosen.modelled,
        "reasons": tuple(explain.reasons(chosen, search)),
        "rejected": tuple(explain.rivals(chosen, search)),
        "findings": tuple(explain.findings(chosen.setup, problem)),
    }
    return _bare_plan(chosen.setup, problem).model_copy(update=figures)
