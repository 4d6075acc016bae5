"""A mixture of experts through the commands: its targets, its plan, and adapters from and for PEFT."""

import json

import peft
import pytest
import torch
import transformers
from any_model import logits, open_source
from safetensors.torch import load_file

import snugtune
from snugtune.doctor.pricing.examination import anatomy_of
from snugtune.doctor.targets import reach
from snugtune.models.targets import resolve_targets
from snugtune.spec.errors import InputError

EXPERTS = ("experts.gate_up_proj", "experts.down_proj")
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


@pytest.mark.parametrize(
    ("family", "given", "meant"),
    [
        ("qwen3-moe", None, (*ATTENTION, *EXPERTS)),
        ("qwen3-moe", ("q_proj", "gate_proj", "up_proj", "down_proj"), ("q_proj", *EXPERTS)),
        ("qwen3-moe", ("gate",), ("gate.weight",)),
        ("gpt-oss", ("all-linear", "router"), (*ATTENTION, *EXPERTS, "router.weight")),
        ("gemma4-moe", ("experts", "router"), (*EXPERTS, "router.proj")),
        # As in the job file of a run that adapted only the shared expert.
        ("nemotron", ("up_proj", "down_proj"), ("up_proj", "down_proj")),
    ],
)
def test_targets_are_resolved_once_and_for_all(tiny_model, family, given, meant):
    skeleton = open_source(tiny_model(family)).skeleton()
    assert resolve_targets(skeleton, given) == resolve_targets(skeleton, meant) == meant


def test_the_doctor_takes_an_experts_layers_for_their_stacks_as_peft_does(tiny_model):
    given = ("q_proj", "gate_proj", "up_proj", "down_proj")
    for family, stacks in (("qwen3-moe", EXPERTS), ("gpt-oss", ())):
        source = open_source(tiny_model(family))
        model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=list(given)), source.skeleton())
        assert any(".experts" in name and "lora_" in name for name in model.state_dict()) == bool(stacks)
        assert reach(given, anatomy_of(source)).targets == ("q_proj", *stacks)


def test_the_plan_says_what_trains(tiny_model):
    def plan(**options):
        found = snugtune.plan(tiny_model("qwen3-moe"), gpu="RTX4090", max_length=64, **options)
        return " ".join(found.reasons), [each.code for each in found.findings]

    reasons, codes = plan()
    assert (
        "adapted at rank 8" in reasons and "routers are frozen" in reasons and "frozen-experts" not in codes
    )
    reasons, codes = plan(targets="q_proj,router")
    assert "balancing loss at a weight of 0.1" in reasons and "frozen-experts" in codes
    with pytest.raises(InputError, match="no experts are adapted"):
        plan(targets="q_proj", expert_rank=2)


@pytest.mark.parametrize("family", ["qwen3-moe", "gpt-oss"])
def test_an_adapter_from_peft_is_exported_and_trained_further(tiny_model, tmp_path, pairs_file, family):
    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(tiny_model(family))

    router = "gate.weight" if family == "qwen3-moe" else "router.weight"
    settings = {
        "target_parameters": ["gate_up_proj", "mlp.experts.down_proj", router],
        "init_lora_weights": False,
    }
    settings |= {"rank_pattern": {"gate_up_proj": 5}, "alpha_pattern": {"down_proj": 1}}
    torch.manual_seed(0)
    model = peft.get_peft_model(
        base(), peft.LoraConfig(r=3, lora_alpha=2, target_modules=["q_proj"], **settings)
    )
    model.save_pretrained(tmp_path / "adapter")
    expected = logits(model.eval())
    assert (expected - logits(base())).abs().max() > 0.1

    snugtune.export(tmp_path / "adapter", out=tmp_path / "export")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(logits(exported), expected, atol=1e-4, rtol=1e-4)
    snugtune.train(str(tmp_path / "adapter"), pairs_file, out=tmp_path / "run", max_steps=1, lr=0, eval=False)
    again = peft.PeftModel.from_pretrained(base(), tmp_path / "run/model")
    torch.testing.assert_close(logits(again), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "full", "optimizer": "adafactor"},
        pytest.param({"method": "galore", "rank": 4}, marks=pytest.mark.slow),
    ],
)
def test_every_weight_trains_and_is_saved_as_published(tiny_model, tmp_path, pairs_file, options):
    folder = tiny_model("qwen3-moe")
    result = snugtune.train(
        folder, pairs_file, out=tmp_path / "run", max_steps=6, lr=0.01, eval=False, **options
    )
    assert result.losses[-1] < result.losses[0] - 0.5
    before, after = (load_file(f"{each}/model.safetensors") for each in (folder, tmp_path / "run/model"))
    assert before.keys() == after.keys()
    for name in ("model.layers.1.mlp.experts.3.up_proj.weight", "model.layers.1.mlp.gate.weight"):
        assert not torch.equal(before[name], after[name])


def test_experts_stream_from_a_quantized_copy_with_the_same_losses(tiny_model, tmp_path, pairs_file):
    def train(name, **pins):
        options = {"max_steps": 2, "quantize": "nf4", "lora_dropout": 0.1, "eval": False, "set": pins}
        return snugtune.train(tiny_model("nemotron"), pairs_file, out=tmp_path / name, **options)

    resident, streamed = train("resident"), train("streamed", streamed_layers=3)
    assert streamed.losses == pytest.approx(resident.losses, rel=1e-5)
    assert streamed.plan.spill_bytes > 0 == resident.plan.spill_bytes
    # PEFT would refuse to load it with any.
    assert json.loads((tmp_path / "streamed/model/adapter_config.json").read_text())["lora_dropout"] == 0
