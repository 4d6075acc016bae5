"""What the probe makes of a model that it has never seen. Whatever it decides, the loss is transformers' own."""

import functools
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import PADDED, make_corpus, make_step, open_job, save_tiny_model, slow
from tiny_models import save_tiny, tiny_config
from torch.nn import functional
from transformers.models.llama import modeling_llama

import snugtune
from snugtune.data.packing import Batch
from snugtune.models.checking import check_backbone
from snugtune.models.passes.feed_forward import FeedForward
from snugtune.models.probe import probing
from snugtune.models.stock import own_logits
from snugtune.ops.device import Device
from snugtune.spec.errors import SnugtuneError
from snugtune.spec.setup import Setup

CORPUS = make_corpus([(9, 4), (3, 40), (14, 2)], False)
BATCH = Batch.of(CORPUS, [0, 1, 2])


def traits_if_right(folder):
    """Each token's loss, on the best path that the probe allows, is compared with untouched transformers'."""
    traits = probing.traits_of(open_job(folder, method="full")[1])
    setup = Setup(path=traits.path, attention="math" if traits.needs else "eager")
    network = make_step(folder, setup, method="full").network
    check_backbone(network, CORPUS)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        logits = own_logits(stock, BATCH, Device("cpu"))
        expected = functional.cross_entropy(logits, torch.tensor(BATCH.labels), reduction="none")
        torch.testing.assert_close(network.eval().token_losses(BATCH), expected, rtol=1e-4, atol=1e-4)
    return traits


def with_config(family, folder, **changes):
    path = Path(save_tiny_model(family, folder), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
        ("llama", {"is_causal": False}),
        ("llama", {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.5}),
        ("gemma3", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 0.5}),
        ("gemma3", {"use_bidirectional_attention": True}),
        (
            "gemma3",
            {
                "rope_parameters": {
                    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                    "sliding_attention": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e2},
                }
            },
        ),
    ],
)
def test_a_config_means_what_transformers_takes_it_to(tmp_path, family, changes):
    assert traits_if_right(with_config(family, tmp_path, **changes)).path == "fast"


def test_a_tied_config_beside_a_head_of_its_own(tmp_path):
    folder = with_config("llama", tmp_path, tie_word_embeddings=True)
    assert "lm_head.weight" in load_file(tmp_path / "model.safetensors")
    traits_if_right(folder)


@pytest.fixture
def changed_llama(monkeypatch, tmp_path):
    """As a model that came out last week would be: Llama, with one module's result changed."""
    monkeypatch.setattr(probing, "_known", {})

    def change(kind, function):
        own = kind.forward
        changed = functools.wraps(own)(lambda self, *a, **k: function(own(self, *a, **k), *a, **k))
        monkeypatch.setattr(kind, "forward", changed)
        return save_tiny_model("llama", tmp_path)

    return change


def test_an_unknown_mixer_gets_padded_batches_and_the_other_passes(changed_llama):
    traits = traits_if_right(changed_llama(modeling_llama.LlamaMLP, lambda y, _: y + 1e-3 * y.cumsum(1)))
    assert (traits.path, traits.layout) == ("padded", "padded") and "into the next" in traits.why_not_fast
    assert traits.needs and "model.norm" in traits.formulas


def test_a_mixer_that_sees_padding_gets_one_example_at_a_time(changed_llama):
    traits = traits_if_right(changed_llama(modeling_llama.LlamaMLP, lambda y, _: y + y.mean(1, keepdim=True)))
    assert (traits.path, traits.layout, traits.is_causal) == ("padded", "single", False)


