"""Whether a run waits for Python for long enough to repay CUDA graphs."""

from snugtune.planner.cost import timing
from snugtune.planner.cost.estimate import Estimate
from snugtune.planner.cost.pricing import Pricer
from snugtune.planner.search.limits import why_not

# The gain is predicted and the cost is sure, so the gain must be this many times as large, and worth noticing.
_REPAID_TIMES, _LEAST_GAIN_SHARE = 2, 0.1
# Before the first step, a frame takes three passes that check it, its capture, and about as much to be made ready.
_PASSES_FOR_A_FRAME, _START_SECONDS = 5, 1


def graphed_if_repaid(chosen: Estimate, pricer: Pricer) -> Estimate:
    problem, figures = pricer.problem, chosen.figures
    unshared = {} if "shared_prefix" in problem.pins else {"shared_prefix": 0}
    setup = chosen.setup.model_copy(update={"cuda_graphs": True, **unshared})
    if "cuda_graphs" in problem.pins or not chosen.fits or figures["waits"] or why_not(setup, problem):
        return chosen
    host, device = figures["seconds:host"], figures["seconds:device"]
    # What graphs would gain with no padding, which spares most plans another trace.
    most = timing.elapsed(host, device, 0, is_gpu=True) - device
    if most < max(_REPAID_TIMES * _START_SECONDS, _LEAST_GAIN_SHARE * chosen.seconds):
        return chosen
    sample = problem.workload.sample(setup)
    passes = _PASSES_FOR_A_FRAME * len(sample.frames)
    cost = _START_SECONDS + passes * chosen.seconds / sample.micro_batches
    needed = max(_REPAID_TIMES * cost, _LEAST_GAIN_SHARE * chosen.seconds)
    if most < needed:
        return chosen
    graphed = pricer.exact(setup)
    return graphed if graphed.fits and chosen.seconds - graphed.seconds >= needed else chosen
