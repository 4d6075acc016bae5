"""Training by a plan until the model is saved, as the process that planned it sees it."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub

from snugtune.data.prepare import Prepared
from snugtune.machine.budget import Budget, OutOfMemoryError
from snugtune.models.weights.identity import identify
from snugtune.ops.device import Device
from snugtune.planner.planning import plan_leaner, plan_wider
from snugtune.planner.problem import Problem
from snugtune.spec.cache import cache_folder
from snugtune.spec.disk import require_disk
from snugtune.spec.errors import OverflowedError
from snugtune.spec.findings import Finding
from snugtune.spec.plan import Plan
from snugtune.spec.results import Emit
from snugtune.spec.setup import DTYPE_BYTES
from snugtune.spec.using import BaseIdentity
from snugtune.step.engines.group import Group
from snugtune.trainer.checkpoints import Checkpoints
from snugtune.trainer.state import Order, RunState
from snugtune.trainer.worker import Worker

if TYPE_CHECKING:
    from snugtune.trainer.ranks.serving import Leader


def run(
    order: Order,
    problem: Problem,
    data: Prepared,
    open_folder: Callable[[Plan], None],
    emit: Emit,
    leader: "Leader | None",
) -> tuple[Plan, RunState]:
    """Gives the plan that it ended on. The folder is opened only for step 1, so that bad input leaves nothing."""

    def pass_on(kind: str, **fields: Any) -> None:
        if fields.get("phase") == "training":
            open_folder(order.plan)
        emit(kind, **fields)

    while True:
        try:
            if leader:
                return order.plan, leader.serve(order, problem.source, data, pass_on)
            return order.plan, _attempt(order, problem, data, pass_on)
        except (OutOfMemoryError, OverflowedError) as error:
            # Without its traceback, which holds the model.
            failure = type(error)(error.message, error.fix)
        gc.collect()
        Budget.of(order.plan.hardware, order.plan.peak_bytes).give_back()
        is_overflow = isinstance(failure, OverflowedError)
        replan = plan_wider if is_overflow else plan_leaner
        code = "fp16-overflowed" if is_overflow else "out-of-memory"
        # Under torchrun the other processes are not ours to start again.
        if leader or (plan := replan(problem, order.plan)) is None:
            raise failure
        changes = " ".join(
            f"{key}={value}".lower() for key, value in plan.setup.differences(order.plan.setup).items()
        )
        message = f"{failure.message} The run continues with {changes}, which does not change what it learns."
        emit("finding", finding=Finding(code=code, severity="warning", message=message))
        emit("plan", plan=plan)
        start_from = Checkpoints(Path(order.out)).latest(lambda finding: emit("finding", finding=finding))
        order = order.model_copy(update={"plan": plan, "start_from": start_from})


def _attempt(order: Order, problem: Problem, data: Prepared, emit: Emit) -> RunState:
    plan = order.plan
    if plan.setup.engine == "local":
        worker = Worker(order, problem.source, data, problem.workload, Group(), emit)
        device = Device.named(plan.hardware.device or "cpu")
        return worker.run(device, Budget.of(plan.hardware, plan.peak_bytes))
    # Not every build of torch has what this imports.
    from snugtune.trainer.ranks.launching import launch

    return launch(order, emit)


def fetch_base(problem: Problem, plan: Plan, out: Path, emit: Emit) -> BaseIdentity:
    """Downloads the weights, once there is room for them and for the result, and identifies them."""
    require_disk(out, plan.disk_bytes or 0, "The result", "Free some space, or give another --out.")
    if plan.spill_bytes:
        fix = "Free some space, or set SNUGTUNE_CACHE to a larger disk."
        require_disk(cache_folder("spill"), plan.spill_bytes, "Streaming the quantized layers", fix)
    if not problem.source.is_downloaded:
        size = problem.source.parameter_count * DTYPE_BYTES[problem.source.saved_dtype]
        size //= 1 if problem.source.saved_quantization == "none" else 2
        cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
        require_disk(
            cache, size, "Downloading the model", "Free some space, or set HF_HOME to a larger disk."
        )
        emit("stage", phase="downloading", stage="Downloading the model")
        problem.source.checkpoint()
    emit("stage", phase="identifying", stage="Identifying the model")
    return identify(problem.source)
