"""Checkpoints that are published quantized: each is held as it is, and equals its own library's dequantization."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import bitsandbytes.functional as bnb
import peft
import pytest
import torch
import transformers
from any_model import change_config, logits
from safetensors.torch import load_file, save_file
from tiny import assert_same, loss_and_gradients, make_corpus, make_step, open_job
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import snugtune
from snugtune.models.assemble import assemble
from snugtune.ops.device import Device
from snugtune.ops.formats import Nf4
from snugtune.planner.trace.sizes import bytes_of
from snugtune.spec.errors import InputError
from snugtune.spec.setup import Setup

CORPUS = make_corpus([(9, 4), (3, 17), (14, 2)], False)
SKIPPED = "model.layers.1.self_attn"


def as_fp8(name, weight, block):
    if block is None:
        scales = weight.abs().max() / 448
        spread = scales
    else:
        scales = torch.rand(
            *weight.shape[:-2], *(-(-a // b) for a, b in zip(weight.shape[-2:], block, strict=True))
        )
        scales = (scales + 1) * weight.abs().max() / 448
        spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
    numbers = (weight / spread).to(torch.float8_e4m3fn)
    # transformers refuses blocks that do not divide a weight, although its kernels take them.
    is_even = block is None or not any(a % b for a, b in zip(weight.shape[-2:], block, strict=True))
    widened = (
        Fp8Dequantize(None)._dequantize_one(numbers, scales, torch.float32)
        if is_even
        else numbers.float() * spread
    )
    return {name: numbers, f"{name}_scale_inv": scales}, widened


def as_mxfp4(name, weight):
    count, inputs, outputs = weight.shape
    blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    widened = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, widened


def as_4bit(name, weight, codes, double, storage):
    numbers, state = bnb.quantize_4bit(
        weight, quant_type=codes, compress_statistics=double, quant_storage=storage
    )
    beside = {f"{name}.{key}": each.clone() for key, each in state.as_dict(packed=True).items()}
    # As one row, since bitsandbytes' AVX-512 kernel is wrong for rows that do not begin a block.
    state.shape = torch.Size([1, weight.numel()])
    return {name: numbers} | beside, bnb.dequantize_4bit(numbers, state).view(weight.shape)


def as_int8(name, weight):
    numbers, maxima, _ = bnb.int8_vectorwise_quant(weight.half())
    return {name: numbers, name.removesuffix("weight") + "SCB": maxima}, bnb.int8_vectorwise_dequant(
        numbers, maxima
    )


def fp8(family, block):
    settings = {"quant_method": "fp8", "weight_block_size": block, "modules_to_not_convert": [SKIPPED]}
    return SimpleNamespace(
        family=family, kind="fp8", settings=settings, make=lambda *both: as_fp8(*both, block)
    )


def four_bit(family, codes, double, storage=torch.uint8):
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "llm_int8_skip_modules": [SKIPPED]}
    settings |= {"bnb_4bit_quant_type": codes, "bnb_4bit_use_double_quant": double}
    return SimpleNamespace(
        family=family,
        kind=codes,
        settings=settings,
        make=lambda *both: as_4bit(*both, codes, double, storage),
    )


_INT8 = {"quant_method": "bitsandbytes", "load_in_8bit": True, "llm_int8_skip_modules": [SKIPPED]}
CASES = {
    "fp8 with one scale": fp8("llama", None),
    "fp8 in blocks, expert by expert": fp8("qwen3-moe", [16, 16]),
    "fp8 in uneven blocks": fp8("qwen3-moe", [24, 24]),
    "fp8 in turned stacks": fp8("gpt-oss", [16, 32]),
    "mxfp4": SimpleNamespace(
        family="gpt-oss", kind="mxfp4", settings={"quant_method": "mxfp4"}, make=as_mxfp4
    ),
    "nf4 stored as bf16": four_bit("llama", "nf4", True, torch.bfloat16),
    "nf4, expert by expert": four_bit("qwen3-moe", "nf4", True),
    "fp4": four_bit("llama", "fp4", False),
    "int8": SimpleNamespace(family="qwen3-moe", kind="int8", settings=_INT8, make=as_int8),
}


def publish(case, base, folder):
    """Gives the quantized model, and one with the library's dequantization of it."""
    torch.manual_seed(0)
    quantized, widened = {}, {}
    for name, tensor in load_file(Path(base, "model.safetensors")).items():
        is_due = name.endswith("_proj") or (name.endswith("_proj.weight") and case.kind != "mxfp4")
        parts, widened[name] = (
            case.make(name, tensor) if is_due and SKIPPED not in name else ({name: tensor}, tensor)
        )
        quantized |= parts
    folders = [shutil.copytree(base, folder / name) for name in ("quantized", "widened")]
    for each, tensors in zip(folders, (quantized, widened), strict=True):
        save_file(
            {name: t.contiguous() for name, t in tensors.items()},
            each / "model.safetensors",
            {"format": "pt"},
        )
    change_config(folders[0], quantization_config=case.settings, transformers_version="4.57.0")
    return map(str, folders)


