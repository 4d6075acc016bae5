"""When a run writes checkpoints."""

from typing import Annotated

from pydantic import Field

from snugtune.spec.base import Spec
from snugtune.spec.job import Count


class Saving(Spec):
    """Every field is a flag of the same name. None changes what is learned."""

    save_every: Count | None = None
    save_minutes: Annotated[float, Field(gt=0)] = 10.0
    keep_checkpoints: Count = 3
    resume: bool = False
