"""Plans for several devices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_corpus

import snugtune
from snugtune.data.packing import share_of

GIB = 2**30
LLAMA = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 12}
LLAMA |= {"num_attention_heads": 16, "vocab_size": 32000}


def test_a_model_that_fits_is_copied_and_cards_that_do_not_help_stay_idle(shaped):
    plan = snugtune.plan(shaped(LLAMA), gpu="4xA100-40GB", batch_size=2, max_length=2048)
    seconds = {row.processes: row.seconds for row in plan.scaling}
    assert (plan.setup.engine, plan.setup.processes, list(seconds)) == ("ddp", 2, [1, 2, 4, 8])
    assert 1.7 * seconds[2] < seconds[1] and seconds[4] >= seconds[2]
    assert any("More than 2 GPUs would not help" in reason for reason in plan.reasons)
    assert "idle-gpus" in [finding.code for finding in plan.findings]


def test_state_that_fits_no_card_is_sharded_within_the_smaller_limit(shaped):
    job = {
        "method": "full",
        "optimizer": "adamw",
        "max_length": 256,
        "set": {"storage": "fp32", "offload_optimizer": False},
    }
    plan = snugtune.plan(shaped(LLAMA), gpu="2xA100-40GB", memory="12GB,22GB", processes=2, **job)
    assert plan.fits and plan.setup.engine == "fsdp" and plan.peak_bytes <= 12 * 10**9
    assert [plan.hardware.of_rank(rank).memory_bytes for rank in (0, 1)] == [22 * 10**9, 12 * 10**9]
    assert plan.memory["optimizer"] == pytest.approx(2 * plan.memory["weights"], rel=1e-6)
    assert sum((plan.memory | plan.modelled).values()) == plan.peak_bytes


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"gpu": "T4", "processes": 2}, "Write --gpu 2xT4"),
        ({"memory": "1GB,2GB,3GB"}, "3 limits"),
        ({"engine": "local", "processes": 2}, "one process"),
        ({"engine": "ddp", "set": {"engine": "fsdp"}}, "contradict"),
        ({"engine": "fsdp", "method": "galore"}, "GaLore needs whole gradients"),
        ({"engine": "fsdp", "optimizer": "adafactor"}, "across a whole weight"),
        ({"engine": "deepspeed", "quantize": "nf4", "set": {"zero_stage": 3}}, "FSDP can"),
        ({"engine": "deepspeed", "set": {"zero_stage": 2, "offload_parameters": True}}, "only ZeRO stage 3"),
        ({"engine": "ddp", "set": {"offload_optimizer": True}}, "only the fsdp and deepspeed"),
        ({"engine": "ddp", "os": "windows"}, "needs Linux or WSL"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_with_its_reason(shaped, options, said):
    with pytest.raises(snugtune.InputError, match=said):
        snugtune.plan(shaped(LLAMA), **{"gpu": "2xT4", **options})


@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=1, max_size=12),
    st.integers(1, 5),
    st.integers(1, 150),
)
def test_shares_hold_each_row_once_are_balanced_and_have_as_many_batches(shapes, ranks, limit):
    corpus = make_corpus(shapes, is_seq2seq=False)
    shares = [
        list(share_of(corpus, np.arange(len(shapes)), limit, False, rank, ranks)) for rank in range(ranks)
    ]
    lengths = [[int(n) for batch in share if not batch.is_filler for n in batch.lengths] for share in shares]
    assert sorted(n for share in lengths for n in share) == sorted(map(sum, shapes))
    assert max(map(sum, lengths)) - min(map(sum, lengths)) <= max(map(sum, shapes))
    assert len(set(map(len, shares))) == 1


@pytest.mark.slow
def test_case_ul2_on_eight_v100s(shared):
    setup = (plan := snugtune.plan(shared / "models/flan-ul2", gpu="8xV100-32GB", processes=8)).setup
    assert plan.fits and (setup.dtype, setup.quantize) == ("fp16", "none")
    assert not (setup.offload_parameters or setup.offload_checkpoints or setup.streamed_layers)


@pytest.mark.slow
def test_case_t5_11b_pinned_to_deepspeed_tells_its_host_ram(shared):
    job = {"method": "full", "freeze_embeddings": True, "optimizer": "adamw", "max_length": 128}
    plan = snugtune.plan(shared / "models/t5-11b", gpu="A100-40GB", engine="deepspeed", **job)
    assert plan.fits and plan.setup.offload_optimizer and 16 < plan.host_ram_bytes / 11.3e9 < 21
