"""Captured micro-batches against plain ones, and what happens when a graph cannot be trusted."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tiny import assert_same, has_flash, loss_and_gradients, make_corpus, make_step, save_tiny_model, slow

import snugtune
from snugtune.data.frames import Frame
from snugtune.data.packing import Batch
from snugtune.inference.generation import replaying
from snugtune.inference.generation.decoding import Decoder
from snugtune.models.framed import FramedBatch
from snugtune.ops.graphs import captured
from snugtune.spec.setup import Setup
from snugtune.step.graphs.capturing import use_graphs
from snugtune.trainer import worker

pytestmark = pytest.mark.gpu

SHAPES = [(9, 6), (3, 11), (1, 1), (14, 2), (6, 6)]
FRAMES = {
    False: [Frame(3, 32, 15, 0, 0, 16), Frame(8, 80, 19, 0, 0, 40)],
    True: [Frame(3, 16, 11, 24, 14, 16), Frame(8, 48, 13, 56, 17, 48)],
}
TOKENS = np.arange(3, 300)
GRAPHS = {"cuda_graphs": True}


class PowerCutError(Exception):
    pass


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1)


def codes_of(result):
    return {each.code for each in result.findings}


@pytest.mark.parametrize(
    ("family", "pins", "settings"),
    [
        ("flan-t5", {"attention": "efficient"}, {}),
        ("mistral", {"attention": "flash", "dtype": "fp16", "storage": "fp16"}, {}),
        slow("qwen3", {"attention": "flash", "dtype": "fp16", "storage": "fp16", "kernels": "triton"}, {}),
        slow("flan-t5", {"attention": "efficient", "checkpointed_layers": 9}, {"method": "full"}),
        slow("mistral", {"attention": "efficient", "quantize": "nf4"}, {}),
        slow("gemma2", {"attention": "math", "feed_forward_tile": 32}, {"method": "full"}),
        slow("gpt2", {"attention": "efficient", "compile": True}, {}),
    ],
)
def test_replays_give_the_plain_loss_and_gradients(tiny_model, family, pins, settings):
    if pins["attention"] == "flash" and not has_flash():
        pytest.skip("this card or build of torch has no flash attention")
    setup = Setup(**pins, micro_batch_tokens=40, norm="cuda")
    step, corpus = (
        make_step(tiny_model(family), setup, "cuda", **settings),
        make_corpus(SHAPES, "t5" in family),
    )
    plain = loss_and_gradients(step, corpus, 256)
    assert use_graphs(step, FRAMES["t5" in family], TOKENS, 256) is None
    # The model's Python never runs again.
    step.network.forward = None
    assert_same(loss_and_gradients(step, corpus, 256), plain, 1e-2 if setup.dtype == "fp16" else 1e-3)


def test_a_replays_dropout_follows_the_seed_alone(one_layer):
    step = make_step(one_layer, Setup(attention="efficient"), "cuda", dropout=0.2, lora_dropout=0.2)
    assert use_graphs(step, FRAMES[False][1:], TOKENS, 1) is None
    batch = Batch.of(make_corpus(SHAPES, False), range(5))
    first, other, again = (step.take([batch], batch.trained_count, 0.0, seed).loss for seed in (1, 2, 1))
    assert first == pytest.approx(again, rel=1e-6) and first != pytest.approx(other, rel=1e-5)


def waits(network):
    network.backbone.layers()[0].register_forward_hook(lambda _, __, output: (output.sum().item(), None)[1])


def copies(network):
    network.head.register_forward_pre_hook(lambda *_: (network.runtime.device.put(TOKENS), None)[1])


def depends_on_the_host(network):
    """A replay keeps the number that its capture met."""
    network.register_forward_hook(lambda _, __, loss: loss * (1 + torch.cuda.is_current_stream_capturing()))


def counts_padding(network):
    def spoil(_, inputs):
        if isinstance(inputs[0], FramedBatch):
            inputs[0].counts_N.fill_(1)

    network.register_forward_pre_hook(spoil)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (waits, "capturing"),
        (copies, "copies from the host"),
        (depends_on_the_host, "a replay gives a loss"),
        (counts_padding, "a padded batch gives a loss"),
    ],
)
def test_a_graph_that_cannot_be_trusted_leaves_the_plain_step(one_layer, spoil, words):
    step = make_step(one_layer, Setup(attention="efficient"), "cuda", lora_dropout=0.1)
    spoil(step.network)
    torch.manual_seed(0)
    plain = loss_and_gradients(step, corpus := make_corpus(SHAPES, False))
    assert words in use_graphs(step, FRAMES[False][1:], TOKENS, 1).message
    assert step.framed is None
    assert all(each["segment_pool_id"] == (0, 0) for each in torch.cuda.memory_snapshot())
    torch.manual_seed(0)
    assert_same(loss_and_gradients(step, corpus), plain)


def test_a_run_with_graphs_learns_the_same_and_one_whose_capture_fails_says_so(train, one_layer, monkeypatch):
    def spoiled(engine, *others):
        waits(engine.network)
        return use_graphs(engine, *others)

    pins = GRAPHS | {"dtype": "fp32", "micro_batch_tokens": 48}
    graphed = train(one_layer, set=pins, max_steps=3)
    monkeypatch.setattr(worker, "use_graphs", spoiled)
    plain = train(one_layer, set=pins, max_steps=3)
    assert "graphs-failed" in codes_of(plain) - codes_of(graphed)
    assert graphed.losses == pytest.approx(plain.losses, rel=2e-4)


@pytest.mark.parametrize("family", ["one layer", slow("flan-t5")])
def test_a_resumed_run_is_the_unbroken_one_with_dropout_and_a_loss_scale(
    train, tiny_model, one_layer, tmp_path, monkeypatch, family
):
    def cut_power(event):
        if event.kind == "step" and event.step == 4:
            raise PowerCutError

    # So high that the first steps overflow.
    monkeypatch.setattr("snugtune.step.recipe.FIRST_LOSS_SCALE", 2.0**22)
    model = one_layer if family == "one layer" else tiny_model(family)
    options = {"dropout": 0.1, "lora_dropout": 0.1, "max_steps": 6, "set": GRAPHS | {"dtype": "fp16"}}
    whole = train(model, **options)
    with pytest.raises(PowerCutError):
        train(model, out=tmp_path / "cut", save_every=3, on_event=cut_power, **options)
    resumed = snugtune.train(tmp_path / "cut", resume=True)
    assert resumed.plan.setup.cuda_graphs and "graphs-failed" not in codes_of(whole) | codes_of(resumed)
    assert 0 < whole.skipped_steps == resumed.skipped_steps < 6
    # A card's attention adds its gradients in no fixed order.
    assert resumed.losses == pytest.approx(whole.losses, rel=1e-4)
    ours, theirs = (load_file(f"{each.out}/model/adapter_model.safetensors") for each in (resumed, whole))
    assert all((ours[name] - each).norm() < 0.01 * each.norm() for name, each in theirs.items())


@pytest.mark.slow
def test_a_run_with_graphs_goes_on_leaner_after_running_out_of_memory(train, one_layer):
    faults = [torch.OutOfMemoryError("CUDA out of memory.")]

    def run_out(event):
        if event.kind == "step" and event.step == 2 and faults:
            raise faults.pop()
        if event.phase == "loading":
            assert all(each["segment_pool_id"] == (0, 0) for each in torch.cuda.memory_snapshot())

    rows = [{"text": f"{number} " * 60} for number in range(10, 90)]
    options = {"batch_size": 20, "set": GRAPHS | {"dtype": "fp32"}}
    plain, starved = train(one_layer, rows, **options), train(one_layer, rows, on_event=run_out, **options)
    assert codes_of(starved) & {"out-of-memory", "graphs-failed"} == {"out-of-memory"}
    assert starved.plan.setup.cuda_graphs and starved.plan.peak_tensor_bytes < plain.plan.peak_tensor_bytes
    assert starved.losses == pytest.approx(plain.losses, rel=2e-4)


@pytest.mark.parametrize(("family", "beams"), [("one layer", 1), slow("flan-t5", 1), slow("mistral", 3)])
def test_replayed_decoding_gives_the_plain_answers(tiny_model, one_layer, monkeypatch, family, beams):
    def counted(*arguments):
        replay = captured(*arguments)
        return lambda: replays.append(replay())

    model, replays = one_layer if family == "one layer" else tiny_model(family), []
    monkeypatch.setattr(replaying, "captured", counted)
    monkeypatch.setattr(replaying, "STEPS_OF_A_GRAPH", 4)
    plain = generate(model, False, beams=beams)
    assert not replays
    graphed = generate(model, True, beams=beams)
    assert graphed.texts == plain.texts and not graphed.findings and len(replays) >= 10


def test_a_wrong_decoding_graph_gives_a_finding_and_the_plain_answers(one_layer, monkeypatch):
    def spoiled(self, tokens, rows, own=Decoder.fixed_inputs):
        return own(self, [token + 1 for token in tokens], rows)

    monkeypatch.setattr(Decoder, "fixed_inputs", spoiled)
    plain, graphed = generate(one_layer, False), generate(one_layer, True)
    assert graphed.texts == plain.texts and codes_of(graphed) == {"graphs-failed"}


def generate(model, with_graphs, **options):
    pins = {"cuda_graphs": with_graphs, "dtype": "fp32"}
    return snugtune.generate(model, ["Count from 70.", "Hi"], max_new_tokens=16, set=pins, **options)
