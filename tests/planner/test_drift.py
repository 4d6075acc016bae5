"""The planner's trace must be the real step: the same peak, and a price for every operation."""

import pytest
from tiny import FAST_FAMILIES, PADDED, make_corpus, make_step, open_job, slow

from snugtune.data.schedule import Schedule
from snugtune.ops import fusing
from snugtune.ops.attention import kernels, pattern
from snugtune.ops.experts import routing
from snugtune.planner.trace.tracing import record, trace
from snugtune.planner.workload import Workload, forked
from snugtune.spec.setup import Setup

SHAPES = [(40, 14), (13, 57), (5, 1), (64, 22), (39, 14), (70, 31)]
BF16 = {"dtype": "bf16", "storage": "bf16"}
EXPERTS_STREAMED = {"streamed_layers": 2, "stream_experts_only": True}
FUSED = {"kernels": "triton", "join_projections": True, "recompute_elementwise": True, "hold_weights": True}
# For each: the setup, and the job's settings.
CASES = {
    "plain": ({}, {}),
    "dropout": ({"micro_batch_tokens": 128, "loss_chunk": 16}, {"dropout": 0.1, "lora_dropout": 0.05}),
    "checkpointed": ({**BF16, "checkpointed_layers": 2, "micro_batch_tokens": 200}, {}),
    "lean": ({"checkpointed_layers": 9, "feed_forward_tile": 96, "offload_checkpoints": True}, {}),
    "full": ({"dtype": "bf16"}, {"method": "full", "label_smoothing": 0.1}),
    "stock": ({"path": "stock", "attention": "eager", "micro_batch_tokens": 400}, {}),
    "padded": ({**PADDED, "micro_batch_tokens": 400, "checkpointed_layers": 1}, {}),
    "fused attention": ({"attention": "cpu"}, {}),
    "frames": ({"cuda_graphs": True, "micro_batch_tokens": 200}, {"dropout": 0.1}),
    "onednn": ({"matmul": "onednn"}, {}),
    "in c": ({"attention": "c", "kernels": "c", "join_projections": True}, {"dropout": 0.1}),
    "joined": ({**BF16, "join_projections": True, "micro_batch_tokens": 200}, {}),
    "kernels": ({**BF16, **FUSED}, {}),
    "held": ({**FUSED, "quantize": "nf4", "checkpointed_layers": 9, "feed_forward_tile": 96}, {}),
    "fp16": ({"dtype": "fp16", "storage": "fp16"}, {}),
    "narrow storage": ({"storage": "bf16"}, {}),
    "nf4": ({"quantize": "nf4"}, {}),
    "int8": ({**BF16, "quantize": "int8"}, {}),
    "from disk": ({"streamed_layers": 3, "stream_from": "disk", "checkpointed_layers": 9}, {}),
    "nf4 from ram": ({"streamed_layers": 2, "quantize": "nf4"}, {}),
    "pure bf16": ({**BF16, "optimizer": "adafactor", "update_in_backward": True}, {"method": "full"}),
    "8-bit": ({"optimizer": "adamw8bit"}, {"method": "full"}),
    "dora": ({**BF16, "checkpointed_layers": 1, "join_projections": True}, {"dora": True, "lora_plus": 4}),
    "galore": ({}, {"method": "galore"}),
    "stock nf4": ({"path": "stock", "attention": "eager", "quantize": "nf4", "checkpointed_layers": 9}, {}),
    "stock autocast": (
        {"path": "stock", "attention": "sdpa", "dtype": "bf16", "autocast": True},
        {"method": "full"},
    ),
}
FOR_EVERY_FAMILY = ["plain", "dropout", "checkpointed", "lean", "full", "stock"]
FOR_T5 = ["plain", "dropout", "lean", "full", "frames", "in c", "kernels", "fp16", "from disk"]
MAIN_FAMILIES = ["flan-t5", "llama", "gpt2"]
PAIRS = [
    *(("llama", case) for case in CASES if case != "padded"),
    *(("flan-t5", case) if case in FOR_T5 else slow("flan-t5", case) for case in CASES if case != "padded"),
    *(("gpt2", case) if case in FOR_EVERY_FAMILY else slow("gpt2", case) for case in CASES),
    *(
        (family, case) if case == "lean" else slow(family, case)
        for family in FAST_FAMILIES
        for case in FOR_EVERY_FAMILY
        if family not in MAIN_FAMILIES
    ),
    *((family, "stock") for family in ("opt", "bart")),
    ("bloom", "padded"),
]


def sample_for(source, setup, objective="sft"):
    sizes = make_corpus(SHAPES, source.is_seq2seq).sizes
    sizes = forked(sizes) if objective == "dpo" else sizes
    return Workload(sizes, Schedule(len(sizes), 6, 2, 0), sizes[:2]).sample(setup)


def unpriced(traced):
    return {work.kind for _, work, _ in traced.micro_batch + traced.update if work.kind.startswith("unknown")}


