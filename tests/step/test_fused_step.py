"""The step around the fused kernels, and the passes over memory that it saves. A CPU runs their plain forms."""

import functools
from collections import Counter

import pytest
import torch
from tiny import FAST_FAMILIES, assert_same, loss_and_gradients, make_corpus, make_step, slow
from torch import nn

from snugtune.models.passes.elementwise import RmsNorm
from snugtune.models.passes.residuals import ResidualLayer
from snugtune.ops.formats import Nf4
from snugtune.ops.kernels.kernel import using_kernels
from snugtune.ops.recompute import checkpointed
from snugtune.ops.remaking import recipe_of, with_recipe
from snugtune.planner.trace.recorder import Recorder
from snugtune.planner.trace.timeline import Timeline
from snugtune.spec.setup import Setup

SHAPES = [(9, 4), (6, 17), (1, 1), (30, 11)]
FUSED = {"kernels": "triton", "join_projections": True, "recompute_elementwise": True}
LEAN = {"checkpointed_layers": 9, "feed_forward_tile": 24, "hold_weights": True}
USUAL = [("flan-t5", "lora"), ("llama", "lora"), ("gemma3", "lora"), ("neox", "lora"), ("qwen3", "full")]


def result(folder, setup, loss_scale=1.0, **settings):
    step = make_step(folder, setup, **settings)
    torch.manual_seed(0)
    corpus = make_corpus(SHAPES, step.network.model.config.is_encoder_decoder)
    return loss_and_gradients(step, corpus, loss_scale)


@functools.cache
def reference(folder, **settings):
    return result(folder, Setup(path="stock", attention="eager"), **settings)


def recorded(folder, **fields):
    step = make_step(folder, Setup(**fields))
    with Recorder(is_meta=False) as recorder:
        loss_and_gradients(step, make_corpus(SHAPES, False))
    return recorder


@pytest.mark.parametrize(
    ("family", "method"),
    [
        (family, method) if (family, method) in USUAL else slow(family, method)
        for family in FAST_FAMILIES
        for method in ("lora", "full")
    ],
)
def test_the_fused_step_matches_transformers_and_peft(tiny_model, family, method):
    folder, setup = tiny_model(family), Setup(**FUSED, loss_chunk=16)
    assert_same(result(folder, setup, method=method), reference(folder, method=method))


@pytest.mark.parametrize("family", ["flan-t5", "qwen2"])
@pytest.mark.parametrize(
    "fields", [{**FUSED, **LEAN}, {**LEAN, "feed_forward_tile": 0, "streamed_layers": 2}]
)
def test_quantized_weights_match_when_joined_and_held(tiny_model, family, fields):
    setup = Setup(**fields | {"quantize": "int8", "join_projections": True})
    assert_same(result(tiny_model(family), setup), result(tiny_model(family), Setup(quantize="int8")))


@pytest.mark.parametrize("family", ["flan-t5", "gemma3"])
def test_the_fused_step_matches_in_fp16(tiny_model, family):
    step = make_step(tiny_model(family), Setup(**FUSED, dtype="fp16", storage="fp16"))
    corpus = make_corpus(SHAPES, family == "flan-t5")
    assert_same(loss_and_gradients(step, corpus, 256), reference(tiny_model(family)), tolerance=2e-2)


def test_dropout_is_the_same_with_and_without_the_kernels(tiny_model):
    settings = {"dropout": 0.2, "lora_dropout": 0.1}
    fused, plain = (
        result(tiny_model("flan-t5"), Setup(**fields, **LEAN), **settings) for fields in (FUSED, {})
    )
    assert_same(fused, plain)


@pytest.mark.parametrize("tile", [0, 24])
def test_a_held_weight_is_dequantized_once_in_each_direction(tiny_model, monkeypatch, tile):
    counts, decode = Counter(), Nf4.decode

    def counted(self, parts, shape, dtype):
        counts[id(parts[0])] += 1
        return decode(self, parts, shape, dtype)

    monkeypatch.setattr(Nf4, "decode", counted)
    for holds, is_once in ((True, True), (False, False)):
        counts.clear()
        result(
            tiny_model("llama"),
            Setup(**LEAN | {"hold_weights": holds, "feed_forward_tile": tile}, quantize="nf4"),
        )
        assert (set(counts.values()) == {2}) == is_once


def test_a_replay_skips_the_layers_last_product(tiny_model):
    kept, replayed = (
        sum(count * work.amount for (_, work), count in recorder.work.items() if work.kind == "matmul")
        for recorder in (recorded(tiny_model("llama"), feed_forward_tile=tile) for tile in (0, 8))
    )
    config = make_step(tiny_model("llama")).network.model.config
    # An example's last token is no input, and the last layer's feed-forward gets only the trained positions.
    tokens = (config.num_hidden_layers - 1) * sum(sum(each) - 1 for each in SHAPES) + sum(
        n for _, n in SHAPES
    )
    gate_and_up = 2 * 2 * tokens * config.hidden_size * config.intermediate_size
    # The down product would add half again, and the adapters add less than that.
    assert gate_and_up <= replayed - kept < 1.5 * gate_and_up


def test_recomputing_cheap_results_takes_less_memory(tiny_model):
    kept, remade = (
        max(Timeline(recorder, [("step", 0), ("end", len(recorder.events))]).peaks.values())
        for recorder in (
            recorded(tiny_model("llama"), kernels="triton", recompute_elementwise=each)
            for each in (False, True)
        )
    )
    assert remade < 0.95 * kept


def test_a_recipe_serves_only_the_whole_unchanged_result():
    x = torch.ones(1, 4, 4, requires_grad=True)
    y = with_recipe(x.neg(), torch.neg, x)
    assert recipe_of(y) is recipe_of(y.squeeze(0)) is not None
    assert recipe_of(y[0, :2]) is recipe_of(y[0].t()) is recipe_of(y.mul_(2)) is None


def test_a_recipe_does_not_enter_a_checkpoint():
    """Under offloading the replay gets a copy, and would save other tensors than the first call did."""
    x, seen = torch.ones(4, 4, requires_grad=True), []
    checkpointed(lambda y, _: seen.append(recipe_of(y)), with_recipe(x.neg(), torch.neg, x), None)
    assert seen == [None]


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_layers_additions_go_into_its_norms(tiny_model, family):
    step = make_step(tiny_model(family), Setup(kernels="triton"))
    loss_and_gradients(step, make_corpus(SHAPES, False))
    assert all(layer._own.applies for layer in step.network.backbone.passes.layers)


def test_a_layer_that_does_more_than_add_keeps_its_own_forward():
    norm = nn.RMSNorm(4).requires_grad_(False)
    norm.forward = own = norm.forward
    layer = ResidualLayer(lambda x: x + 0.5 * norm(x), {norm: RmsNorm(1e-6, False)}, None)
    with using_kernels("triton"):
        found = layer(x := torch.arange(4.0))
    assert torch.equal(found, x + 0.5 * norm(x)) and not layer.applies and norm.forward is own
