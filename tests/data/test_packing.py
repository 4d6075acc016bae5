import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_corpus

from snugtune.data.packing import Batch, pack, share_of
from snugtune.data.schedule import Schedule
from snugtune.spec.job import Job

shapes = st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=1, max_size=50)


@given(shapes, st.integers(1, 400), st.booleans(), st.booleans())
def test_every_example_is_packed_once_within_the_limit(shapes, limit, is_seq2seq, padded):
    sizes = make_corpus(shapes, is_seq2seq).sizes
    groups = pack(sizes, limit, padded=padded)
    assert sorted(np.concatenate(groups)) == list(range(len(shapes)))
    for totals, sources, _ in (sizes[group].T for group in groups):
        used = len(totals) * (sources.max() + (totals - sources).max()) if padded else totals.sum()
        assert used <= limit or len(totals) == 1


@given(shapes)
def test_a_step_that_fits_is_one_micro_batch(shapes):
    sizes = make_corpus(shapes, False).sizes
    assert len(pack(sizes, int(sizes[:, 0].sum()))) == 1


@given(shapes, st.booleans())
def test_a_batch_holds_its_examples_and_its_sizes_alone_give_the_same_layout(shapes, is_seq2seq):
    corpus = make_corpus(shapes, is_seq2seq)
    batch, blank = Batch.of(corpus, corpus.rows), Batch.of_sizes(corpus.sizes)
    assert batch.tokens[batch.trained_at].tolist() == corpus.tokens[corpus.trained].tolist()
    assert batch.source.tolist() == (corpus.tokens[~corpus.trained].tolist() if is_seq2seq else [])
    assert batch.token_count == len(corpus.tokens)
    for field in ("lengths", "source_lengths", "trained_at"):
        assert getattr(blank, field).tolist() == getattr(batch, field).tolist()


@given(shapes, st.integers(1, 400), st.integers(0, 30))
def test_a_shared_prefix_is_found_and_counts_once(shapes, limit, shared):
    corpus = make_corpus([(prompt + shared, answer) for prompt, answer in [*shapes, (1, 1)]], False)
    corpus.tokens[corpus.offsets[:-1, None] + np.arange(shared)] = 5
    corpus.tokens[corpus.offsets[-2] + shared] = 0
    assert corpus.shared_prefix == shared
    batches = list(share_of(corpus, corpus.rows, limit, False, 0, 1, shared + 3))
    assert sum(batch.token_count for batch in batches) == len(corpus.tokens)
    for batch in batches:
        count = len(batch.lengths)
        assert count == 1 or (batch.shared == shared and batch.token_count - shared * (count - 1) <= limit)


def test_trained_tokens_are_no_part_of_a_shared_prefix():
    corpus = make_corpus([(9, 3)] * 70 + [(4, 8)], False)
    corpus.tokens[:] = 5
    assert corpus.shared_prefix == 4


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=9).filter(any), min_size=1, max_size=9))
def test_a_causal_model_reads_each_example_up_to_its_last_trained_token(masks):
    trained = np.concatenate([[False, *mask] for mask in masks])
    lengths, nothing = np.array([len(mask) + 1 for mask in masks]), np.zeros(0, np.int64)
    batch = Batch(np.arange(len(trained)), lengths, np.flatnonzero(trained), nothing, nothing)
    tokens, read, predicting_at = batch.causal_inputs()
    assert read.tolist() == [len(mask) - mask[::-1].index(True) for mask in masks]
    assert len(tokens) == read.sum() and (tokens[predicting_at] + 1).tolist() == batch.trained_at.tolist()


@given(st.integers(1, 50), st.integers(1, 20), st.integers(0, 99))
def test_each_epoch_sees_every_example_once(examples, batch_size, seed):
    steps = list(Schedule.of(Job(model="m", batch_size=batch_size, epochs=2, seed=seed), examples))
    for epoch in (steps[: len(steps) // 2], steps[len(steps) // 2 :]):
        assert sorted(np.concatenate(epoch)) == list(range(examples))
        assert all(len(step) == batch_size for step in epoch[:-1])


def test_max_steps_repeats_the_data_in_a_new_order():
    steps = list(Schedule.of(Job(model="m", batch_size=20, max_steps=3, epochs=1), 20))
    assert len({tuple(step) for step in steps}) == 3
