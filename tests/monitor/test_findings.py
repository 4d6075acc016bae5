"""Each fault raises its own finding and no other, and a healthy run raises none."""

import math
import random

import pytest
from traces import HEALTHY, SPILLING, held_out_event, laptop_plan, step_event, trace

from snugtune.monitor.judge import Judge
from snugtune.spec.results import Event

FULL = HEALTHY | {"used": 8050}
PLAN = laptop_plan()


def judged(events, plan=PLAN, os="wsl"):
    """Each finding, with the step after which it came."""
    judge, found, step = Judge(os), [], 0
    for event in [*([Event(kind="plan", time=0, plan=plan)] if plan else []), *events]:
        step = event.step or step
        found += [(finding, step) for finding in judge.hear(event)]
    return found


def codes(*arguments, **options):
    return [finding.code for finding, _ in judged(*arguments, **options)]


def losses(values):
    return [step_event(step, loss) for step, loss in enumerate(values, 1)]


@pytest.mark.parametrize("before", [HEALTHY, FULL, FULL | {"throttle": "power"}])
@pytest.mark.parametrize("seconds", [0.25, 0.5, 8])
def test_a_spill_is_found_within_ten_steps(before, seconds):
    phases = (20, before | {"seconds": seconds}), (30, SPILLING | {"seconds": 1.5 * seconds})
    for seed in range(10):
        ((finding, step),) = judged(trace(*phases, seed=seed), laptop_plan(tokens_per_second=1000 / seconds))
        assert finding.code == "vram-spill" and 20 < step < 30
    assert " W to " in finding.message and "tokens/s" in finding.message and "--memory" in finding.fix


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (FULL, []),
        (SPILLING | {"throttle": "heat", "celsius": 88}, ["thermal-throttling"]),
        # Unplugged from the mains.
        (SPILLING | {"throttle": "power"}, []),
        (SPILLING | {"used": 6000}, []),
        # Waiting for the CPU, and then doing dearer work.
        (SPILLING | {"utilization": 0.65}, []),
        (SPILLING | {"watts": 90}, []),
    ],
)
@pytest.mark.parametrize("is_ours", [True, False])
def test_what_only_looks_like_a_spill_is_not_called_one(after, expected, is_ours):
    events = trace((60, FULL), (200, after), with_steps=is_ours)
    assert codes(events, PLAN if is_ours else None) == expected


@pytest.mark.parametrize("state", [HEALTHY, FULL])
def test_a_noisy_healthy_run_raises_nothing(state):
    for seed in range(3):
        assert codes(trace((1000, state), noise=0.15, seed=seed)) == []
        assert codes(trace((1000, state), noise=0.15, seed=seed, with_steps=False), None) == []


def test_a_spill_in_someone_elses_job_is_found_from_sensors_alone():
    assert codes(trace((30, HEALTHY), (12, SPILLING), with_steps=False), None, "linux") == ["vram-spill"]
    from_the_start = list(trace((30, SPILLING), with_steps=False))
    assert (codes(from_the_start, None, "wsl"), codes(from_the_start, None, "linux")) == (["vram-spill"], [])


def test_windows_counter_shows_a_spill_with_no_other_sign_but_pinned_memory_does_not():
    ((finding, _),) = judged(trace((5, HEALTHY | {"shared": 80}), (8, FULL | {"shared": 1000})), os="windows")
    assert finding.code == "vram-spill" and "920 MiB" in finding.message
    assert codes(trace((5, HEALTHY | {"shared": 2000}), (50, FULL | {"shared": 2000})), os="windows") == []


@pytest.mark.parametrize("is_ours", [True, False])
def test_faults_are_found_where_readings_are_dear_and_come_seldom(is_ours):
    hot, swapping = HEALTHY | {"throttle": "heat"}, HEALTHY | {"swap": 900, "faults": 3000}
    events = trace((200, HEALTHY), (80, SPILLING), (80, hot), (80, swapping), with_steps=is_ours)
    sparse = [event for event in events if not event.reading or event.time % 6 == 0]
    assert codes(sparse, PLAN if is_ours else None) == ["vram-spill", "thermal-throttling", "swapping"]


def test_a_card_with_no_power_sensor_is_judged_by_pace():
    assert codes(trace((20, HEALTHY | {"watts": None}), (9, SPILLING | {"watts": None}))) == ["vram-spill"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"swap": 900, "faults": 3000, "seconds": 3}, ["swapping"]),
        ({"swap": 900}, []),
        ({"faults": 3000}, []),
        ({"utilization": 0.3, "seconds": 0.9}, ["gpu-underused"]),
        # A small model, whose plan expected as much.
        ({"utilization": 0.3}, []),
        ({"seconds": 1.5}, ["slow-pace"]),
    ],
)
def test_a_slow_machine_gets_its_cause(change, expected):
    assert codes(trace((20, HEALTHY), (200, HEALTHY | change))) == expected


