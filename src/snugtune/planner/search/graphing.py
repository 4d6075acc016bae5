"""Whether a run waits for Python for long enough to repay CUDA graphs."""

from snugtune.planner.cost import timing
from snugtune.planner.cost.estimate import Estimate
from snugtune.planner.search.limits import why_not
from snugtune.planner.search.searching import Search

# The gain is predicted and the cost is sure, so the gain must be this many times as large, and worth noticing.
_REPAID_TIMES, _LEAST_GAIN_SHARE = 2, 0.1
# Before the first step, a frame takes three passes that check it, its capture, and about as much to be made ready.
_PASSES_FOR_A_FRAME, _START_SECONDS = 5, 1


def graphed_if_repaid(search: Search) -> Estimate | None:
    """The best setup with graphs, traced in full. It is judged by rough prices, so a plan needs no other full trace."""
    problem, pricer = search.problem, search.pricer
    if "cuda_graphs" in problem.pins or not search.candidates:
        return None
    plain = search.candidates[0].estimate
    unshared = {} if "shared_prefix" in problem.pins else {"shared_prefix": 0}
    setup = plain.setup.model_copy(update={"cuda_graphs": True, **unshared})
    if plain.figures["waits"] or why_not(setup, problem):
        return None
    host, device = plain.figures["seconds:host"], plain.figures["seconds:device"]
    # What graphs would gain with no padding, which spares most plans any trace of them.
    most = timing.elapsed(host, device, 0, is_gpu=True) - device
    if most < (least := max(_REPAID_TIMES * _START_SECONDS, _LEAST_GAIN_SHARE * plain.seconds)):
        return None
    sample = problem.workload.sample(setup, quick=True)
    passes = _PASSES_FOR_A_FRAME * len(sample.frames)
    needed = max(least, _REPAID_TIMES * (_START_SECONDS + passes * plain.seconds / sample.micro_batches))
    if most < needed or not (rough := pricer.rough(setup)).fits or plain.seconds - rough.seconds < needed:
        return None
    return graphed if (graphed := pricer.exact(setup)).fits else None
