import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_corpus

from snugtune.data.packing import Batch, pack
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


@given(st.integers(1, 50), st.integers(1, 20), st.integers(0, 99))
def test_each_epoch_sees_every_example_once(examples, batch_size, seed):
    steps = list(Schedule.of(Job(model="m", batch_size=batch_size, epochs=2, seed=seed), examples))
    for epoch in (steps[: len(steps) // 2], steps[len(steps) // 2 :]):
        assert sorted(np.concatenate(epoch)) == list(range(examples))
        assert all(len(step) == batch_size for step in epoch[:-1])


def test_max_steps_repeats_the_data_in_a_new_order():
    steps = list(Schedule.of(Job(model="m", batch_size=20, max_steps=3, epochs=1), 20))
    assert len({tuple(step) for step in steps}) == 3
