"""From a problem to a plan."""

from dataclasses import replace

from snugtune.planner import explain
from snugtune.planner.advice import notes
from snugtune.planner.cost.estimate import Estimate
from snugtune.planner.cost.pricing import Pricer
from snugtune.planner.machines import at_present_pace
from snugtune.planner.problem import Problem
from snugtune.planner.rivals import rivals
from snugtune.planner.search.graphing import graphed_if_repaid
from snugtune.planner.search.limits import why_not
from snugtune.planner.search.remedies import at_length, length_ceiling, longest_fitting, remedies
from snugtune.planner.search.scaling import Counts, when_more_would_not_help
from snugtune.planner.search.searching import Search
from snugtune.planner.search.variants import usable_dtypes, variants
from snugtune.spec.collector import old_objects_spared
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding
from snugtune.spec.plan import Plan
from snugtune.spec.setup import Setup

# The expected time is a range of this factor either way: for a calibrated machine, and for a named one.
_TIME_SPREAD = {True: 1.25, False: 1.5}


@old_objects_spared()
def make_plan(problem: Problem, earlier_setup: Setup | None = None) -> Plan:
    if earlier_setup is not None and (same := _plan_again(problem, earlier_setup)):
        return same
    counts = Counts(problem)
    search = counts.chosen()
    chosen, table = graphed_if_repaid(search) or search.best(), tuple(counts.table())
    plan = _plan(chosen, search)
    reasons = (*plan.reasons, *when_more_would_not_help(table, problem.workload.schedule.batch_size))
    found = () if chosen.fits else tuple(remedies(search.problem, chosen))
    return plan.model_copy(update={"scaling": table, "reasons": reasons, "remedies": found})


def _plan_again(problem: Problem, setup: Setup) -> Plan | None:
    agrees = all(getattr(setup, key) == value for key, value in problem.asked_for.items())
    has_devices = setup.processes <= problem.pins.get("processes", problem.hardware.devices)
    if not (agrees and has_devices) or why_not(setup, shared := problem.on(setup.processes)):
        return None
    search = Search(shared)
    if not (same := search.pricer.exact(setup)).fits:
        return None
    reason = "The job file records the setup of an earlier run, which still fits and is used again."
    return _plan(same, search).model_copy(update={"reasons": (reason,), "rejected": ()})


def learning_alike(problem: Problem, setup: Setup) -> Problem:
    """Pinned to learn as a run with this setup did, and to read the state that it saved."""
    kept = [
        "path",
        "dtype",
        "adapter_storage",
        "quantize",
        "optimizer",
        "update_in_backward",
        "fp32_residual",
    ]
    # Weights that were published in 16 bits are the same in any storage.
    is_exact_anyway = problem.job.method == "lora" and problem.source.saved_dtype != "fp32"
    # Another dtype or engine may need another storage.
    is_moved = any(
        problem.pins.get(name, value) != value for name, value in setup if name in ("dtype", "engine")
    )
    kept += [] if is_exact_anyway or is_moved else ["storage"]
    pins = {name: getattr(setup, name) for name in kept} | problem.pins
    fixed = "path", "adapter_storage", "quantize", "optimizer"
    for name in (name for name in fixed if pins[name] != getattr(setup, name)):
        raise InputError(
            f"This run began with {name}={getattr(setup, name)}, and cannot go on with {pins[name]}.",
            f"Leave out --set {name}.",
        )
    return replace(problem, pins=pins)


