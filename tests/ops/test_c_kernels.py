"""The kernels in C, each against its plain form, and whole steps on them against transformers with PEFT."""

import itertools
import platform

import numpy as np
import pytest
import torch
from kernel_calls import calls
from tiny import FAST_FAMILIES, assert_same, loss_and_gradients, make_corpus, make_step, slow

from snugtune.ops.attention.direct import Direct
from snugtune.ops.attention.kernels import Scoring
from snugtune.ops.device import Device
from snugtune.ops.dropout import MaskPool
from snugtune.ops.kernels import native
from snugtune.ops.kernels.attention import attention, attention_backward
from snugtune.ops.kernels.kernel import KERNELS
from snugtune.ops.kernels.loss import cross_entropy
from snugtune.ops.kernels.proof import prove
from snugtune.spec.setup import Setup

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="needs gcc with OpenMP")

SHAPES = [(9, 4), (6, 17), (1, 1), (90, 51)]
IN_C = {"attention": "c", "kernels": "c", "join_projections": True}


@pytest.fixture(autouse=True)
def nothing_falls_back():
    assert native.why_not_native() is None
    yield
    failure, KERNELS.failure = KERNELS.failure, None
    assert failure is None


def attention_calls():
    for size, key_heads, is_causal, more in itertools.product((64, 24, 80), (3, 1), (0, 1), (False, True)):
        q, k = torch.ones(1, 3, size), torch.ones(1, key_heads, size)
        reads = [q, k, k, None, None, *(torch.ones(key_heads, 1) if more else None for _ in range(2))]
        options = 0.3, is_causal, 7 * (is_causal and size == 24), 0, 0
        yield attention, reads, [q, q[:, :, 0].clone()], options
        yield attention_backward, [*reads, q, q[:, :, 0].clone(), q], [q, k, k], options


def prove_every_call():
    for kernel, reads, writes, options in (*calls(torch.float32, "cpu"), *attention_calls()):
        if native.has_program(kernel.name):
            _, sample, options = kernel.for_proof(reads, writes, options)
            prove(kernel.launch, kernel.plain, sample, reads, writes, options)


def test_every_program_gives_its_plain_form():
    prove_every_call()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's instruction sets")
@pytest.mark.parametrize("processor", ["x86-64", "haswell"])
def test_narrower_vectors_give_the_same(monkeypatch, processor):
    monkeypatch.setattr(native, "_FLAGS", (*native._FLAGS, f"-march={processor}"))
    native._library.cache_clear()
    try:
        prove_every_call()
    finally:
        native._library.cache_clear()


