"""The planner's answers, for model shapes written here and for the published ones."""

import dataclasses
import json
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from tiny import LLAMA_SHAPE as LLAMA

import snugtune
from snugtune.data.schedule import Schedule
from snugtune.planner.cost import pricing
from snugtune.planner.defaults import with_model_defaults
from snugtune.planner.search.ladder import rungs
from snugtune.planner.search.variants import variants
from snugtune.planner.stating import state_problems
from snugtune.planner.workload import Workload
from snugtune.spec.request import Request

GIB = 2**30
T5 = {"model_type": "t5", "d_model": 1024, "d_ff": 4096, "num_layers": 6, "num_heads": 16}


def pricer_for(model, **options):
    from snugtune.models.source import ModelSource

    request = Request.of(model, {"gpu": "A100-40GB", **options})
    source = ModelSource.open(request.job)
    return pricing.Pricer(
        state_problems(with_model_defaults(request.job, source), request.machine, source, None)[0]
    )


@pytest.mark.slow
def test_a_smaller_budget_is_kept_and_is_never_quicker(shaped):
    plans = [
        snugtune.plan(shaped(LLAMA), gpu="RTX3090", memory=f"{size}GiB", quantize="none")
        for size in (23, 5, 2.9, 1.8)
    ]
    assert all(plan.fits and plan.peak_bytes <= plan.hardware.memory_bytes for plan in plans)
    assert [plan.seconds for plan in plans] == sorted(plan.seconds for plan in plans)
    assert (plans[0].setup.checkpointed_layers, plans[0].setup.micro_batch_tokens) == (0, 4096)
    assert [bool(plan.setup.streamed_layers) for plan in plans] == [False, False, False, True]
    assert all(sum((plan.memory | plan.modelled).values()) == plan.peak_bytes for plan in plans)
    assert any("over the budget" in rival.reason for rival in plans[1].rejected)


def test_auto_quantizes_only_when_the_exact_choice_fails_or_is_over_twice_as_slow(shaped):
    short = {"gpu": "RTX3090", "memory": "1.9GiB", "max_length": 64}
    # A step of more tokens hides more of the time that streaming takes.
    assert snugtune.plan(shaped(LLAMA), **short | {"max_length": 128}).setup.quantize == "none"
    pinned = snugtune.plan(shaped(LLAMA), **short, set={"streamed_layers": 0})
    assert (
        pinned.fits
        and pinned.setup.quantize != "none"
        and "quantized" in [each.code for each in pinned.findings]
    )
    # With too little RAM to stream from, the disk is many times slower.
    slow, quick = (
        snugtune.plan(shaped(LLAMA | {"dtype": "bfloat16"}), **short, ram="2.5GiB", quantize=choice)
        for choice in ("none", "auto")
    )
    assert (
        slow.setup.stream_from == "disk"
        and quick.setup.quantize != "none"
        and slow.seconds > 2 * quick.seconds
    )


def test_after_a_miss_in_the_full_trace_the_next_most_exact_is_taken(shaped, monkeypatch):
    def exact(pricer, setup):
        rough = pricer.rough(setup)
        extra = GIB * (setup.quantize == "none")
        return replace(rough, modelled=rough.modelled | {"unseen": extra}, excess=rough.excess + extra)

    monkeypatch.setattr(pricing.Pricer, "exact", exact)
    pins = {"streamed_layers": 0, "checkpointed_layers": 0}
    options = {"gpu": "RTX3090", "memory": "3GiB", "max_length": 16, "batch_size": 1, "set": pins}
    plan = snugtune.plan(shaped(LLAMA), **options)
    assert (plan.fits, plan.setup.quantize, plan.setup.optimizer) == (True, "int8", "adamw")
    reasons = [rival.reason for rival in plan.rejected if rival.setup.quantize == "none"]
    assert reasons and all("over the budget" in reason for reason in reasons)