def plan_leaner(problem: Problem, plan: Plan) -> Plan | None:
    """The next setup down from one that ran out of memory, if there is one that learns the same."""
    if plan.peak_bytes is None or plan.peak_tensor_bytes is None:
        return None
    shared = learning_alike(problem, plan.setup).on(plan.setup.processes)
    passing = sum(plan.memory.get(name, 0) for name in ("activations", "loss"))
    pricer = Pricer(shared)
    # The interpreter's size has changed since that plan.
    was = pricer.exact(plan.setup).peak_bytes
    # First a third of what passes, and when little of that is left, a tenth of everything.
    for cut in (passing // 3, plan.peak_tensor_bytes // 10):
        hardware = shared.hardware.model_copy(update={"memory_bytes": was - cut})
        setup = Search(replace(shared, hardware=hardware)).best().setup
        if (leaner := pricer.exact(setup)).peak_tensor_bytes < 0.99 * plan.peak_tensor_bytes:
            changes = {"reasons": ("This setup replaces one that ran out of memory.",), "rejected": ()}
            return _plan(leaner, Search(shared)).model_copy(update=changes)
    return None


def plan_wider(problem: Problem, plan: Plan) -> Plan | None:
    """For a run that passed fp16's range: one with its residual stream in fp32, if it had none and that fits."""
    if plan.setup.path == "stock" or plan.setup.fp32_residual or "fp32_residual" in problem.pins:
        return None
    alike = learning_alike(problem, plan.setup.model_copy(update={"fp32_residual": True}))
    search = Search(alike.on(plan.setup.processes))
    changes = {"reasons": ("This setup replaces one that overflowed fp16.",), "rejected": ()}
    return _plan(best, search).model_copy(update=changes) if (best := search.best()).fits else None


@old_objects_spared()
def plan_longest(problem: Problem) -> Plan:
    # One device that streams its layers has as much room for an example as any of several.
    problem = problem.on(
        problem.pins.get("processes", 1 if "engine" not in problem.pins else problem.hardware.devices)
    )
    ceiling = length_ceiling(problem)
    length = longest_fitting(problem, ceiling, stretch=True)
    search = Search(at_length(problem, length or min(16, ceiling), stretch=True))
    plan = _plan(chosen := search.best(), search)
    if not chosen.fits:
        return plan.model_copy(update={"remedies": tuple(remedies(search.problem, chosen))})
    if length == ceiling and not problem.source.facts.positions_are_learned:
        reason = f"Lengths beyond {ceiling:,} tokens are not searched for this model, and may fit too."
        return plan.model_copy(update={"reasons": (*plan.reasons, reason)})
    return plan


def plan_blind(problem: Problem, why: str) -> Plan:
    """For a model that cannot be traced: one example at a time, and no figure."""
    problem = problem.on(problem.pins.get("processes", problem.hardware.devices))
    start = variants(problem, usable_dtypes(problem))[0][0].setup
    cautious = {
        "micro_batch_tokens": 1,
        "checkpointed_layers": problem.source.layer_count * problem.source.can_checkpoint,
    }
    setup = start.model_copy(update=cautious | problem.pins)
    fix = "It trains one example at a time with gradient checkpointing, and may exceed --memory."
    untraceable = Finding(code="untraceable", severity="warning", message=why, fix=fix)
    return _bare_plan(setup, problem).model_copy(
        update={"findings": (untraceable, *notes.findings(setup, problem))}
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


def plan_of(chosen: Estimate, problem: Problem, spread: float) -> Plan:
    """Its figures alone. The time may be off by the factor `spread` either way."""
    setup, seconds = chosen.setup.model_copy(update=chosen.sampling), chosen.seconds
    figures = {
        "fits": chosen.fits,
        "peak_tensor_bytes": chosen.peak_tensor_bytes,
        "peak_bytes": chosen.peak_bytes,
        "host_ram_bytes": chosen.host_ram_bytes,
        "disk_bytes": chosen.disk_bytes,
        "spill_bytes": chosen.spill_bytes,
        "seconds": seconds,
        "seconds_range": (seconds / spread, seconds * spread),
        "tokens_per_second": problem.workload.tokens / seconds,
        "reference_seconds": chosen.reference_seconds,
        "memory": chosen.parts,
        "modelled": chosen.modelled,
    }
    return _bare_plan(setup, problem).model_copy(update=figures)


def _plan(chosen: Estimate, search: Search) -> Plan:
    problem = search.problem
    explained = {
        "reasons": (*notes.of_objective(chosen, problem), *explain.reasons(chosen, search)),
        "rejected": tuple(rivals(chosen, search)),
        "findings": (
            *notes.findings(chosen.setup, problem),
            *notes.unpriced(chosen),
            *notes.instead_of_streaming(chosen, search),
        ),
    }
    plan = plan_of(chosen, problem, _TIME_SPREAD[problem.hardware.device is not None]).model_copy(
        update=explained
    )
    return at_present_pace(plan, problem.calibration or problem.rates) if problem.is_paced else plan