@pytest.mark.parametrize("size", [1, 5, 17])
@pytest.mark.parametrize(
    ("lengths", "shared", "window"),
    [([1], 0, None), ([9, 4, 4, 65], [0, 4, 4, 2], None), ([3, 0, 130, 0], 0, 2)],
)
def test_attention_at_odd_sizes_gives_its_plain_form(monkeypatch, lengths, shared, window, size):
    """An example may be empty, or lie wholly in the prefix that it shares."""
    lengths, shared, device = np.array(lengths), np.array(shared), Device("cpu")
    pattern = Direct(device, lengths, lengths, causal=True, window=window, shared=shared)
    torch.manual_seed(0)
    *inputs, dout = (torch.randn(lengths.sum() - shared.sum(), heads, size) for heads in (2, 1, 1, 2))

    def results():
        leaves = [each.clone().requires_grad_() for each in inputs]
        out = pattern.attend(*leaves, Scoring(0.3, MaskPool(device).site(0.0, torch.float32)))
        return out, *torch.autograd.grad(out, leaves, dout)

    found = results()
    monkeypatch.setattr(native, "has_program", lambda name: False)
    torch.testing.assert_close(found, results(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("label", [-1, 5])
def test_a_label_outside_the_vocabulary_writes_nothing(label):
    logits = torch.zeros(3, 5)
    with pytest.raises(IndexError):
        cross_entropy.launch([torch.tensor([[0], [label], [1]])], [logits, torch.empty(3, 1)], 0.0, 0.0)
    assert not logits.any()


@pytest.mark.parametrize("form", [cross_entropy.launch, cross_entropy.plain])
def test_a_token_that_is_ruled_out_leaves_the_loss_finite(form):
    logits, loss = torch.tensor([[0, -torch.inf, 0]]), torch.empty(1, 1)
    form([torch.tensor([[0]])], [logits, loss], 0.0, 0.0)
    assert loss.item() == pytest.approx(np.log(2))
    assert logits[0].tolist() == pytest.approx([-0.5, 0, 0.5])


@pytest.mark.parametrize("system", ["Darwin", "Windows"])
def test_only_linux_builds_the_kernels(monkeypatch, system):
    monkeypatch.setattr(platform, "system", lambda: system)
    assert "only on Linux" in native._library.__wrapped__()


@pytest.mark.parametrize("compiler", ["", "gcc -pthread"])
def test_cc_may_be_empty_or_have_flags(monkeypatch, compiler):
    commands = []

    def run(command, **options):
        commands.append(command)
        raise FileNotFoundError

    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(native.subprocess, "run", run)
    native._library.__wrapped__()
    assert commands[0][: commands[0].index("-O2")] == (compiler or "gcc").split()


def step_result(folder, setup, shapes=SHAPES, **settings):
    step = make_step(folder, setup, **settings)
    torch.manual_seed(0)
    corpus = make_corpus(shapes, step.network.model.config.is_encoder_decoder)
    # So that the examples can share a prefix.
    corpus.tokens[corpus.offsets[:-1]] = 7
    return loss_and_gradients(step, corpus)


@pytest.mark.parametrize(
    "family",
    [
        each if each in ("flan-t5", "llama", "gemma3", "bart") else slow(each)
        for each in FAST_FAMILIES
        if each != "gemma2"
    ],
)
def test_a_step_matches_transformers_and_peft(tiny_model, family):
    folder = tiny_model(family)
    setup = Setup(**IN_C, checkpointed_layers=1, shared_prefix=int(family in ("llama", "gemma3")))
    assert_same(step_result(folder, setup), step_result(folder, Setup(path="stock", attention="eager")))


def test_dropout_has_the_gradient_of_its_own_loss(tiny_model):
    """The plain forms take the same masks, and autograd never sees either, so a difference quotient checks them."""
    step = make_step(tiny_model("flan-t5"), Setup(**IN_C, checkpointed_layers=1), dropout=0.2)
    corpus, (down, _) = (
        make_corpus(SHAPES, True),
        step.network.adapters()[name := "encoder.block.0.layer.0.SelfAttention.k"],
    )

    def result(shift):
        down.data += shift
        torch.manual_seed(0)
        found = loss_and_gradients(step, corpus)
        down.data -= shift
        return found

    gradient = result(0)[1][f"{name}.A"]
    shift = 0.02 * gradient / gradient.norm()
    assert (result(shift)[0] - result(-shift)[0]) / 0.04 == pytest.approx(gradient.norm().item(), rel=0.02)


def test_the_result_does_not_depend_on_the_threads():
    like = next(
        each for each in attention_calls() if each[0] is attention_backward and each[1][1].shape[1] == 1
    )
    _, sample, options = attention_backward.for_proof(*like[1:])
    results, threads = [], torch.get_num_threads()
    for count in (1, 3):
        reads, writes = sample(*like[1:3], np.random.default_rng(0))
        torch.set_num_threads(count)
        attention_backward.launch(reads, writes, *options)
        results.append(writes)
    torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


def test_with_no_compiler_the_plain_forms_give_the_same(tiny_model, monkeypatch):
    expected = step_result(tiny_model("llama"), Setup(**IN_C))
    monkeypatch.setenv("CC", "no-such-compiler")
    native._library.cache_clear()
    try:
        assert "no-such-compiler" in native.why_not_native()
        assert_same(step_result(tiny_model("llama"), Setup(**IN_C)), expected)
        assert "no-such-compiler" in KERNELS.failure
    finally:
        KERNELS.failure = None
        native._library.cache_clear()
