"""Whole commands on a card, against the same on the CPU."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny import auto_class, save_tiny_model, slow

import snugtune
from snugtune.machine.detect import why_no_compiler
from snugtune.planner.cost.calibrate import _measure_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.every_card]

# The most that a loss may differ from the CPU's in fp32, as a share. Four steps lower it by about 5%.
ROUNDING = {"fp32": 2e-4, "fp16": 2e-3, "bf16": 6e-3}
WAYS = {
    "lora": ("llama", {}),
    "t5": ("flan-t5", {}),
    "nf4": ("llama", {"quantize": "nf4"}),
    "int8": ("flan-t5", {"quantize": "int8"}),
    "adamw8bit": ("llama", {"method": "full", "optimizer": "adamw8bit"}),
    "streamed": ("llama", {"set": {"streamed_layers": 3, "stream_from": "ram"}}),
    "from-disk": ("flan-t5", {"set": {"streamed_layers": 3, "stream_from": "disk"}}),
    "compiled": ("llama", {"set": {"compile": True}}),
    "bf16-adapters": ("llama", {"set": {"adapter_storage": "bf16"}}),
    "stock": ("opt", {"set": {"path": "stock"}}),
    "encoder-decoder": ("bart", {}),
    "hybrid": ("qwen3.5", {"set": {"mixer": "plain"}}),
}
USUAL = ("lora", "t5", "nf4", "int8", "streamed")


class PowerCutError(Exception):
    pass


def codes_of(result):
    return [each.code for each in result.findings]


@pytest.mark.parametrize("way", [way if way in USUAL else slow(way) for way in WAYS])
def test_every_command_gives_what_the_cpu_gives(train, no_card, tiny_model, pairs_file, tmp_path, way):
    family, options = WAYS[way]
    if way == "compiled" and (reason := why_no_compiler(snugtune.hardware())):
        pytest.skip(reason)
    if way in ("nf4", "int8", "adamw8bit"):
        pytest.importorskip("bitsandbytes")

    def cut_power(event):
        if event.kind == "step" and event.step == 3:
            raise PowerCutError

    run = tmp_path / "card"
    with pytest.raises(PowerCutError):
        train(tiny_model(family), out=run, save_every=2, on_event=cut_power, **options)
    result = snugtune.train(run, resume=True)
    setup, rounding = result.plan.setup, ROUNDING[result.plan.setup.dtype]
    assert result.plan.hardware.kind == "cuda" and setup.path == ("stock" if way == "stock" else "fast")
    assert options.get("set", {}).items() <= dict(setup).items() and "compile-failed" not in codes_of(result)
    few = tmp_path / "few.jsonl"
    few.write_text('{"prompt": "Count from 70.", "completion": "70 71"}\n')
    scores = snugtune.evaluate(run, few, max_new_tokens=4)
    answer = snugtune.generate(run, "Count from 70.", max_new_tokens=4)
    snugtune.export(run, out=tmp_path / "merged")

    with no_card():
        on_cpu = train(tiny_model(family), **options | {"set": {"dtype": "fp32"}})
        # A run that skipped a step to lower its loss scale has learned less than the CPU's.
        cpu_scores = snugtune.evaluate(run if result.skipped_steps else on_cpu.out, few, max_new_tokens=4)
        cpu_answer = snugtune.generate(run, "Count from 70.", max_new_tokens=4)
    assert on_cpu.plan.hardware.kind == "cpu"
    assert result.losses == pytest.approx(on_cpu.losses, rel=rounding)
    assert scores.tuned.loss == pytest.approx(cpu_scores.tuned.loss, rel=rounding)
    assert scores.base.loss - scores.tuned.loss > 3 * rounding * scores.base.loss
    # In 16 bits, a random model's near ties may fall either way.
    assert answer.text == cpu_answer.text or setup.dtype != "fp32"
    assert stock_loss(tmp_path / "merged") == pytest.approx(scores.tuned.loss, rel=rounding)


def stock_loss(folder):
    config, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.AutoConfig, transformers.AutoTokenizer)
    )
    model = auto_class(config).from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    (shown,) = snugtune.inspect_data(
        folder, [{"prompt": "Count from 70.", "completion": "70 71"}], eval=False, show=1
    ).shown
    context, trained = (
        tokenizer.encode(text, add_special_tokens=False) for text in (shown.context, shown.trained)
    )
    ids, labels = (
        (context, trained)
        if config.is_encoder_decoder
        else (context + trained, [-100] * len(context) + trained)
    )
    return model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()


def test_a_run_that_the_allocator_refuses_goes_on_leaner_and_learns_the_same(train, tmp_path):
    model = save_tiny_model("llama", tmp_path / "wide", intermediate_size=4096, num_hidden_layers=2)
    rows = [{"text": f"{number} " * 60} for number in range(10, 40)]
    taken = []

    def take_memory(event):
        if event.kind == "step" and not taken:
            torch.cuda.empty_cache()
            cap = torch.cuda.get_per_process_memory_fraction() * torch.cuda.mem_get_info()[1]
            taken.append(
                torch.empty(
                    int(cap) - torch.cuda.memory_reserved() - 60 * 2**20, dtype=torch.uint8, device="cuda"
                )
            )
        if event.finding and event.finding.code == "out-of-memory":
            taken[0] = None

    options = {"memory": "1.5GiB", "max_steps": 3, "batch_size": 10}
    plain, starved = train(model, rows, **options), train(model, rows, on_event=take_memory, **options)
    assert "out-of-memory" in codes_of(starved) and "out-of-memory" not in codes_of(plain)
    assert starved.plan.peak_tensor_bytes < plain.plan.peak_tensor_bytes
    assert starved.losses == pytest.approx(plain.losses, rel=ROUNDING[plain.plan.setup.dtype])
    assert all(
        each.isfinite().all() for each in load_file(f"{starved.out}/model/adapter_model.safetensors").values()
    )


def test_a_card_is_probed_only_in_the_dtypes_that_it_has():
    hardware = snugtune.hardware()
    assert ("bf16" in _measure_gpu(hardware).matmul_flops) == (hardware.capability >= 8)
