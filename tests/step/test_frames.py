"""Padding to a frame changes neither the loss nor any gradient. Graphs themselves are tested in `cuda/`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import FAST_FAMILIES, VOCAB, assert_same, loss_and_gradients, make_corpus, make_step, slow

from snugtune.data.frames import Frame, choose_frames, fitted
from snugtune.data.packing import Batch
from snugtune.models.framed import padded
from snugtune.ops.attention import pattern
from snugtune.ops.graphs import GraphError
from snugtune.spec.setup import Setup
from snugtune.step.graphs.checking import Outcome, nudged, trial_batch
from snugtune.step.graphs.passes import FramedPasses

SHAPES = [(9, 6), (3, 11), (1, 1), (14, 2), (6, 6)]
# With spare examples, tokens and trained positions, and a longer example than any.
ROOMY = {False: Frame(8, 80, 19, 0, 0, 40), True: Frame(8, 48, 13, 56, 17, 48)}
FAMILIES = [name for name in FAST_FAMILIES if name not in ("bart", "qwen3.5")]
MAIN_FAMILIES = ("flan-t5", "mistral", "gpt2")
examples = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=9)


def assert_padding_changes_nothing(step, frames=None):
    is_seq2seq = step.network.model.config.is_encoder_decoder
    corpus = make_corpus(SHAPES, is_seq2seq)
    plain = loss_and_gradients(step, corpus)
    step.framed = FramedPasses(step.network, step.optimizer.parameters, frames or [ROOMY[is_seq2seq]])
    # What another batch left in the fixed tensors must not show.
    loss_and_gradients(step, make_corpus(SHAPES[1:], is_seq2seq, seed=1))
    assert_same(loss_and_gradients(step, corpus), plain)


@pytest.mark.parametrize("family", [each if each in MAIN_FAMILIES else slow(each) for each in FAMILIES])
@pytest.mark.parametrize("settings", [{}, {"method": "full", "label_smoothing": 0.1}], ids=["lora", "full"])
def test_padding_changes_no_loss_and_no_gradient(tiny_model, family, settings):
    assert_padding_changes_nothing(make_step(tiny_model(family), **settings))


@pytest.mark.parametrize("family", ["flan-t5", "mistral"])
def test_nor_does_it_with_accumulation_recomputation_and_new_rows(tiny_model, monkeypatch, family):
    monkeypatch.setattr(pattern, "BLOCK_SCORES", 60)
    monkeypatch.setattr(pattern, "_LEAST_BLOCK_QUERIES", 5)
    setup = Setup(
        attention="cpu", micro_batch_tokens=32, checkpointed_layers=9, feed_forward_tile=32, loss_chunk=16
    )
    assert_padding_changes_nothing(make_step(tiny_model(family), setup, new_token_ids=(0, 9)))


def test_padding_gives_a_heads_bias_no_gradient(tiny_model):
    step = make_step(tiny_model("mistral"), method="full")
    bias = step.network.head.output.bias = torch.nn.Parameter(torch.randn(VOCAB))
    step.optimizer.parameters.append(bias)
    assert_padding_changes_nothing(step)


@pytest.mark.parametrize(
    ("family", "frame"), [("flan-t5", Frame(2, 16, 11, 24, 14, 16)), ("mistral", Frame(2, 24, 15, 0, 0, 16))]
)
def test_a_batch_that_no_frame_holds_goes_in_parts(tiny_model, family, frame):
    assert_padding_changes_nothing(make_step(tiny_model(family)), [frame])


def test_untrained_tokens_between_and_after_trained_ones_stay_untrained(tiny_model):
    step, corpus = make_step(tiny_model("mistral")), make_corpus(SHAPES, False)
    corpus.trained[[11, 14, 20, 21]] = False
    corpus.trained_counts[:2] -= 2
    plain = loss_and_gradients(step, corpus)
    step.framed = FramedPasses(step.network, step.optimizer.parameters, [ROOMY[False]])
    assert_same(loss_and_gradients(step, corpus), plain)


@pytest.mark.parametrize(
    ("optimizer", "method"),
    [("adamw", "lora"), slow("adamw8bit", "full"), slow("adafactor", "full"), slow("adamw", "galore")],
)
def test_steps_in_frames_learn_what_plain_ones_do(tiny_model, optimizer, method):
    batch, results = Batch.of(make_corpus(SHAPES, True), range(len(SHAPES))), []
    for frames in ([], [ROOMY[True]]):
        engine = make_step(
            tiny_model("flan-t5"), Setup(optimizer=optimizer), method=method, max_grad_norm=0.1
        )
        engine.framed = FramedPasses(engine.network, engine.optimizer.parameters, frames) if frames else None
        results.append([engine.take([batch], batch.trained_count, 0.01, seed)[:2] for seed in range(3)])
    assert results[0][0][1] > 0.1 and results[0][2][0] < 0.99 * results[0][0][0]
    np.testing.assert_allclose(*results, rtol=1e-3)


@given(st.lists(examples, min_size=1, max_size=6), st.booleans(), st.booleans(), st.integers(1, 4))
def test_frames_hold_every_batch_in_arrays_of_their_own_sizes(shapes, is_seq2seq, is_flat, most):
    batches = [make_corpus(each, is_seq2seq).sizes for each in shapes]
    frames, taken = choose_frames(batches, every := np.concatenate(batches), most, is_flat)
    assert len(frames) <= most and all(Frame.of(each.sizes()) == each for each in frames)
    assert all(frames[number].holds(Frame.of(each)) for each, number in zip(batches, taken, strict=True))
    parts = [each for sizes in (*batches, every) for each in fitted(Batch.of_sizes(sizes), frames)]
    assert sum(part.trained_count for part, _ in parts) == 2 * every[:, 2].sum()
    for part, frame in [*parts, *((trial_batch(each, np.arange(9)), each) for each in frames)]:
        own, full = (padded(each, frame, 0, is_flat) for each in (part, Batch.of_sizes(frame.sizes())))
        assert list(map(len, own)) == list(map(len, full))
        wanted, ends = own[2], own[5]
        assert len(set(wanted)) == len(wanted) and ends[-1] == frame.tokens
        assert np.diff(ends).min() >= 1 and np.diff(ends).max() <= frame.longest


def test_a_few_frames_leave_little_padding():
    lengths = np.random.default_rng(0).integers(20, 400, (500, 8))
    batches = [np.stack([each, 0 * each, each - 1], axis=1) for each in lengths]
    shares = []
    for most in (1, 8):
        frames, taken = choose_frames(batches, np.concatenate(batches), most, is_flat=True)
        shares.append(sum(frames[number].tokens for number in taken) / lengths.sum())
    assert shares[0] > 1.4 and shares[1] < 1.1


def test_batches_that_are_all_alike_get_one_frame():
    sizes = np.array([[65, 0, 64]] * 4)
    assert choose_frames([sizes], sizes, 8, is_flat=True)[0] == [Frame(4, 256, 64, 0, 0, 256)]


def test_the_check_tells_a_wrong_outcome_from_rounding():
    right = Outcome(2.0, torch.tensor([1.0, 0.1, 1e-9]), torch.ones(100))
    Outcome(2.0001, torch.tensor([1.001, 0.1, 3e-9]), torch.ones(100) + 1e-3).require_like(
        right, "fp32", "it"
    )
    for changes, words in [
        ({"loss": 2.1}, "a loss of 2.1"),
        ({"loss": float("nan")}, "a loss of nan"),
        ({"sample_N": -right.sample_N}, "off by 200"),
        ({"norms_P": torch.tensor([1.0, 0.0, 0.0])}, "1 of 3 parameters"),
    ]:
        with pytest.raises(GraphError, match=words):
            right._replace(**changes).require_like(right, "bf16", "it")


def test_the_check_moves_only_adapters_that_are_zero_and_puts_them_back(tiny_model):
    network = make_step(tiny_model("mistral")).network
    (_, fresh), (_, learned), *_ = network.adapters().values()
    torch.nn.init.zeros_(fresh)
    before = learned.clone()
    with nudged(network):
        assert fresh.all() and learned.equal(before)
    assert not fresh.any() and learned.equal(before)
