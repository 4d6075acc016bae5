"""Made-up runs: the events of a GPU that is healthy or not, and run folders that hold them."""

import json
import random
import shutil
from pathlib import Path

from snugtune.spec.plan import Plan
from snugtune.spec.readings import GpuReading, Reading
from snugtune.spec.results import Event

RELEASED = Path(__file__).parent / "trainer/released/format-1"
MIB = 2**20
TOKENS_A_STEP = 1000
# A laptop's card at its ease, and spilling: 82 W falls to 65 W, and steps take half as long again.
HEALTHY = {"seconds": 0.5, "watts": 82, "used": 7000, "utilization": 0.97, "throttle": None, "celsius": 71}
SPILLING = HEALTHY | {"seconds": 0.75, "watts": 65, "used": 8050, "utilization": 1.0}


def laptop_plan(steps=1000, kind="cuda", tokens_per_second=2000.0):
    plan = Plan.model_validate_json((RELEASED / "plan.json").read_text())
    hardware = plan.hardware.model_copy(update={"kind": kind, "memory_bytes": 7800 * MIB})
    changes = {"steps": steps, "tokens": steps * TOKENS_A_STEP, "tokens_per_second": tokens_per_second}
    return plan.model_copy(update=changes | {"hardware": hardware, "peak_bytes": 7000 * MIB})


def trace(*phases, noise=0.03, seed=0, with_steps=True):
    """Each phase is a number of steps and the machine's state in them. Sensors are read twice a second."""
    chance = random.Random(seed)
    now = read_at = faults = step = 0

    def noisy(value):
        return None if value is None else value * chance.lognormvariate(0, noise)

    for steps, state in phases:
        for _ in range(steps):
            now, step = now + noisy(state["seconds"]), step + 1
            while (read_at + 0.5) < now:
                read_at, faults = read_at + 0.5, faults + state.get("faults", 0) // 2
                gpu = GpuReading(
                    index=0,
                    used_bytes=state["used"] * MIB,
                    total_bytes=8188 * MIB,
                    utilization=state["utilization"],
                    watts=noisy(state["watts"]),
                    limit_watts=115,
                    celsius=state["celsius"],
                    throttle=state["throttle"],
                )
                reading = Reading(
                    ram_bytes=3000 * MIB,
                    swap_bytes=state.get("swap", 0) * MIB,
                    major_faults=faults,
                    shared_gpu_bytes=state["shared"] * MIB if "shared" in state else None,
                    gpus=(gpu,),
                )
                yield Event(kind="reading", time=read_at, reading=reading)
            if with_steps:
                yield step_event(step, noisy(1 + 2 / step**0.5), now, memory_bytes=state["used"] * MIB)


def step_event(step, loss, seconds=None, **figures):
    seconds = seconds or step / 2
    return Event(
        kind="step",
        time=seconds,
        step=step,
        tokens=step * TOKENS_A_STEP,
        train_seconds=seconds,
        loss=loss,
        **figures,
    )


def held_out_event(step, loss):
    return Event(kind="held_out", time=step / 2, step=step, loss=loss)


def run_folder(path, events=None, finished=True, **evaluation):
    """A released run, with other events and more in its `eval`."""
    shutil.copytree(RELEASED, path)
    if events is not None:
        (path / "events.jsonl").write_text("".join(map(logged, events)), encoding="utf-8")
    summary = json.loads((path / "summary.json").read_text())
    summary["eval"] |= evaluation
    (path / "summary.json").write_text(json.dumps(summary))
    if not finished:
        (path / "summary.json").unlink()
    return path


def logged(event):
    return event.model_dump_json(exclude_none=True) + "\n"