def test_a_position_along_the_row_is_seen_although_no_short_example_shows_it(changed_llama):
    def scaled_later(y, _):
        return y * (1 + torch.arange(y.shape[1], device=y.device) // 40)[:, None]

    traits = traits_if_right(changed_llama(modeling_llama.LlamaRMSNorm, scaled_later))
    assert traits.path == "padded" and "number the positions" in traits.why_not_fast


@pytest.mark.parametrize(
    "change",
    [lambda y, _: y.clamp(-50, 50), lambda y, _: functional.dropout(y, 0.1, torch.is_grad_enabled()) * 1.001],
)
def test_a_module_that_is_almost_a_known_formula_keeps_its_own_forward(changed_llama, change):
    traits = traits_if_right(changed_llama(modeling_llama.LlamaMLP, change))
    assert traits.path == "fast" and not any(
        isinstance(each, FeedForward) for each in traits.formulas.values()
    )


def test_unusual_logits_are_taken_whole_from_the_model(changed_llama):
    def bent(output, **_):
        output.logits = output.logits.sinh().clamp(-3, 3)
        return output

    traits = traits_if_right(changed_llama(modeling_llama.LlamaForCausalLM, bent))
    assert traits.head is None and traits.path == "padded" and "loss" in traits.skipped


def test_an_operation_with_no_cost_rule_is_named(changed_llama):
    folder = changed_llama(modeling_llama.LlamaMLP, lambda y, _: y.logcumsumexp(2))
    (finding,) = [
        each
        for each in snugtune.plan(folder, max_length=32, seed=7, rank=5).findings
        if "unpriced" in each.code
    ]
    assert "logcumsumexp" in finding.message


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_check_on_loading_finds_a_slight_leak_in_any_dtype(tiny_model, dtype):
    network = make_step(tiny_model("llama"), Setup(dtype=dtype, storage=dtype)).network
    check_backbone(network, CORPUS)
    network.layers()[0].mlp.register_forward_hook(lambda _module, _inputs, y: y + 0.02 * y.cumsum(1))
    with pytest.raises(SnugtuneError, match="beside another example"):
        check_backbone(network, CORPUS)


@pytest.mark.parametrize("family", ["llama", slow("gemma3"), slow("qwen3.5")])
def test_a_run_whose_activations_pass_fp16_ends_as_it_does_in_fp32(tmp_path, pairs_file, family):
    folder = save_tiny_model(family, tmp_path / "model")
    weights = load_file(path := tmp_path / "model" / "model.safetensors")
    factors = {"down_proj": 3e4, "up_proj": 100}
    save_file(
        {name: each * factors.get(name.split(".")[-2], 1) for name, each in weights.items()},
        path,
        {"format": "pt"},
    )
    half, exact = (
        snugtune.train(
            folder, pairs_file, out=tmp_path / dtype, max_steps=3, answers=1, lr=1e-5, set={"dtype": dtype}
        )
        for dtype in ("fp16", "fp32")
    )
    assert half.losses == pytest.approx(exact.losses, rel=5e-3)
    assert half.eval.tuned.loss == pytest.approx(exact.eval.tuned.loss, rel=5e-3)
    # Gemma is known by its scaled embedding. The others are found out on loading.
    assert ("fp16-overflowed" in [each.code for each in half.findings]) == (family != "gemma3")


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "bart"])
@pytest.mark.parametrize(("dtype", "storage"), [("bf16", "fp32"), ("fp16", "fp32"), ("fp32", "bf16")])
def test_the_check_on_loading_passes_where_weights_are_stored_in_another_dtype(
    tiny_model, family, dtype, storage
):
    corpus = make_corpus([(9, 4), (3, 40), (14, 2)], family == "bart")
    check_backbone(
        make_step(tiny_model(family), Setup(dtype=dtype, storage=storage), method="full").network, corpus
    )


def test_a_weight_that_the_model_multiplies_by_itself_is_cast_too(tmp_path):
    network = make_step(save_tiny("mamba", tmp_path), Setup(attention="eager", storage="bf16")).network
    check_backbone(network, CORPUS)


def test_rwkv_keeps_its_weights_out_of_training(tmp_path):
    folder = save_tiny("rwkv", tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rescale_every": 2}))
    network = make_step(folder, Setup(**PADDED), method="full").network
    with torch.no_grad():
        network.eval()(BATCH)
    name = "rwkv.blocks.3.attention.output.weight"
    assert torch.equal(network.model.get_parameter(name), load_file(tmp_path / "model.safetensors")[name])


def test_a_model_that_rebuilds_itself_for_short_inputs_is_left_alone(tmp_path):
    traits = probing.traits_of(open_job(save_tiny("bigbird_pegasus", tmp_path))[1])
    assert traits.path == "stock" and "rebuilds" in traits.why_not_fast


def test_a_multimodal_config_may_give_its_dtype_only_for_its_text(tmp_path):
    settings = tiny_config("qwen3_5").to_dict() | {"dtype": None}
    settings["text_config"]["dtype"] = "bfloat16"
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert open_job(str(tmp_path))[1].saved_dtype == "bf16"


def test_a_deep_model_that_ignores_its_positions_is_not_given_them(tmp_path):
    """Twelve of BART's layers all but forget where a token was."""
    transformers.BartConfig(vocab_size=320).save_pretrained(tmp_path)
    traits = probing.traits_of(open_job(str(tmp_path))[1])
    assert (traits.path, traits.layout) == ("fast", "regrouped")
