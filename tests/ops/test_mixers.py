"""A packed row must give what transformers' own mixer gives each example alone."""

import functools
import itertools
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_mixers import (
    MIXERS,
    WIDTH,
    alone,
    assert_close,
    make_mixer,
    make_model,
    packed,
    peak_of,
    results,
    segments_of,
)
from torch.utils.checkpoint import checkpoint

from snugtune.machine import libraries
from snugtune.machine.catalogue import named_hardware
from snugtune.models.passes.mixers import candidates
from snugtune.ops.mixers import blocks, fla, pieces, recurrence, segments
from snugtune.planner.trace.operations import cost_of
from snugtune.planner.trace.recorder import Recorder, forget_operations
from snugtune.spec.machine import Machine

# Ends on a chunk's edge and on both sides of one, single tokens, and an example over several chunks.
LENGTHS = [64, 1, 1, 2, 59, 3, 200, 1, 17]
ONE_OF_EACH = ["qwen3_5", "lfm2", "mamba2", "mamba"]
shared_mixer = functools.cache(make_mixer)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_NUMBERS", 2 * 4 * 64 * 64)
    monkeypatch.setattr(blocks, "BLOCK_NUMBERS", 9000)
    # The recorder remembers costs by the shapes alone.
    forget_operations()
    yield
    forget_operations()


@pytest.mark.parametrize("name", MIXERS)
def test_every_candidate_gives_each_example_what_it_gets_alone(name, small_pieces):
    mixer = make_mixer(name)
    expected = results(mixer, alone(mixer, LENGTHS), sum(LENGTHS))
    for formula in candidates(mixer):
        assert_close(results(mixer, packed(mixer, LENGTHS, formula=formula), sum(LENGTHS)), expected)
    with pytest.raises(AssertionError):
        assert_close(results(mixer, packed(mixer, [sum(LENGTHS)]), sum(LENGTHS)), expected)