def assert_no_drift(folder, setup, settings, new_token_ids=()):
    job, source = open_job(folder, **settings)
    sample = sample_for(source, setup, job.objective)
    real = record(make_step(folder, setup, new_token_ids=new_token_ids, **settings), sample)
    traced = trace(source, job, setup, sample, new_token_ids)
    assert traced.peak_bytes == pytest.approx(real.peak_bytes, rel=0.01)
    assert traced.peaks["update"] == pytest.approx(real.peaks["update"], rel=0.01)
    assert sum(traced.parts.values()) == traced.peak_bytes
    assert not unpriced(traced)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"objective": "dpo", "beta": 0.1, "preference_loss": "ipo"}),
        ("flan-t5", {"objective": "dpo", "beta": 0.1, "method": "full"}),
        ("llama", {"objective": "kto", "beta": 0.1}),
        ("llama", {"objective": "grpo", "beta": 0.1}),
    ],
)
def test_the_other_objectives_are_traced_as_they_run(tiny_model, family, settings):
    assert_no_drift(tiny_model(family), Setup(micro_batch_tokens=200, loss_chunk=16), settings)


@pytest.mark.parametrize(
    "changes", [{}, {**BF16, "quantize": "nf4", "checkpointed_layers": 9, **EXPERTS_STREAMED}]
)
@pytest.mark.parametrize("family", ["gpt-oss", slow("nemotron")])
def test_grouped_experts_take_the_same_memory_whatever_the_routing(tiny_model, monkeypatch, family, changes):
    monkeypatch.setattr(routing, "_GROUP_NUMBERS", 10_000)
    assert_no_drift(tiny_model(family), Setup(experts="grouped", **changes), {})


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_loop_over_experts_is_priced_for_the_worst_routing(tiny_model, method):
    streamed = EXPERTS_STREAMED if method == "lora" else {}
    folder, setup = tiny_model("gpt-oss"), Setup(checkpointed_layers=9, loss_chunk=8, **streamed)
    job, source = open_job(folder, method=method)
    sample = sample_for(source, setup)
    traced, step = trace(source, job, setup, sample), make_step(folder, setup, method=method)
    assert not unpriced(traced)
    assert record(step, sample).peak_bytes <= traced.peak_bytes
    for name, bias in step.network.model.named_parameters():
        if name.endswith("router.bias"):
            bias.data[:2] += 1000
    assert record(step, sample).peak_bytes == pytest.approx(traced.peak_bytes, rel=0.01)


@pytest.mark.parametrize(("family", "case"), PAIRS)
def test_the_traced_peak_is_the_real_one(tiny_model, family, case):
    pins, settings = CASES[case]
    assert_no_drift(tiny_model(family), Setup(**pins), settings)


@pytest.mark.parametrize("family", ["flan-t5", "mistral"])
def test_query_blocks_and_new_rows_do_not_drift(tiny_model, monkeypatch, family):
    monkeypatch.setattr(pattern, "BLOCK_SCORES", 1000)
    monkeypatch.setattr(pattern, "_LEAST_BLOCK_QUERIES", 32)
    assert_no_drift(tiny_model(family), Setup(), {}, new_token_ids=(5, 9))


@pytest.mark.parametrize(
    ("family", "kernel", "path"),
    [
        *((family, "efficient", "fast") for family in ("flan-t5", "llama", "mistral", "gpt2")),
        *((family, "flash", "fast") for family in ("llama", "mistral", "gpt2", "neox")),
        ("llama", "flash", "stock"),
        ("flan-t5", "efficient", "stock"),
    ],
)
def test_gpu_kernels_trace_without_a_gpu(tiny_model, family, kernel, path):
    job, source = open_job(tiny_model(family), dropout=0.1)
    setup = Setup(**BF16, attention=kernel, path=path, checkpointed_layers=1)
    if path == "fast":
        setup = setup.model_copy(update={"norm": "cuda", "join_projections": True, "shared_prefix": 4})
    traced = trace(source, job, setup, sample_for(source, setup))
    kinds = {work.kind for _, work, _ in traced.micro_batch}
    assert kernel in kinds
    assert path == "stock" or "batched matmul" not in kinds
    assert not unpriced(traced)


@pytest.mark.parametrize("family", ["flan-t5", "llama"])
def test_fused_work_and_a_shared_prefix_do_not_drift(tiny_model, monkeypatch, family):
    monkeypatch.setattr(fusing.COMPILER, "failure", "not tried")
    monkeypatch.setattr(kernels, "_KEY_BLOCK", 16)
    setup = Setup(compile=True, join_projections=True, attention="cpu", shared_prefix=5 * (family == "llama"))
    assert_no_drift(tiny_model(family), setup, {})


def test_the_tiled_loss_does_not_drift(tiny_model):
    assert_no_drift(
        tiny_model("llama"), Setup(path="stock", attention="math", stock_loss="unfused-tiles"), {}
    )
