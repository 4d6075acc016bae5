"""Choices that a card's owner would make, and what the installed libraries rule out."""

import re
import tomllib
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from tiny import LLAMA_SHAPE

import snugtune
from snugtune.data.schedule import Schedule
from snugtune.machine import libraries
from snugtune.models.source import ModelSource
from snugtune.planner.defaults import with_model_defaults
from snugtune.planner.search.limits import why_not
from snugtune.planner.stating import state_problems
from snugtune.planner.workload import Workload
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine
from snugtune.spec.setup import Setup

LLAMA = LLAMA_SHAPE | {"dtype": "bfloat16"}


def findings_of(plan):
    return {each.code: each for each in plan.findings}


def test_of_setups_about_as_quick_the_leanest_is_taken(shaped):
    job = {"gpu": "RTX4090", "max_length": 1024, "batch_size": 16}
    chosen = snugtune.plan(shaped(LLAMA), **job)
    rivals = [
        snugtune.plan(
            shaped(LLAMA), **job, set={"micro_batch_tokens": size, "loss_chunk": chosen.setup.loss_chunk}
        )
        for size in (2048, 4096, 16384)
    ]
    quickest = min(rivals, key=lambda plan: plan.seconds)
    assert chosen.seconds <= 1.02 * quickest.seconds and chosen.peak_bytes < 0.8 * quickest.peak_bytes
    assert all(
        plan.seconds > 1.02 * quickest.seconds for plan in rivals if plan.peak_bytes < chosen.peak_bytes
    )


@pytest.mark.slow
def test_a_plan_that_streams_shows_what_nf4_would_do(shaped):
    job = {"gpu": "RTX3090", "memory": "1.9GiB", "max_length": 128}
    exact, nf4 = snugtune.plan(shaped(LLAMA), **job), snugtune.plan(shaped(LLAMA), **job, quantize="nf4")
    found = findings_of(exact)["streamed"]
    assert exact.setup.streamed_layers and "--quantize nf4" in found.fix
    # The note prices one size of micro-batch, where the plan searches them all.
    seconds = float(re.search(r"would take about ([\d.]+) s ", found.message)[1])
    assert seconds == pytest.approx(nf4.seconds, rel=0.05)
    assert "streamed" not in findings_of(snugtune.plan(shaped(LLAMA), **job, quantize="none"))


@pytest.mark.slow
def test_adapters_are_held_in_bf16_only_where_that_makes_the_job_fit(shaped):
    job = {
        "gpu": "RTX3090",
        "rank": 512,
        "max_length": 256,
        "quantize": "none",
        "set": {"streamed_layers": 0},
    }
    roomy, tight = (snugtune.plan(shaped(LLAMA), **job, memory=size) for size in ("12GiB", "4.6GiB"))
    assert roomy.setup.adapter_storage == "fp32" and "bf16-adapters" not in findings_of(roomy)
    assert tight.fits and (tight.setup.adapter_storage, tight.setup.optimizer) == ("bf16", "adamw")
    assert "bf16-adapters" in findings_of(tight)
    assert tight.memory["optimizer"] == pytest.approx(roomy.memory["optimizer"] / 2, rel=0.01)


def test_int8_runs_on_the_oldest_cards_that_bitsandbytes_serves(shaped):
    assert snugtune.plan(shaped(LLAMA), gpu="P40", quantize="int8", max_length=64).fits


def test_a_batch_of_short_examples_is_traced_beside_one_long_one():
    """Only the short ones keep their scores for backward."""
    lengths = np.array([1400, 700, 690])
    sizes = np.stack([lengths, 0 * lengths, lengths - 1], axis=1)
    workload = Workload(sizes, Schedule.of(Job(model="any", batch_size=3, epochs=9), 3))
    for kernel, counts in ("math", [1, 2]), ("flash", [1]):
        assert [
            len(each) for each in workload.sample(Setup(attention=kernel, micro_batch_tokens=1400)).worst
        ] == counts


def test_an_old_library_is_never_chosen(shaped, monkeypatch):
    monkeypatch.setattr(
        metadata,
        "version",
        lambda name, real=metadata.version: "0.49.2" if name == "bitsandbytes" else real(name),
    )
    monkeypatch.setattr("snugtune.machine.libraries.why_missing", libraries.why_missing.__wrapped__)
    with pytest.raises(snugtune.InputError, match=r"needs bitsandbytes 0\.50, and 0\.49\.2 is installed"):
        snugtune.plan(shaped(LLAMA), gpu="T4", optimizer="adamw8bit")
    tight = snugtune.plan(shaped(LLAMA), gpu="T4", method="full", memory="5GiB", max_length=64)
    assert (tight.fits, tight.setup.optimizer) == (True, "adafactor")


def test_apples_gpu_gets_no_8_bit_optimizer(shaped):
    source = ModelSource.open(job := Job(model=str(shaped(LLAMA))))
    (problem,) = state_problems(with_model_defaults(job, source), Machine(gpu="T4"), source, None)
    apple = replace(problem, hardware=problem.hardware.model_copy(update={"kind": "mps", "capability": None}))
    assert not why_not(Setup(), apple) and "no 8-bit AdamW" in why_not(Setup(optimizer="adamw8bit"), apple)


def test_the_floors_that_are_checked_are_the_ones_that_are_declared():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = dict(re.findall(r"(\w+)>=([\d.]+)", str(project["optional-dependencies"])))
    assert all(declared[name] == floor for name, (floor, _) in libraries.FLOORS.items())


def test_graphs_are_chosen_for_a_long_run_that_waits_for_python_and_their_pool_fits(shaped):
    small = shaped(LLAMA | {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4})
    job = {"gpu": "RTX3090", "max_length": 64, "batch_size": 4, "max_steps": 20_000}
    chosen, plain = snugtune.plan(small, **job), snugtune.plan(small, **job, set={"cuda_graphs": False})
    assert chosen.setup.cuda_graphs and chosen.seconds < plain.seconds / 2
    assert chosen.peak_bytes > plain.peak_bytes and any("CUDA graphs" in each for each in chosen.reasons)
    tight = snugtune.plan(small, **job, memory=f"{(chosen.peak_bytes + plain.peak_bytes) / 2**31:.4f}GiB")
    assert tight.fits and not tight.setup.cuda_graphs
    assert not snugtune.plan(small, **job | {"max_steps": 20}).setup.cuda_graphs


def test_graphs_say_where_they_cannot_apply(shaped):
    source = ModelSource.open(job := Job(model=str(shaped(LLAMA))))
    (problem,) = state_problems(with_model_defaults(job, source), Machine(gpu="T4"), source, None)
    assert not why_not(Setup(cuda_graphs=True, checkpointed_layers=2), problem)
    for pins, words in [
        ({"streamed_layers": 1}, "streamed layers"),
        ({"offload_checkpoints": True, "checkpointed_layers": 1}, "offloaded checkpoints"),
        ({"path": "stock", "attention": "sdpa"}, "needs the fast path"),
        ({"engine": "fsdp", "processes": 2}, "fsdp sends"),
    ]:
        assert words in why_not(Setup(cuda_graphs=True, **pins), problem)
    for trait, words in [
        ("has_experts", "expert"),
        ("has_mixers", "no recurrent"),
        ("has_idle_parameters", "every"),
    ]:
        vars(other := replace(problem))["traits"] = replace(problem.traits, **{trait: True})
        assert words in why_not(Setup(cuda_graphs=True), other)
