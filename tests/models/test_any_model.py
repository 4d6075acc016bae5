"""Models of every kind are loaded and saved as transformers does it."""

import functools
import shutil

import pytest
import tiny_models
import torch
import transformers
from any_model import (
    assert_same_tensors,
    change_config,
    load,
    logits,
    merge,
    names_in_files,
    open_source,
    peft_adapter,
    reference,
    save_whole,
    tensors_of,
)
from safetensors.torch import load_file, save_file

from snugtune.models.targets import linear_layers, transformer_layers
from snugtune.models.weights.identity import identify, what_changed
from snugtune.spec.errors import InputError
from snugtune.spec.setup import Setup
from snugtune.spec.using import BaseIdentity

KINDS = {
    "gpt2": "transposed weights",
    "gpt_neox": "a renamed head",
    "qwen2_moe": "stacked experts beside a shared one",
    "hrm_text": "projections that are split on loading",
    "falcon_h1": "a state space",
    "gemma4_text": "saved buffers, and settings for each layer",
    "gemma3": "a vision tower, and older names",
    "qwen3_5": "a hybrid with a vision tower",
    "llava_next": "a parameter for images beside the text model",
    "bart": "three tied embeddings",
    "m2m_100": "sinusoids in a buffer",
    "t5gemma": "a config for each stack",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda kind: tiny_models.save_tiny(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def rewritten(saved, tmp_path):
    def rewrite(kind, change):
        folder = shutil.copytree(saved(kind), tmp_path / "rewritten")
        tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
        save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})
        return folder

    return rewrite


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4 * expected.abs().max().item())


@pytest.mark.parametrize("kind", [*KINDS, "marian"])
def test_every_tensor_is_that_of_from_pretrained(saved, kind):
    source, expected = open_source(saved(kind)), reference(saved(kind))
    model = load(source)
    assert type(model) is type(expected)
    assert_same_tensors(model, expected)
    assert_close(logits(model), logits(expected))
    narrow = load(source, Setup(dtype="bf16", storage="bf16"))
    assert_same_tensors(narrow, reference(saved(kind), torch.bfloat16))


@pytest.mark.parametrize("kind", KINDS)
def test_a_merged_model_and_a_full_save_are_the_published_model(saved, kind, tmp_path):
    source = open_source(saved(kind))
    adapted = peft_adapter(source, tmp_path / "adapter")
    merged = merge(source, tmp_path / "adapter", tmp_path / "merged")
    assert_close(logits(reference(merged)), logits(adapted))
    whole = save_whole(source, load(source), tmp_path / "whole")
    assert_same_tensors(reference(whole), reference(saved(kind)))
    assert names_in_files(merged) == names_in_files(whole) == names_in_files(saved(kind))


@pytest.mark.parametrize("kind", ["hrm_text", "gemma3", "marian"])
@pytest.mark.parametrize("stream_from", ["ram", "disk"])
def test_streamed_layers_give_the_same_logits(saved, kind, stream_from):
    model = load(open_source(saved(kind)), Setup(streamed_layers=3, stream_from=stream_from))
    assert_close(logits(model), logits(reference(saved(kind))))


@pytest.mark.parametrize("kind", ["hrm_text", "qwen3_5"])
def test_an_export_holds_the_quantized_values_that_were_run(saved, kind, tmp_path):
    source = open_source(saved(kind))
    quantized = logits(load(source, Setup(quantize="nf4")))
    assert_close(logits(reference(merge(source, None, tmp_path / "merged", "nf4"))), quantized)
    assert not torch.allclose(quantized, logits(reference(saved(kind))), atol=1e-2)


def test_joined_weights_lie_end_to_end(saved):
    names = [f"model.language_model.layers.0.self_attn.{each}_proj" for each in "qkv"]
    model = load(open_source(saved("gemma3")), joined=[names])
    q, k, v = (model.get_submodule(name).weight for name in names)
    assert (k.data_ptr(), v.data_ptr()) == (q.data_ptr() + q.nbytes, k.data_ptr() + k.nbytes)
    assert_same_tensors(model, reference(saved("gemma3")))


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", "llava_next"])
def test_only_the_text_tower_is_built(saved, kind):
    source = open_source(saved(kind))
    model = source.skeleton()
    assert all(name.startswith(("model.language_model.", "lm_head.")) for name in tensors_of(model))
    assert all(name.startswith("model.language_model.") for name in linear_layers(model))
    assert source.layer_count == source.text_config.num_hidden_layers


@pytest.mark.parametrize(("kind", "head"), [("gemma3_text", "lm_head.weight"), ("bart", "lm_head.weight")])
@pytest.mark.parametrize("is_same", [True, False])
def test_a_head_in_the_files_of_a_tied_model_counts_if_it_differs(rewritten, kind, head, is_same, tmp_path):
    def add_head(tensors):
        table = next(
            each for name, each in tensors.items() if name.endswith(("shared.weight", "tokens.weight"))
        )
        return tensors | {head: table.clone() if is_same else torch.randn_like(table)}

    folder = rewritten(kind, add_head)
    source, expected = open_source(folder), logits(reference(folder))
    model = load(source)
    assert (model.get_output_embeddings().weight is model.get_input_embeddings().weight) == is_same
    assert_close(logits(model), expected)
    assert_close(logits(reference(save_whole(source, model, tmp_path / "whole"))), expected)


def test_bart_loads_from_its_base_models_files_with_any_one_embedding(rewritten):
    def strip(tensors):
        tensors["model.decoder.embed_tokens.weight"] = tensors.pop("model.shared.weight")
        del tensors["final_logits_bias"]
        return {name.removeprefix("model."): each for name, each in tensors.items()}

    folder = rewritten("bart", strip)
    assert_same_tensors(load(open_source(folder)), reference(folder))