def test_a_card_that_waits_for_a_download_is_not_underused():
    idle, underused = HEALTHY | {"utilization": 0}, HEALTHY | {"utilization": 0.3}
    assert codes(trace((300, idle), (300, HEALTHY), (300, idle), with_steps=False), None) == []
    assert codes(trace((300, idle), (130, underused), with_steps=False), None) == ["gpu-underused"]


def test_pauses_a_busy_cpu_and_very_quick_steps_are_not_a_slow_pace():
    assert codes(trace(*[(50, HEALTHY), (1, HEALTHY | {"seconds": 200})] * 4)) == []
    scoring = [
        Event(kind="progress", time=t, step=1, tokens=1000 + (t > 70), train_seconds=t) for t in range(1, 99)
    ]
    assert codes(scoring) == []
    on_a_cpu = laptop_plan(kind="cpu")
    assert codes(trace((100, HEALTHY | {"seconds": 1.4})), on_a_cpu) == []
    assert codes(trace((100, HEALTHY | {"seconds": 3})), on_a_cpu) == ["slow-pace"]
    assert codes(trace((2000, HEALTHY | {"seconds": 0.04})), laptop_plan(2000, tokens_per_second=1e6)) == []


def test_after_a_new_plan_the_pace_is_judged_against_that():
    events = list(trace((40, FULL), (100, SPILLING | {"seconds": 1.5})))
    cut = next(place for place, event in enumerate(events) if event.step == 40) + 1
    events.insert(cut, Event(kind="plan", time=20, plan=laptop_plan(tokens_per_second=700)))
    assert codes(events, os="linux") == []


@pytest.mark.parametrize(
    ("skipped", "severity", "when"), [({1, 2}, "note", 100), (range(1, 101, 2), "warning", 21)]
)
def test_skipped_steps_are_told_at_the_end_or_at_once_if_many(skipped, severity, when):
    events = [step_event(step, 1.0, skipped=step in skipped) for step in range(1, 101)]
    ((finding, step),) = judged(events, laptop_plan(100))
    assert (finding.code, finding.severity, step) == ("skipped-steps", severity, when)


def test_a_resumed_run_remembers_its_skipped_steps_and_counts_each_once():
    judge = Judge("linux")
    judge.hear(Event(kind="plan", time=0, plan=laptop_plan(4)))
    for step in (1, 2, 3):
        judge.recall(step_event(step, 1.0, skipped=True))
    assert judge.hear(step_event(3, 1.0, skipped=True)) == []
    assert judge.hear(step_event(4, 1.0))[0].message.startswith("3 of 4 steps")


@pytest.mark.parametrize(
    "curve",
    [
        [3 - step / 50 for step in range(60)] + [7] * 12,
        [2.5, 9, *[14] * 10],
        [1 + step / 100 for step in range(150)],
    ],
    ids=["blown up", "wrecked at once", "creeping"],
)
def test_a_diverging_loss_is_found(curve):
    assert codes(losses(curve)) == ["diverging-loss"]


@pytest.mark.parametrize("noise", [0.1, 0.4, 1.0])
def test_a_noisy_loss_and_a_passing_spike_are_not_divergence(noise):
    for seed in range(10):
        chance = random.Random(seed)
        curve = [(0.8 + 2 * math.exp(-step / 30)) * chance.lognormvariate(0, noise) for step in range(600)]
        curve[400:404] = [9, 7, 5, 3]
        assert codes(losses(curve)) == []


@pytest.mark.parametrize(
    ("held_out", "slope", "expected"),
    [
        ([2.0, 1.6, 1.5, 1.6, 1.7], -0.01, ["overfitting"]),
        ([2.0, 1.6, 1.5, 1.51, 1.52], -0.01, []),
        ([2.0, 1.6, 1.8, 1.5, 1.4], -0.01, []),
        ([2.0, 1.6, 1.5, 1.6, 1.7], 0.001, []),
    ],
)
def test_overfitting_needs_held_out_loss_to_stay_up_while_training_loss_falls(held_out, slope, expected):
    events = []
    for step in range(1, 101):
        events.append(step_event(step, 2 + slope * step))
        events += [held_out_event(step, held_out[step // 20 - 1])] * (step % 20 == 0)
    found = judged(events)
    assert [finding.code for finding, _ in found] == expected
    assert all("--max-steps 60" in finding.fix for finding, _ in found)