def test_steep_decays_keep_their_gradients_as_in_fp64_token_by_token():
    """transformers' chunks subtract running sums, which loses these, so it cannot be the reference."""
    torch.manual_seed(0)
    lengths, (query, key, value) = [70, 1, 9], torch.randn(3, 80, 2, 8, dtype=torch.float64)
    exact = [
        each.requires_grad_()
        for each in (
            query.clone(),
            key.clone(),
            value.clone(),
            2 * value[..., 0].sigmoid(),
            -8 - 30 * key[..., 0].abs(),
        )
    ]
    outputs = []
    for token, position in enumerate(segments_of(lengths).position_T):
        query_HK, key_HK, value_HV, strength_H, log_decay_H = (each[token] for each in exact)
        query_HK, key_HK = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (query_HK, key_HK))
        if position == 0:
            state_HKV = torch.zeros(2, 8, 8, dtype=torch.float64)
        state_HKV = state_HKV * log_decay_H.exp()[:, None, None]
        written_HV = strength_H[:, None] * (value_HV - torch.einsum("hk,hkv->hv", key_HK, state_HKV))
        state_HKV = state_HKV + key_HK[:, :, None] * written_HV[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", query_HK, state_HKV) / 8**0.5)
    inputs = [each.detach().float().requires_grad_() for each in exact]
    found = torch.autograd.grad(
        recurrence.gated_delta_rule(*inputs, segments_of(lengths)).square().sum(), inputs
    )
    for ours, theirs in zip(
        found, torch.autograd.grad(torch.stack(outputs).square().sum(), exact), strict=True
    ):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


def test_a_gate_may_be_a_sigmoid():
    mixer = make_mixer("qwen3_5")
    mixer.norm.activation = "sigmoid"
    assert_close(results(mixer, packed(mixer, [9, 4]), 13), results(mixer, alone(mixer, [9, 4]), 13))


@pytest.mark.parametrize("name", ONE_OF_EACH)
@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(1, 4) | st.integers(60, 68) | st.integers(1, 200), min_size=1, max_size=8)
)
def test_any_lengths(name, lengths):
    mixer, tokens = shared_mixer(name), sum(lengths)
    assert_close(
        results(mixer, packed(mixer, lengths), tokens), results(mixer, alone(mixer, lengths), tokens)
    )


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_an_example_changes_no_bit_of_another(name):
    forward, x = packed(shared_mixer(name), [70, 90, 30]), torch.randn(1, 190, WIDTH)
    other = x.clone()
    other[:, 70:160] *= -50
    with torch.no_grad():
        assert (forward(x) != forward(other)).any(2).nonzero()[:, 1].tolist() == list(range(70, 160))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_checkpointing_and_recording_change_nothing(name):
    mixer, tokens = shared_mixer(name), sum(LENGTHS)
    expected = results(mixer, packed(mixer, LENGTHS), tokens)
    with Recorder(is_meta=False):
        found = results(mixer, lambda x: checkpoint(packed(mixer, LENGTHS), x, use_reentrant=False), tokens)
    assert_close(found, expected, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", [*ONE_OF_EACH, "falcon_h1"])
def test_sixteen_bits_lose_no_more_than_in_the_modules_own_forward(name, dtype):
    mixer, tokens = make_mixer(name).to(dtype).float(), sum(LENGTHS)
    exact = results(mixer, alone(mixer, LENGTHS), tokens)
    mixer.to(dtype)
    ours, theirs = (results(mixer, run(mixer, LENGTHS), tokens) for run in (packed, alone))
    for key in ("output", "input"):
        assert (ours[key] - exact[key]).abs().median() < 1.2 * (theirs[key] - exact[key]).abs().median()
    assert all(each.isfinite().all() for each in ours.values())


def test_a_scan_may_pass_the_range_of_fp16():
    ones = torch.full((300, 1, 8), 30.0, dtype=torch.float16)
    y = recurrence.state_space_scan(
        ones, ones, ones, torch.ones(300, 1), torch.zeros(1), torch.zeros(1), segments_of([300])
    )
    assert y[-1, 0, 0] == 300 * 8 * 30**3


@pytest.mark.parametrize("name", ["qwen3_next", "olmo_hybrid", "lfm2", "falcon_h1 gate first", "jamba"])
def test_linear_children_are_only_called_and_may_answer_in_fp32(name):
    class Opaque(torch.nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.inner = linear

        def forward(self, x):
            return self.inner(x).float()

    mixer, x = make_mixer(name).half(), torch.randn(1, 20, WIDTH).half()
    expected = packed(mixer, [13, 7])(x)
    for key, child in mixer.named_children():
        if isinstance(child, torch.nn.Linear):
            setattr(mixer, key, Opaque(child))
    assert_close({"y": packed(mixer, [13, 7])(x)}, {"y": expected}, tolerance=1e-2)


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "bamba"])
def test_only_mixers_have_candidates(name):
    found = [each for each in make_model(name).modules() if any(candidates(each))]
    assert len(found) == (2 if name == "bamba" else 1)


@pytest.mark.parametrize("name", MIXERS)
def test_the_traced_peak_is_the_real_one_and_every_operation_has_a_price(name, small_pieces):
    recorders = []
    for device in ("cpu", "meta"):
        mixer = make_mixer(name).to(device)
        x = torch.zeros((1, sum(LENGTHS), WIDTH), device=device, requires_grad=True)
        with Recorder(is_meta=device == "meta") as recorder:
            packed(mixer, LENGTHS, device)(x).sum().backward()
        recorders.append(recorder)
    assert peak_of(recorders[1]) == pytest.approx(peak_of(recorders[0]), rel=0.01)
    kinds = [work.kind for (_, work) in recorders[1].work.elements()]
    assert not [kind for kind in kinds if kind.startswith("unknown")]
    assert kinds.count("recurrence") == (0 if name.startswith("lfm2") else 2)