def test_rivals_are_priced_on_one_scale_and_differ_in_earnest(shaped, monkeypatch):
    def exact(pricer, setup):
        rough = pricer.rough(setup)
        return replace(rough, modelled=rough.modelled | {"unseen": GIB // 4}, excess=rough.excess + GIB // 4)

    monkeypatch.setattr(pricing.Pricer, "exact", exact)
    options = {"gpu": "RTX3090", "memory": "3GiB", "ram": "64GB", "batch_size": 1, "max_length": 2048}
    plan = snugtune.plan(shaped(LLAMA), **options, quantize="none", set={"loss_chunk": 256})
    assert not plan.setup.streamed_layers and {rival.setup.stream_from for rival in plan.rejected} == {"ram"}
    needs = sorted(
        (rival.setup.checkpointed_layers, float(re.search(r"needs \D*([\d.]+) GiB", rival.reason)[1]))
        for rival in plan.rejected
        if rival.setup.differences(plan.setup).keys() == {"checkpointed_layers"}
    )
    assert len(needs) > 1 and all(more > less for (_, more), (_, less) in pairwise(needs))


@pytest.mark.parametrize(
    ("config", "gpu", "dtype", "attention"),
    [
        (LLAMA, "A100-40GB", "bf16", "flash"),
        (LLAMA, "V100-32GB", "fp16", "efficient"),
        (T5, "L4", "bf16", "efficient"),
        (T5, "P40", "fp16", "efficient"),
    ],
)
def test_each_card_gets_what_it_runs_well(shaped, config, gpu, dtype, attention):
    setup = snugtune.plan(shaped(config), gpu=gpu).setup
    assert (setup.dtype, setup.attention, setup.quantize, setup.optimizer) == (
        dtype,
        attention,
        "none",
        "adamw",
    )


@pytest.mark.parametrize(
    ("config", "options", "said"),
    [
        (LLAMA, {"gpu": "V100-32GB", "set": {"dtype": "bf16"}}, "bf16 needs capability 8.0"),
        (LLAMA, {"gpu": "L4", "method": "full", "set": {"adapter_storage": "bf16"}}, "has no adapters"),
        (LLAMA, {"gpu": "T4", "set": {"attention": "flash"}}, "flash attention needs capability 8.0"),
        (LLAMA, {"gpu": "L4", "set": {"attention": "flash", "dtype": "fp32"}}, "needs 16 bits"),
        (T5, {"gpu": "L4", "set": {"attention": "flash"}}, "no position bias"),
        (T5, {"gpu": "L4", "rope_scaling": 2}, "no rotary positions"),
    ],
)
def test_a_pin_that_cannot_run_is_refused_with_the_reason(shaped, config, options, said):
    with pytest.raises(snugtune.InputError, match=said):
        snugtune.plan(shaped(config), **options)


@pytest.mark.parametrize("config", [LLAMA, T5])
@pytest.mark.parametrize(
    "pins", [{}, {"checkpointed_layers": 12}, {"checkpointed_layers": 12, "streamed_layers": 12}]
)
def test_a_few_layers_extrapolate_to_all_of_them(shaped, config, pins):
    # One micro-batch in a step, since only the rough trace adds its gradients to earlier ones.
    pricer = pricer_for(shaped(config), batch_size=2)
    setup = snugtune.Setup(dtype="bf16", storage="bf16", attention="efficient", **pins)
    rough, exact = pricer.rough(setup), pricer.exact(setup)
    assert rough.figures is not exact.figures
    assert rough.peak_tensor_bytes == pytest.approx(exact.peak_tensor_bytes, rel=0.01)
    assert rough.seconds == pytest.approx(exact.seconds, rel=0.02)


@pytest.mark.parametrize(
    ("config", "kernel"),
    [(LLAMA, "efficient"), (T5 | {"num_layers": 1}, "efficient"), (T5 | {"num_layers": 1}, "math")],
)
def test_memory_is_linear_in_length(shaped, config, kernel):
    setup = snugtune.Setup(dtype="fp16", storage="fp16", attention=kernel, micro_batch_tokens=1)
    peaks = [
        pricer_for(shaped(config), max_length=length).rough(setup).peak_tensor_bytes
        for length in (2048, 4096, 8192)
    ]
    assert peaks[2] - peaks[1] < 2.3 * (peaks[1] - peaks[0])


def test_fused_kernels_are_chosen_where_they_can_run(shaped):
    def kernels(**options):
        return snugtune.plan(shaped(LLAMA), **{"gpu": "A100-40GB", **options}).setup.kernels

    assert kernels() == "triton"
    assert kernels(os="windows") == kernels(set={"compile": True}) == "plain"
    with pytest.raises(snugtune.InputError, match=r"fused kernels need capability 7\.5"):
        kernels(gpu="P40", set={"kernels": "triton"})


def test_a_shared_prefix_is_planned_and_trained_as_without_it(tiny_model, tmp_path):
    rows = [{"prompt": f"{'Answer briefly. ' * 20}{n}?", "completion": str(n * n)} for n in range(16)]
    shared, plain = (
        snugtune.train(
            tiny_model("llama"), rows, out=tmp_path / name, eval=False, epochs=1, batch_size=8, set=pins
        )
        for name, pins in (("shared", {}), ("plain", {"shared_prefix": 0}))
    )
    assert shared.plan.setup.shared_prefix > 320
    assert shared.plan.peak_tensor_bytes < plain.plan.peak_tensor_bytes
    assert shared.losses == pytest.approx(plain.losses, rel=1e-5)


def test_the_leanest_setup_gives_up_a_shared_prefix(shaped):
    workload = Workload(np.array([[2400, 0, 9], *[[2020, 0, 9]] * 15]), Schedule(16, 16, 1, 0), None, 1, 2000)
    problem = dataclasses.replace(pricer_for(shaped(LLAMA)).problem, workload=workload)
    ladder = rungs(variants(problem, ["bf16"])[0][0].setup, problem)
    assert [each.shared_prefix for each in (ladder[0], ladder[-1])] == [2000, 0]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("width", "expected"), [(128, "torch"), (512, "onednn")])
def test_a_narrow_model_does_not_wait_for_onednn_to_build_kernels(shaped, width, expected):
    problem = pricer_for(shaped(T5 | {"d_model": width}), gpu=None).problem
    rates = problem.rates.model_copy(update={"matmul_flops": {"fp32": 1e11, "onednn": 2e11}})
    assert variants(replace(problem, rates=rates), ["fp32"])[0][0].setup.matmul == expected


def test_evaluation_peaks_no_higher_for_more_rows():
    import numpy as np

    sizes, setup = np.array([[100, 0, 99]]), snugtune.Setup(micro_batch_tokens=1000)
    few, many = (
        Workload(sizes, Schedule(8, 8, 1, 0), sizes.repeat(rows, 0)).sample(setup).held_out
        for rows in (50, 1000)
    )
    assert few[:, 0].sum() == many[:, 0].sum() == 1000


@pytest.mark.slow
def test_when_nothing_fits_the_remedies_do(command, shaped):
    base = (
        "plan",
        shaped(LLAMA),
        "--gpu",
        "T4",
        "--memory",
        "2GiB",
        "--max-length",
        4096,
        "--quantize",
        "none",
        "--set",
        "checkpointed_layers=0",
    )
    code, output, _ = command(*base, "--json")
    plan = json.loads(output)
    assert code == 3 and plan["fits"] is False
    changes = [remedy["change"].partition(",")[0] for remedy in plan["remedies"]]
    assert [change.split()[0] for change in changes] == ["leave", "--max-length", "--memory"]
    assert [remedy["kind"] for remedy in plan["remedies"]] == ["unpin", "job", "memory"]
    for arguments in (base[:-2], [*base, *changes[1].split()], [*base, *changes[2].split()]):
        assert command(*arguments)[0] == 0
    assert "Most of it is activations" in command(*base)[1]


@pytest.mark.slow
def test_longest_fits_and_a_tenth_more_does_not(shaped):
    options = {"gpu": "T4", "memory": "1.7GiB", "quantize": "none", "optimizer": "adamw"}
    plan = snugtune.plan(shaped(LLAMA), longest=True, **options)
    assert plan.fits and "beyond-model-length" in [each.code for each in plan.findings]
    assert not snugtune.plan(shaped(LLAMA), max_length=int(1.1 * plan.max_length), **options).fits


def test_several_cards_give_a_table(command, shaped):
    arguments = "plan", shaped(LLAMA), "--gpu", "t4", "--gpu", "2 x a100 40gb"
    code, table, _ = command(*arguments)
    assert code == 0 and "T4" in table and "A100-40GB" in table
    slow, quick = json.loads(command(*arguments, "--json")[1])["comparison"]
    assert slow["seconds"] > 3 * quick["seconds"] and quick["hardware"]["devices"] == 2


def test_case_slow_sql(shared):
    data = shared / "data/sql/train.jsonl"
    plan = snugtune.plan(
        shared / "models/flan-t5-large", data, tokenizer="google/flan-t5-small", epochs=2, gpu="A100-40GB"
    )
    assert (plan.setup.dtype, plan.setup.quantize, plan.setup.checkpointed_layers) == ("bf16", "none", 0)
    assert plan.seconds < 300


@pytest.mark.parametrize("gpu", ["V100-32GB", "T4"])
@pytest.mark.slow
def test_case_ul2_on_one_old_card(shared, gpu):
    plan = snugtune.plan(shared / "models/flan-ul2", gpu=gpu)
    assert plan.fits and plan.setup.dtype == "fp16"


@pytest.mark.parametrize("length", [8192, 32768])
@pytest.mark.slow
def test_case_long_inputs_on_a_p40(shared, length):
    plan = snugtune.plan(shared / "models/Llama-2-7b-hf", gpu="P40", rank=64, max_length=length)
    assert plan.fits and plan.setup.quantize == "none" and plan.setup.dtype != "bf16"


@pytest.mark.parametrize("options", [{"rank": 256}, {"method": "galore"}])
@pytest.mark.slow
def test_case_laptop(shared, options):
    plan = snugtune.plan(
        shared / "models/stablelm-2-1_6b", gpu="RTX4060-Laptop", os="wsl", max_length=1024, **options
    )
    assert plan.fits and plan.peak_bytes <= 7806 * 2**20
    assert any("SVDs take" in reason for reason in plan.reasons) == ("method" in options)


@pytest.mark.slow
def test_case_all_of_t5_11b_on_one_card(shared):
    lengths = {"max_length": 128, "max_target_length": 128}
    plan = snugtune.plan(shared / "models/t5-11b", gpu="A100-40GB", ram="64GB", method="full", **lengths)
    assert plan.fits and plan.host_ram_bytes < 64e9
    assert {"no-clipping", "smaller-optimizer"} <= {each.code for each in plan.findings}


@pytest.mark.slow
def test_100_000_tokens_of_llama_8b_fit_an_rtx_4090(shared):
    assert snugtune.plan(
        shared / "models/Llama-3.1-8B", gpu="RTX4090", quantize="nf4", rank=32, max_length=100_000
    ).fits
