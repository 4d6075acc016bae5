"""What a plan says of a mixture of experts."""

from collections.abc import Iterator

from snugtune.models.targets import trains_routers
from snugtune.planner.problem import Problem
from snugtune.spec.findings import Finding


def what_trains(problem: Problem) -> Iterator[str]:
    job, experts = problem.job, problem.source.experts
    if experts is None:
        return
    if job.expert_rank:
        yield (
            f"Each of a layer's {experts.each_layer} experts is adapted at rank {job.expert_rank}, "
            f"and a token passes through {experts.active} of them."
        )
    if weight := problem.balancing_weight:
        yield f"The routers are trained, with the model's balancing loss at a weight of {weight:g}."
    elif trains_routers(problem.source.outline, job):
        yield "The routers are trained, and the model's config asks for no balancing loss."
    else:
        yield "The routers are frozen. `--targets all-linear,router` trains them too."


def findings(problem: Problem) -> Iterator[Finding]:
    job, source = problem.job, problem.source
    if job.method != "lora" or job.expert_rank:
        return
    if source.experts:
        share = source.experts.numbers / source.parameter_count
        message = f"--targets leaves out the experts, which are {share:.0%} of the weights."
        yield Finding(
            code="frozen-experts", severity="note", message=message, fix="Add `experts` to --targets."
        )
    elif source.has_own_stacks:
        message = (
            "This model's experts do not use transformers' experts interface, so they are neither adapted nor "
            "quantized. Only its linear layers are."
        )
        yield Finding(code="frozen-experts", severity="note", message=message)
