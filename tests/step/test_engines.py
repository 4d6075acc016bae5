"""Every engine on two real gloo processes learns what one process learns, and reads the state that it saves."""

import functools
import json
import os
import subprocess
import sys

import engine_rank
import pytest
import torch
from feedback import labelled, pairs, save_rows
from tiny import save_tiny_model

from snugtune.step.engines.group import Group

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed needs Linux"),
    pytest.mark.xdist_group("engines"),
]

ZERO = {"engine": "deepspeed", "bucket_size": 3000}
BOTH = {"offload_optimizer": True, "offload_parameters": True}
ENGINES = {
    "ddp": {"engine": "ddp"},
    "fsdp": {"engine": "fsdp"},
    "fsdp-offload": {"engine": "fsdp", **BOTH},
    "zero2": {**ZERO, "zero_stage": 2},
    "zero2-offload": {**ZERO, "zero_stage": 2, "offload_optimizer": True},
    "zero3": {**ZERO, "zero_stage": 3},
    "zero3-offload": {**ZERO, "zero_stage": 3, **BOTH},
}
BF16 = {"dtype": "bf16", "storage": "bf16"}
STOCK = {"path": "stock", "attention": "eager"}
VARIANTS = {"plus": {"lora_plus": 8}, "dora": {"dora": True}}
# For each: the engine, the family, the method, and more of the setup.
CASES = {
    f"{engine}-{family}-{method}": (engine, family, method, {})
    for engine in ENGINES
    for family in ("flan-t5", "llama3")
    for method in ("lora", "full")
}
CASES |= {
    f"{engine}-nf4": (engine, "flan-t5", "lora", {"quantize": "nf4"}) for engine in ("ddp", "fsdp", "zero2")
}
CASES |= {f"{engine}-stock": (engine, "llama3", "lora", STOCK) for engine in ("ddp", "fsdp", "zero3")}
CASES |= {
    "zero3-experts-lora": ("zero3", "gpt-oss", "lora", {}),
    "fsdp-experts-nf4": ("fsdp", "qwen3-moe", "lora", {"quantize": "nf4", "experts": "grouped"}),
    "fsdp-experts": ("fsdp", "gpt-oss", "full", {}),
    "ddp-experts": ("ddp", "qwen3-moe", "lora", {}),
    "zero3-hybrid-full": ("zero3", "qwen3.5", "full", {}),
    "fsdp-bart-full": ("fsdp", "bart", "full", {}),
    "ddp-hybrid": ("ddp", "qwen3.5", "lora", {}),
    "zero3-bart": ("zero3", "bart", "full", {}),
    "fsdp-int8": ("fsdp", "gpt2", "lora", {"quantize": "int8", "storage": "bf16"}),
    "fsdp-bf16": ("fsdp", "t5", "full", BF16),
    "zero3-bf16": ("zero3", "gemma2", "lora", BF16),
    "zero2-bf16": ("zero2-offload", "t5", "full", BF16),
    "zero2-bf16-nf4": ("zero2", "llama3", "lora", {**BF16, "quantize": "nf4"}),
    "zero3-gpt2": ("zero3", "gpt2", "full", {"feed_forward_tile": 16}),
    "fsdp-plus": ("fsdp", "llama3", "lora", {}),
    "zero2-plus": ("zero2", "llama3", "lora", {}),
    "zero3-plus": ("zero3", "llama3", "lora", {}),
    "ddp-dora": ("ddp", "flan-t5", "lora", {}),
    "ddp-galore": ("ddp", "t5", "galore", {"optimizer": "adafactor"}),
}
FEEDBACK = {
    "ddp-dpo": ("ddp", "llama3", "lora", {}),
    "fsdp-kto": ("fsdp", "llama3", "full", {}),
    "zero3-dpo": ("zero3", "flan-t5", "full", {}),
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    # Two layers in all, since each exchange between processes takes far longer than its arithmetic.
    @functools.cache
    def tiny_model(family):
        depth = {"num_layers": 1} if "t5" in family else {"num_hidden_layers": 2}
        depth = {} if family in ("qwen3.5", "bart") else depth
        return save_tiny_model(family, tmp_path_factory.mktemp(family), **depth)

    common = {"processes": 2, "checkpointed_layers": 1, "loss_chunk": 64, "micro_batch_tokens": 48}
    rows, folder = {"dpo": pairs(7), "kto": labelled(7)}, tmp_path_factory.mktemp("feedback")
    return {
        name: {
            **({"data": save_rows(folder / f"{name}.jsonl", rows[name[-3:]])} if name in FEEDBACK else {}),
            "folder": tiny_model(family),
            "job": {"method": method, **VARIANTS.get(name.rpartition("-")[2], {})},
            "setup": common | ENGINES[engine] | more,
        }
        for name, (engine, family, method, more) in (CASES | FEEDBACK).items()
    }


@pytest.fixture(scope="module")
def results(cases, tmp_path_factory, request):
    chosen = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    folder = tmp_path_factory.mktemp("engines")
    (folder / "cases.json").write_text(json.dumps({name: cases[name] for name in chosen}))
    command, env = (
        [sys.executable, engine_rank.__file__],
        os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    ranks = [subprocess.Popen([*command, str(rank), folder], env=env) for rank in (0, 1)]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


def is_in_every_run(name):
    return name.endswith(("-lora", "-full")) or name in ("fsdp-nf4", "zero2-bf16-nf4")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if is_in_every_run(name) else pytest.mark.slow) for name in CASES]
)
def test_two_ranks_learn_as_one_process_does(cases, results, name):
    first, second = (json.loads((results / f"{name}.{rank}.json").read_text()) for rank in (0, 1))
    alone = engine_rank.build(cases[name], Group())
    setup = cases[name]["setup"]
    expected = engine_rank.learn(alone, engine_rank.STEPS[:2]) + engine_rank.learn(
        alone, engine_rank.STEPS[2:]
    )
    # Losses, gradient norms and held-out sums. bf16 rounds by how tokens are packed.
    tolerance = 0.05 if setup.get("dtype") == "bf16" else 1e-3
    assert first["figures"] == second["figures"] == pytest.approx(expected, rel=tolerance)
    is_sharded = setup["engine"] == "fsdp" or setup.get("zero_stage") == 3
    whole = sum(each.numel() for each in alone.network.parameters())
    assert first["held"] / whole == pytest.approx(0.5 if is_sharded else 1, abs=0.02)

    # One process can take over from any engine.
    heir = engine_rank.build(cases[name], Group())
    heir.restore(torch.load(results / f"{name}.pt").items())
    assert engine_rank.learn(heir, engine_rank.STEPS[2:]) == pytest.approx(expected[5:], rel=tolerance)


@pytest.mark.parametrize("name", FEEDBACK)
def test_two_ranks_learn_from_feedback_as_one_process_does(cases, results, name):
    first, second = (json.loads((results / f"{name}.{rank}.json").read_text()) for rank in (0, 1))
    expected = engine_rank.learn_from_feedback(cases[name], Group())
    assert first == second == pytest.approx(expected, rel=1e-3, abs=1e-5)
