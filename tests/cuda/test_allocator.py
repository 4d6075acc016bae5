"""The plan against torch's own allocator, on models too large for their values to matter."""

import gc

import hollow
import pytest
import torch
import transformers
from counted_steps import emulated_counts

import snugtune
from snugtune.machine.allocator import CUDA_CONTEXT
from snugtune.machine.detect import why_no_compiler
from snugtune.ops import fusing

pytestmark = [pytest.mark.gpu, pytest.mark.shapes]

GIB = 2**30
CONFIGS = {
    "llama": transformers.LlamaConfig(
        hidden_size=1024,
        intermediate_size=4096,
        num_hidden_layers=8,
        num_attention_heads=16,
        num_key_value_heads=4,
    ),
    "t5": transformers.T5Config(
        d_model=1024,
        d_ff=2816,
        num_layers=4,
        num_heads=16,
        feed_forward_proj="gated-gelu",
        decoder_start_token_id=0,
    ),
}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"memory": "1.6GiB"}),
        ("t5", {"memory": "1.6GiB"}),
        ("llama", {"memory": "2GiB", "quantize": "nf4", "set": {"compile": True}}),
        ("t5", {"memory": "3.5GiB", "method": "full"}),
    ],
)
def test_the_prediction_and_the_cap_hold(train, tmp_path, family, options):
    if "quantize" in options:
        pytest.importorskip("bitsandbytes")
    if "set" in options and (reason := why_no_compiler(snugtune.hardware())):
        pytest.skip(reason)
    CONFIGS[family].save_pretrained(tmp_path / "config")
    model = hollow.write_model(tmp_path / "config", tmp_path / "model")
    rows = hollow.pairs(64, (50, 400), (10, 100))
    gc.collect()
    result = train(model, rows, batch_size=16, **options)
    plan, codes = result.plan, {each.code for each in result.findings}
    assert result.peak_bytes <= plan.hardware.memory_bytes and not codes & {"out-of-memory", "compile-failed"}
    assert torch.cuda.max_memory_allocated() == pytest.approx(plan.peak_tensor_bytes, rel=0.02)
    assert result.peak_bytes == torch.cuda.max_memory_reserved() + CUDA_CONTEXT
    assert fusing.COMPILER.failure is None
    assert "kernel-failed" not in codes


@pytest.mark.parametrize("family", ["t5", pytest.param("llama", marks=pytest.mark.slow)])
def test_the_graphs_pool_is_in_the_plan_and_a_step_launches_little(train, tmp_path, family):
    def count(event):
        counts.extend([emulated_counts()] if event.kind == "step" else [])

    CONFIGS[family].save_pretrained(tmp_path / "config")
    model, counts = hollow.write_model(tmp_path / "config", tmp_path / "model"), []
    rows = hollow.pairs(64, (50, 200), (10, 60))
    gc.collect()
    result = train(model, rows, batch_size=16, set={"cuda_graphs": True}, on_event=count)
    assert not {each.code for each in result.findings} & {"out-of-memory", "graphs-failed"}
    assert torch.cuda.max_memory_allocated() == pytest.approx(result.plan.peak_tensor_bytes, rel=0.02)
    assert result.peak_bytes <= result.plan.peak_bytes
    # A real card counts nothing.
    if counts[0]:
        assert counts[-1]["launches"] - counts[-2]["launches"] < 40
        assert counts[-1]["graph_launches"] > counts[-2]["graph_launches"]