def allocated_at_most(run):
    """By the CPU's allocator, which also sees what kernels allocate for themselves."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = run()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    return result, max(itertools.accumulate(each.nbytes() for each in events))


@pytest.mark.parametrize("tokens", [5, 200, 1100])
@pytest.mark.parametrize(("rule", "groups", "gates"), [("delta", 8, 2), ("delta", 16, 2), ("scan", 1, 3)])
def test_the_cost_rules_scratch_is_what_a_real_call_allocates(rule, groups, gates, tokens):
    shapes = [(groups, 128), (groups, 128), (16, 128), *gates * [(16, 1)]]
    inputs = [-torch.rand(tokens, *shape).bfloat16() for shape in shapes]
    arguments = (rule, inputs, segments_of([tokens]).position_T)
    for operation in (torch.ops.snugtune.recurrence.default, torch.ops.snugtune.recurrence_backward.default):
        result, peak = allocated_at_most(functools.partial(operation, *arguments))
        _, scratch = cost_of(operation, arguments, {}, result)
        assert scratch == pytest.approx(peak - sum(each.nbytes for each in result), rel=0.01)
        arguments = (*arguments, *result)


def stand_in(fault):
    """For flash-linear-attention's kernel: the plain form on one run of examples, with a fault."""

    def kernel(inputs, run):
        if fault == "raises":
            raise RuntimeError("no C compiler\nand more")
        lengths = [len(inputs[0])] if fault == "leaks" else run.bounds.diff().tolist()
        query, key, value, strength, log_decay = inputs
        if fault == "has a wrong gradient":
            key = 2 * key - key.detach()
        y = recurrence.gated_delta_rule(
            query, key, value, strength[..., 0], log_decay[..., 0], segments_of(lengths)
        )
        return y * torch.nan if fault == "gives NaN" else y

    return kernel


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (None, "^None$"),
        ("raises", "^RuntimeError: no C compiler$"),
        ("leaks", "the result differs"),
        ("gives NaN", "the result differs"),
        ("has a wrong gradient", "the keys' gradient differs from plain PyTorch's by 100%"),
    ],
)
def test_a_kernel_that_fails_its_proof_gives_way_to_the_plain_form(monkeypatch, fault, reason):
    monkeypatch.setattr(fla, "FLA", fla.Fla())
    monkeypatch.setattr(fla, "_kernel", stand_in(fault))
    monkeypatch.setattr(segments, "RUN_CHUNKS", 3 if fault is None else 64)
    mixer, tokens = make_mixer("qwen3_5").half(), sum(LENGTHS)
    forward = packed(mixer, LENGTHS, kernel="fla")
    found = results(mixer, lambda x: checkpoint(forward, x, use_reentrant=False), tokens)
    assert re.search(reason, str(fla.FLA.failure))
    assert_close(found, results(mixer, packed(mixer, LENGTHS), tokens), 0 if fault else 1e-2)


def test_flas_kernels_are_traced_without_the_library():
    mixer = make_mixer("qwen3_5").to("meta", torch.bfloat16)
    x = torch.zeros((1, sum(LENGTHS), WIDTH), device="meta", dtype=torch.bfloat16, requires_grad=True)
    with Recorder(is_meta=True) as recorder:
        packed(mixer, LENGTHS, "meta", "fla")(x).sum().backward()
    assert [work.kind for (_, work) in recorder.work.elements()].count("fla") == 2


@pytest.mark.parametrize(
    ("gpu", "reason"), [("T4", "needs capability 8.0"), ("RTX4090", "pip install fla-core")]
)
def test_why_flas_kernels_cannot_run(monkeypatch, gpu, reason):
    monkeypatch.setattr(
        libraries, "why_missing", lambda package: f"pip install {libraries.FLOORS[package][1]}"
    )
    (found,) = libraries.why_no_fla(named_hardware(gpu, Machine())[0])
    assert reason in found