def test_a_saved_buffer_is_loaded(rewritten):
    folder = rewritten(
        "marian", lambda tensors: tensors | {"final_logits_bias": torch.randn(1, tiny_models.VOCAB)}
    )
    assert_same_tensors(load(open_source(folder)), reference(folder))


@pytest.mark.parametrize(
    ("kind", "lost", "named"),
    [
        (
            "qwen2_moe",
            "layers.1.mlp.experts.2.up_proj.weight",
            "layers.1.mlp.experts.gate_up_proj is missing",
        ),
        (
            "qwen2_moe",
            "layers.1.mlp.experts.2.down_proj.weight",
            "layers.1.mlp.experts.down_proj has the shape",
        ),
        ("gemma4_text", "layers.0.layer_scalar", "layers.0.layer_scalar is missing"),
    ],
)
def test_nothing_that_the_files_lack_is_made_up(rewritten, kind, lost, named):
    folder = rewritten(kind, lambda tensors: {k: each for k, each in tensors.items() if not k.endswith(lost)})
    with pytest.raises(InputError, match=named):
        load(open_source(folder))


@pytest.mark.parametrize("blocks", [(), (2, 4)])
def test_fp8_weights_can_be_widened(rewritten, blocks, tmp_path):
    name, expected = "language_model.model.layers.0.mlp.up_proj.weight", []

    def narrow(tensors):
        numbers, scales = tensors[name].to(torch.float8_e4m3fn), torch.rand(blocks) + 1
        spread = (
            torch.kron(scales, torch.ones(len(numbers) // 2, numbers.shape[1] // 4)) if blocks else scales
        )
        expected.append(numbers.float() * spread)
        return tensors | {name: numbers, f"{name}_scale_inv": scales}

    change_config(folder := rewritten("gemma3", narrow), quantization_config={"quant_method": "fp8"})
    source = open_source(folder)
    assert source.saved_quantization == "fp8"
    assert torch.equal(load(source).model.language_model.layers[0].mlp.up_proj.weight, expected[0])
    merged = load_file(merge(source, None, tmp_path / "merged") / "model.safetensors")
    assert torch.equal(merged[name], expected[0]) and f"{name}_scale_inv" not in merged


def test_a_multimodal_model_that_bitsandbytes_saved_is_exported_whole(saved, tmp_path):
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    auto = transformers.AutoModelForImageTextToText
    auto.from_pretrained(saved("gemma3"), quantization_config=settings).save_pretrained(tmp_path / "nf4")
    source = open_source(tmp_path / "nf4")
    merged = merge(source, None, tmp_path / "merged", "nf4")
    shutil.copy(f"{saved('gemma3')}/config.json", merged)
    assert_close(logits(reference(merged)), logits(load(source, Setup(quantize="nf4"))))


def test_configs_follow_the_rules_of_auto_config(saved, tmp_path):
    tiny_models.tiny_config("mistral").save_pretrained(tmp_path)
    change_config(tmp_path, layer_types=["sliding_attention", "full_attention"] * 2)
    assert type(open_source(tmp_path).config) is type(transformers.AutoConfig.from_pretrained(tmp_path))

    folder = shutil.copytree(saved("falcon_h1"), tmp_path / "falcon")
    for infinity in ({"__float__": "Infinity"}, float("inf")):
        change_config(folder, time_step_limit=[0.0, infinity])
        source = open_source(folder)
        assert source.config.time_step_limit[1] == float("inf")
        assert (
            what_changed(BaseIdentity.model_validate_json(identify(source).model_dump_json()), source) is None
        )


@pytest.mark.parametrize(
    ("kind", "period"),
    [
        ("llama", 1),
        ("t5", 1),
        ("bart", 1),
        ("gemma3", 6),
        ("gemma4", 6),
        ("qwen3_5", 4),
        ("jamba", 8),
        ("smollm3", 4),
    ],
)
def test_a_period_of_layers_has_every_kind(kind, period, tmp_path):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    source = open_source(tmp_path)
    assert source.layer_period == period
    assert source.with_depth(period).layer_count == period * len(source.layer_kinds)
    assert source.with_depth(period).layer_kinds == [each[:period] for each in source.layer_kinds]


def test_fewer_layers_than_a_period_keep_each_kind_with_its_settings(tmp_path):
    transformers.AutoConfig.for_model("gemma4").save_pretrained(tmp_path)
    source = open_source(tmp_path)
    whole, few = (
        list(transformer_layers(each.skeleton()).values()) for each in (source, source.with_depth(2))
    )
    assert [each.self_attn.head_dim for each in few] == [whole[i].self_attn.head_dim for i in (0, 5)]


def test_layers_are_found_where_transformers_marks_none(saved):
    assert list(transformer_layers(open_source(saved("ctrl")).skeleton())) == [
        f"transformer.h.{index}" for index in range(tiny_models.DEPTH)
    ]


def test_dropout_and_rope_scaling_reach_a_nested_config(saved):
    text = open_source(saved("gemma3"), dropout=0.25, rope_scaling=2).text_config
    assert text.attention_dropout == 0.25
    assert text.max_position_embeddings == 2 * open_source(saved("gemma3")).facts.max_positions
    kinds = {kind: each["rope_type"] for kind, each in text.rope_parameters.items()}
    assert kinds == {"full_attention": "linear", "sliding_attention": "default"}


def test_a_model_that_needs_images_is_refused(tmp_path):
    transformers.AutoConfig.for_model("blip-2").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="does not write text from text"):
        open_source(tmp_path).skeleton()
