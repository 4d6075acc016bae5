"""What a run is told to do, and how far it has come. Both pass between processes as JSON."""

from pydantic import BaseModel

from snugtune.spec.base import Spec
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan
from snugtune.spec.results import TrainResult
from snugtune.spec.saving import Saving
from snugtune.spec.using import BaseIdentity
from snugtune.trainer.pacing import Deadline


class DataStamp(Spec):
    """Tells whether two commands would train on the very same tokens."""

    examples: int
    held_out: int
    tokens: int
    digest: str


class RunState(BaseModel):
    """With the engine's tensors it is all that a resumed run needs: rows, rates and random state each follow
    from the step's number."""

    format_version: int = 2
    data: DataStamp
    # Format 1 has none.
    base: BaseIdentity | None = None
    losses: list[float] = []
    rewards: list[float] = []
    tokens: int = 0
    skipped_steps: int = 0
    seconds: float = 0.0
    reference_seconds: float = 0.0
    # fp16's loss scale, and the steps since it last fell.
    loss_scale: tuple[float, int] | None = None
    held_out_losses: dict[int, float] = {}
    # The step whose weights are kept for having the lowest of those.
    best_step: int | None = None
    peak_bytes: int = 0
    # From a count of steps done to the total that the run aimed for from then on. Only `--time` gives several.
    resized: dict[int, int] = {}
    # Of `--time`, by all the commands so far.
    spent_seconds: float = 0.0
    # In a sweep: at its latest pause, the summed loss and the count of each block of the rows set aside.
    block_losses: list[tuple[float, float]] = []

    @property
    def is_at_end(self) -> bool:
        return self.steps >= self.resized[max(self.resized)]

    @property
    def steps(self) -> int:
        return len(self.losses)

    def result(self, out: str, plan: Plan) -> TrainResult:
        """With nothing evaluated."""
        return TrainResult(
            out=out,
            steps=self.steps,
            tokens=self.tokens,
            train_seconds=self.seconds,
            reference_seconds=self.reference_seconds,
            losses=tuple(self.losses),
            rewards=tuple(self.rewards),
            skipped_steps=self.skipped_steps,
            peak_bytes=self.peak_bytes,
            plan=plan,
            eval=None,
            findings=(),
        )


class Order(Spec):
    # With its defaults resolved.
    job: Job
    plan: Plan
    saving: Saving
    out: str
    data: DataStamp
    base: BaseIdentity
    # The name of a verified checkpoint.
    start_from: str | None = None
    deadline: Deadline | None = None
    # In a sweep: the step after which it writes a checkpoint and returns, with no model saved.
    pause_at: int | None = None