@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_its_dequantization_does_in_the_memory_that_was_planned(tiny_model, tmp_path, name):
    case = CASES[name]
    quantized, widened = publish(case, tiny_model(case.family), tmp_path)
    plain = make_step(widened)
    expected, has_experts = loss_and_gradients(plain, CORPUS), case.family != "llama"
    setup = Setup(quantize=case.kind, experts="grouped" if has_experts else "loop")
    step = make_step(quantized, setup)
    assert_same(loss_and_gradients(step, CORPUS), expected, 1e-5)
    streamed = Setup(quantize=case.kind, streamed_layers=3, stream_from="disk")
    assert_same(loss_and_gradients(make_step(quantized, streamed), CORPUS), expected, 1e-5)

    def packed(network):
        return [name for name, each in network.model.named_modules() if getattr(each, "packed", None)]

    job, source = open_job(quantized)
    planned = assemble(source, job, setup, Device("meta"), None)
    assert packed(step.network) == packed(planned)
    assert not any(SKIPPED in each for each in packed(planned))
    assert bytes_of(step.network.parameters()) < 0.8 * bytes_of(plain.network.parameters())


@pytest.mark.parametrize("name", ["mxfp4", "fp8 in blocks, expert by expert"])
def test_a_run_keeps_the_format_and_its_export_is_the_merged_model(tiny_model, tmp_path, pairs_file, name):
    case, run = CASES[name], tmp_path / "run"
    quantized, widened = publish(case, tiny_model(case.family), tmp_path)
    result = snugtune.train(quantized, pairs_file, out=run, max_steps=2, lr=0.02, quantize="none", answers=1)
    assert result.plan.setup.quantize == case.kind
    snugtune.export(run, out=tmp_path / "export")
    assert "quantization_config" not in json.loads((tmp_path / "export/config.json").read_text())
    assert (
        load_file(tmp_path / "export/model.safetensors").keys()
        == load_file(f"{widened}/model.safetensors").keys()
    )
    base, exported = (
        transformers.AutoModelForCausalLM.from_pretrained(each) for each in (widened, tmp_path / "export")
    )
    before = logits(base)
    expected = logits(peft.PeftModel.from_pretrained(base, run / "model"))
    assert (expected - before).abs().max() > 0.05
    torch.testing.assert_close(logits(exported), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "ending"), [("int8", ".SCB"), ("mxfp4", "_scales"), ("fp8 with one scale", "_inv")]
)
def test_missing_scales_are_refused(tiny_model, tmp_path, name, ending):
    quantized, _ = publish(CASES[name], tiny_model(CASES[name].family), tmp_path)
    tensors = load_file(file := f"{quantized}/model.safetensors")
    scales = tensors.pop(key := next(each for each in tensors if each.endswith(ending)))
    save_file(tensors | ({key: scales[:-1].clone()} if name == "mxfp4" else {}), f"{file}.new")
    shutil.move(f"{file}.new", file)
    with pytest.raises(InputError, match="not quantized as its config says"):
        make_step(quantized, Setup(quantize=CASES[name].kind))


def test_a_plan_sees_that_bitsandbytes_left_stacks_in_16_bits(tiny_model, tmp_path):
    for family, is_packed in (("gpt-oss", False), ("qwen3-moe", True)):
        case = four_bit(family, "nf4", True)
        case.make = lambda name, weight, make=case.make: (
            make(name, weight) if weight.dim() == 2 else ({name: weight}, weight)
        )
        quantized, _ = publish(case, tiny_model(family), tmp_path / family)
        assert open_job(quantized)[1].has_packed_experts == is_packed
        Path(quantized, "model.safetensors").unlink()
        assert open_job(quantized)[1].has_packed_experts == is_packed


@pytest.mark.parametrize("shape", [(64, 32), (5, 7), (96, 96)])
def test_nf4_rounds_no_more_than_its_codes_lie_apart_at_any_width(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.rand(shape[0], 1)
    widened = Nf4(double=False).decode(Nf4(double=False).encode(weight, Device("cpu")), shape, torch.float32)
    blocks = zip(weight.flatten().split(64), widened.flatten().split(64), strict=True)
    assert all((ours - own).abs().max() <= 0.153 * own.abs().max() for own, ours in blocks)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_other_formats_are_refused_with_the_way_out(tiny_model, tmp_path, method):
    change_config(
        folder := shutil.copytree(tiny_model("llama"), tmp_path / "model"),
        quantization_config={"quant_method": method},
    )
    with pytest.raises(InputError, match=method) as caught:
        snugtune.plan(folder, gpu="T4", max_length=64)
    assert "--quantize nf4" in caught.value.fix
