"""The Triton kernels on a card, or in Triton's interpreter: against their plain forms, and in whole steps."""

import numpy as np
import pytest
import torch
from kernel_calls import calls
from tiny import assert_same, loss_and_gradients, make_corpus, make_step

import snugtune
from snugtune.machine.detect import why_no_compiler
from snugtune.ops.kernels import activation
from snugtune.ops.kernels.kernel import KERNELS, Kernel
from snugtune.spec.setup import Setup

pytestmark = pytest.mark.gpu

SHAPES = [(9, 4), (1, 1), (17, 20)]
# The steps below prove them in fp32.
DTYPES = [torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def fresh_switch(monkeypatch):
    hardware = snugtune.hardware()
    if reason := why_no_compiler(hardware) or (hardware.capability < 7.5 and "the card is too old"):
        pytest.skip(reason)
    monkeypatch.setattr(KERNELS, "failure", None)
    monkeypatch.setattr(KERNELS, "proven", set())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_kernel_gives_what_its_plain_form_does(dtype):
    for kernel, reads, writes, options in calls(dtype, "cuda"):
        kernel(reads, writes, *options)
        assert KERNELS.failure is None
    assert len(KERNELS.proven) == len(list(calls(dtype, "cuda")))


def test_activations_hold_far_from_zero():
    x_TF = torch.tensor([[-6e4, -300, -20, -1e-3, 0, 1e-3, 20, 300, 6e4]], device="cuda")
    for kind in set(activation.KINDS.values()):
        reads, (found, expected) = [x_TF, None, None, torch.ones_like(x_TF)], torch.empty(2, 1, 9).cuda()
        for kernel, count in ((activation.activation, 3), (activation.activation_backward, 4)):
            kernel.launch(reads[:count], [found], kind)
            kernel.plain(reads[:count], [expected], kind)
            np.testing.assert_allclose(found.cpu(), expected.cpu(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "fields", "settings"),
    [
        ("qwen3", {"recompute_elementwise": True}, {}),
        ("llama", {"quantize": "nf4", "checkpointed_layers": 9, "hold_weights": True}, {}),
        ("flan-t5", {}, {"label_smoothing": 0.1}),
    ],
)
def test_a_step_matches_transformers_and_peft(tiny_model, family, fields, settings):
    folder, corpus = tiny_model(family), make_corpus(SHAPES, family == "flan-t5")
    stock = Setup(path="stock", attention="eager", quantize=fields.get("quantize", "none"))
    step = make_step(folder, Setup(kernels="triton", join_projections=True, **fields), "cuda", **settings)
    found = loss_and_gradients(step, corpus)
    assert_same(found, loss_and_gradients(make_step(folder, stock, "cuda", **settings), corpus))
    assert KERNELS.failure is None
    assert {"activation_backward", "cross_entropy"} <= {name for name, *_ in KERNELS.proven}


@pytest.mark.parametrize("fault", ["is wrong", "raises"])
def test_a_failure_in_backward_leaves_the_step_right(tiny_model, monkeypatch, fault):
    def launch(self, reads, writes, *options):
        self.plain(reads, writes, *options)
        if self.name == "rotary_backward" and fault == "raises":
            raise RuntimeError("no C compiler\nand more")
        if self.name == "rotary_backward":
            writes[1][-1, -1, -1] += 0.1

    monkeypatch.setattr(Kernel, "launch", launch)
    folder, corpus = tiny_model("qwen3"), make_corpus(SHAPES, False)
    step = make_step(folder, Setup(kernels="triton", join_projections=True, checkpointed_layers=9), "cuda")
    assert_same(loss_and_gradients(step, corpus), loss_and_gradients(make_step(folder), corpus))
    cause = "RuntimeError: no C compiler)" if fault == "raises" else "ArithmeticError: 1 of"
    assert KERNELS.failure.startswith(f"rotary_backward ({cause}")


def test_a_run_tells_of_a_failure_and_goes_on(train, tiny_model, monkeypatch):
    monkeypatch.setattr(Kernel, "launch", lambda *_: None)
    result = train(tiny_model("llama"), max_steps=1, set={"kernels": "triton"})
    (finding,) = (each for each in result.findings if each.code == "kernel-failed")
    assert "plain PyTorch" in finding.message and "--set kernels=plain" in finding.fix
