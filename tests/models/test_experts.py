"""Our experts layer against transformers' own loop with PEFT, which loads the adapter that we save."""

import functools
import tempfile
from pathlib import Path

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import MIXTURES, assert_same, loss_and_gradients, make_corpus, make_step, micro_batches, open_job

from snugtune.models.weights.saving import save_weights
from snugtune.ops.experts import routing
from snugtune.ops.experts.routing import Routing
from snugtune.spec.setup import Setup

SHAPES = [(9, 4), (3, 17), (1, 1), (14, 2), (30, 11)]
CORPUS = make_corpus(SHAPES, False)
ONEDNN = "onednn" if torch.backends.mkldnn.is_available() else "torch"
STREAMED = {"streamed_layers": 3, "stream_experts_only": True, "checkpointed_layers": 9}
SETUPS = {
    "loop": Setup(),
    "small batches": Setup(micro_batch_tokens=30, matmul=ONEDNN, checkpointed_layers=1),
    "grouped": Setup(experts="grouped"),
    "grouped from ram": Setup(experts="grouped", micro_batch_tokens=45, **STREAMED),
    "loop from disk": Setup(stream_from="disk", **STREAMED),
    "whole layers streamed": Setup(streamed_layers=2),
    "grouped from disk": Setup(experts="grouped", stream_from="disk", **STREAMED),
    "stock": Setup(path="stock", attention="eager", micro_batch_tokens=90, checkpointed_layers=1),
}
WITH_ROUTER = ("all-linear", "router")


@pytest.fixture(autouse=True)
def several_turns(monkeypatch):
    """So that tiny experts also go in several groups, and take their rows in turns."""
    monkeypatch.setattr(routing, "_GROUP_NUMBERS", 10_000)
    monkeypatch.setattr(routing, "_MOST_ROWS", 16)


@functools.cache
def reference(folder, method="lora", targets=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )
    named = dict(model.named_parameters())
    if method == "lora":
        network = make_step(folder, targets=targets).network
        with tempfile.TemporaryDirectory() as saved:
            save_weights(network, open_job(folder)[1], Path(saved), lambda tensor: tensor)
            peft.PeftModel.from_pretrained(model, saved, is_trainable=True)
        named = {
            name.replace("lora_", "").removesuffix(".default.weight"): each
            for name, each in model.named_parameters()
            if each.requires_grad
        }
    weight = getattr(model, "router_aux_loss_coef", 0) * bool(targets or method == "full")
    total = 0
    for index, (prompt, answer) in enumerate(SHAPES):
        ids = torch.tensor(CORPUS.example(index)[0]).long()
        output = model.eval()(input_ids=ids[None, :-1], use_cache=False, output_router_logits=bool(weight))
        total += torch.nn.functional.cross_entropy(
            output.logits[0, prompt - 1 :], ids[prompt:], reduction="sum"
        )
        total += answer * weight * output.aux_loss if weight else 0
    loss = total / sum(answer for _, answer in SHAPES)
    loss.backward()
    return loss.item(), {name: each.grad for name, each in named.items()}


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("setup", SETUPS)
def test_adapted_experts_match_peft(tiny_model, family, setup):
    result = loss_and_gradients(make_step(tiny_model(family), SETUPS[setup]), CORPUS)
    assert_same(result, reference(tiny_model(family)))
    assert any(".experts" in name for name in result[1])
    assert not any(name.split(".")[4] in ("gate", "router") or ".router." in name for name in result[1])


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("setup", ["small batches", "grouped from ram", "stock"])
def test_a_targeted_router_trains_with_the_balancing_loss(tiny_model, family, setup):
    step = make_step(tiny_model(family), SETUPS[setup], targets=WITH_ROUTER)
    expected = reference(tiny_model(family), targets=WITH_ROUTER)
    assert len(expected[1]) > len(reference(tiny_model(family))[1])
    assert (step.network.balancing is None) == (family in ("nemotron", "gemma4-moe"))
    assert_same(loss_and_gradients(step, CORPUS), expected)


@pytest.mark.parametrize("family", MIXTURES)
def test_full_tuning_matches_transformers(tiny_model, family):
    step = make_step(tiny_model(family), SETUPS["small batches"], method="full")
    assert_same(loss_and_gradients(step, CORPUS), reference(tiny_model(family), "full"))


@pytest.mark.parametrize("family", ["qwen3-moe", "gpt-oss", "nemotron"])
@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_quantized_experts_learn_the_same_in_every_setup(tiny_model, family, quantize):
    loop, *others = (
        loss_and_gradients(
            make_step(tiny_model(family), SETUPS[name].model_copy(update={"quantize": quantize})), CORPUS
        )
        for name in ("loop", "grouped from ram", "loop from disk")
    )
    for other in others:
        assert_same(other, loop)
    assert 0 < abs(loop[0] - reference(tiny_model(family))[0]) < 0.2


def test_a_replay_skips_experts_only_where_nothing_reads_their_result(tiny_model):
    def unread(family):
        return [
            each.is_unread
            for each in make_step(tiny_model(family)).network.model.modules()
            if hasattr(each, "ours")
        ]

    assert unread("qwen3-moe") == [True] * 3
    # A norm follows them.
    assert unread("gemma4-moe") == [False] * 3


@given(st.data(), st.integers(1, 7), st.integers(1, 3), st.integers(1, 40), st.integers(1, 9))
def test_any_routing_puts_each_slot_once_with_its_own_expert(data, count, active, tokens, block):
    most = data.draw(st.integers(0, count - 1))
    chosen = data.draw(st.lists(st.integers(0, most), min_size=tokens * active, max_size=tokens * active))
    experts_S = torch.tensor(chosen)
    layout = Routing(experts_S.view(tokens, active), count, block)
    for groups in (layout.by_expert(), layout.in_blocks(3000)):
        seen = []
        for group in groups:
            is_real = group.slots < len(chosen)
            own = torch.as_tensor(group.experts)[..., None].expand(group.slots.shape)
            assert torch.equal(experts_S[group.slots[is_real]], own[is_real])
            assert torch.equal(group.tokens, group.slots // active)
            seen += group.slots[is_real].tolist()
        assert sorted(seen) == list(range(len(chosen)))


@pytest.mark.gpu
@pytest.mark.parametrize("setup", ["grouped from ram", "loop from disk"])
def test_experts_match_on_a_card(tiny_model, setup):
    step = make_step(
        tiny_model("gpt-oss"), SETUPS[setup].model_copy(update={"norm": "cuda"}), "cuda", targets=WITH_ROUTER
    )
    assert_same(loss_and_gradients(step, CORPUS), reference(tiny_model("gpt-oss"), targets=WITH_ROUTER))


@pytest.mark.gpu
@pytest.mark.parametrize("fp32_residual", [False, True])
def test_grouped_experts_in_nf4_and_fp16_never_make_the_host_wait(tiny_model, fp32_residual):
    folder, half = (
        tiny_model("qwen3-moe"),
        {"dtype": "fp16", "storage": "fp16", "fp32_residual": fp32_residual},
    )
    step = make_step(folder, Setup(experts="grouped", quantize="nf4", checkpointed_layers=2, **half), "cuda")
    expected = loss_and_gradients(make_step(folder, Setup(quantize="nf4")), CORPUS)
    assert_same(loss_and_gradients(step, CORPUS, 256), expected, tolerance=5e-2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step.network(micro_batches(CORPUS, Setup())[0]).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
