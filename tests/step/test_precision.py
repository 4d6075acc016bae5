"""16-bit and quantized weights against their references."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import assert_same, auto_class, loss_and_gradients, make_corpus, make_step, save_tiny_model

from snugtune.data.packing import Batch
from snugtune.inference.evaluation.losses import example_losses
from snugtune.models.stock import own_logits
from snugtune.ops.device import Device
from snugtune.spec.errors import InputError
from snugtune.spec.setup import Setup

SHAPES = [(9, 4), (3, 17), (14, 2)]
FP16 = Setup(dtype="fp16", storage="fp16")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def scaled_t5(folder, factors):
    save_tiny_model("flan-t5", folder)
    weights = load_file(folder / "model.safetensors")
    scaled = {name: each * factors.get(name.split(".")[-2], 1) for name, each in weights.items()}
    save_file(scaled, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("factors", [{"wo": 3e4, "wi_1": 30}, {"wi_0": 500, "wi_1": 500}, {"o": 5e4, "v": 8}])
def test_a_t5_that_overflows_stock_fp16_is_finite_and_close_to_fp32(tmp_path, factors, method, device):
    folder, corpus = scaled_t5(tmp_path, factors), make_corpus(SHAPES, True)
    stock, largest = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval(), []
    stock.encoder.block[0].register_forward_hook(lambda *call: largest.append(call[2][0].abs().max()))
    own_logits(stock, Batch.of(corpus, [0, 1, 2]), Device("cpu"))
    assert largest[0] > torch.finfo(torch.float16).max

    step = make_step(folder, FP16 if method == "lora" else Setup(dtype="fp16"), device, method=method)
    assert {each.dtype for each in step.optimizer.parameters} == {torch.float32}
    loss, gradients = loss_and_gradients(step, corpus, loss_scale=1024)
    exact_loss, exact = loss_and_gradients(make_step(folder, method=method), corpus)
    assert loss == pytest.approx(exact_loss, rel=2e-3)
    ours, theirs = (torch.cat([each[name].flatten() for name in exact]) for each in (gradients, exact))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.slow
def test_flan_t5_base_in_fp16_is_within_2_percent_of_fp32():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-base")
    prompt, answer = tokenizer(["Translate to German: The house is small.", "Das Haus ist klein."])[
        "input_ids"
    ]
    corpus = make_corpus([(len(prompt), len(answer))], True)
    corpus.tokens[:] = prompt + answer
    half, exact = (
        example_losses(make_step("google/flan-t5-base", setup).network.eval(), corpus).sum()
        for setup in (FP16, Setup())
    )
    assert half == pytest.approx(exact, rel=0.02)


def test_a_weight_beyond_fp16_is_refused(tmp_path):
    with pytest.raises(InputError, match="weight holds numbers beyond fp16"):
        make_step(scaled_t5(tmp_path, {"wo": 1e7}), FP16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["flan-t5", "llama", "gemma2", "gpt2", "bart", "qwen3.5"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 0.15), ("fp16", 0.02)])
def test_16_bit_steps_are_close_to_fp32(tiny_model, family, dtype, tolerance, device):
    corpus = make_corpus(SHAPES, family in ("flan-t5", "bart"))
    narrow = loss_and_gradients(
        make_step(tiny_model(family), Setup(dtype=dtype, storage=dtype), device), corpus, 256
    )
    exact = loss_and_gradients(make_step(tiny_model(family)), corpus)
    assert narrow[0] == pytest.approx(exact[0], rel=tolerance / 20)
    assert_same(narrow, exact, tolerance)


@pytest.mark.parametrize("family", ["flan-t5", "gemma", "neox"])
def test_16_bit_storage_of_a_16_bit_model_is_exact(tiny_model, tmp_path, family):
    config = transformers.AutoConfig.from_pretrained(tiny_model(family))
    auto_class(config).from_pretrained(tiny_model(family)).to(torch.bfloat16).save_pretrained(tmp_path)
    corpus = make_corpus(SHAPES, family == "flan-t5")
    narrow, wide = (make_step(str(tmp_path), Setup(storage=storage)) for storage in ("bf16", "fp32"))
    assert narrow.network.head.output.weight.dtype == torch.bfloat16
    assert_same(loss_and_gradients(narrow, corpus), loss_and_gradients(wide, corpus))


def stock_quantized(folder, **settings):
    config = transformers.AutoConfig.from_pretrained(folder)
    quantization = transformers.BitsAndBytesConfig(llm_int8_skip_modules=["lm_head"], **settings)
    return auto_class(config).from_pretrained(
        folder, quantization_config=quantization, device_map="cpu", dtype=torch.float32
    )


def nf4_settings(double=True):
    return {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": double}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_nf4_matches_bitsandbytes_with_peft(tmp_path, family, device):
    folder, corpus = save_tiny_model(family, tmp_path, hidden_size=64), make_corpus(SHAPES, False)
    step = make_step(folder, Setup(quantize="nf4", checkpointed_layers=1), device)
    model = stock_quantized(folder, **nf4_settings())
    peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")).train()
    named = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        if hasattr(module, "lora_A"):
            for side, value in zip("AB", step.network.adapters()[name], strict=True):
                named[f"{name}.{side}"] = getattr(module, f"lora_{side}").default.weight
                named[f"{name}.{side}"].data = value.data.cpu()
    batch = Batch.of(corpus, [0, 1, 2])
    loss = torch.nn.functional.cross_entropy(
        own_logits(model, batch, Device("cpu")), torch.tensor(batch.labels)
    )
    loss.backward()
    expected = loss.item(), {name: each.grad for name, each in named.items()}
    assert_same(loss_and_gradients(step, corpus), expected, tolerance=1e-4 if device == "cpu" else 1e-2)


@pytest.mark.parametrize(
    ("quantize", "settings"),
    [("nf4", nf4_settings()), ("nf4", nf4_settings(False)), ("int8", {"load_in_8bit": True})],
)
def test_a_checkpoint_that_is_already_quantized_loads(tmp_path, quantize, settings):
    folder, corpus = save_tiny_model("llama", tmp_path / "plain", hidden_size=64), make_corpus(SHAPES, False)
    stock_quantized(folder, **settings).save_pretrained(tmp_path / "small")
    loaded, made = (
        loss_and_gradients(make_step(each, Setup(quantize=quantize)), corpus)
        for each in (str(tmp_path / "small"), folder)
    )
    # Without double quantization the scales are a little nearer than ours.
    assert_same(loaded, made, tolerance=1e-4 if settings.get("bnb_4bit_use_double_quant", True) else 0.05)


@pytest.mark.parametrize(("quantize", "tolerance"), [("nf4", 0.12), ("int8", 0.01)])
def test_every_linear_layer_of_a_t5_is_quantized_and_the_rest_stays_in_16_bits(
    tiny_model, quantize, tolerance
):
    model = make_step(
        tiny_model("flan-t5"), Setup(quantize=quantize, dtype="bf16", storage="bf16")
    ).network.model
    rest = [
        each for name, each in model.named_parameters() if not each.requires_grad and ".packed." not in name
    ]
    assert {each.dtype for each in rest} == {torch.bfloat16}
    name = "encoder.block.0.layer.1.DenseReluDense.wo"
    wo, exact = (
        model.get_submodule(name),
        load_file(f"{tiny_model('flan-t5')}/model.safetensors")[f"{name}.weight"],
    )
    assert wo.plain_weight is None
    assert 0 < (wo.weight_OI() - exact).norm() < tolerance * exact.norm()


def test_streaming_quantized_layers_changes_nothing(tiny_model):
    corpus = make_corpus(SHAPES, True)
    steps = (make_step(tiny_model("ul2"), Setup(quantize="nf4", streamed_layers=count)) for count in (0, 4))
    assert_same(*(loss_and_gradients(step, corpus) for step in steps), tolerance=1e-6)


def test_a_models_own_forward_keeps_large_attention_scores_in_fp32(tmp_path):
    """Qwen2's keys have large biases. With its scores in bf16, the check on loading would blame the fast path."""
    folder, ids = save_tiny_model("qwen2", tmp_path, rope_theta=1e6), torch.arange(3, 9)[None]
    weights = load_file(tmp_path / "model.safetensors")
    for name, each in weights.items():
        if name.split(".")[-2] in ("q_proj", "k_proj"):
            # In each head, the pair that rotates least adds a like amount to every score.
            each.unflatten(0, (-1, 8))[:, 3::4] = 64 * name.endswith("bias")
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    exact, narrow = (
        make_step(str(folder), Setup(dtype=dtype, storage=dtype), method="full").network.eval()
        for dtype in ("fp32", "bf16")
    )
    with exact.backbone.own_forward(), narrow.backbone.own_forward():
        error = (narrow.model(ids).logits - exact.model(ids).logits).norm()
        narrow.model.config._attn_implementation = "eager"
        assert error < 0.2 * (narrow.model(ids).logits - exact.model(ids).logits).norm()
