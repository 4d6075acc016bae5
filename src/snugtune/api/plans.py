"""`plan`, which gives an earlier plan again, without importing transformers, if all that it depends on is the same."""

from typing import Any

from snugtune.api.inputs import rows_as_files
from snugtune.planner.kept import KeptPlan, at_one_commit
from snugtune.spec.collector import importing
from snugtune.spec.errors import InputError
from snugtune.spec.options import Name
from snugtune.spec.plan import Plan
from snugtune.spec.request import Request


def plan(
    model: Name, data: Any = None, *, examples: int | None = None, longest: bool = False, **options: Any
) -> Plan:
    """What fits, how fast, and why, from the model's config alone. If nothing fits, `fits` is false.

    With no data, there are `examples` examples, each as long as the length limits.
    """
    with rows_as_files({"data": data, **options}) as (options, given_files):
        request = Request.of(model, options)
        if request.job.data is not None and examples is not None:
            raise InputError("--examples is for planning without data, but data was given.", "Leave one out.")
        request = at_one_commit(request)
        # Rows that are given in memory get a file of another name each time.
        kept = None if given_files else KeptPlan.of(request, examples, longest)
        if kept and (made := kept.load()):
            return kept.at_present_pace(made)
        with importing():
            from snugtune.api.planning import new_plan

        made = new_plan(request, examples, longest, is_paced=kept is None)
        if kept is None:
            return made
        kept.save(made)
        return kept.at_present_pace(made)
