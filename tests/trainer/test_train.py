"""Whole runs, checked from the files that they leave, with stock libraries."""

import json
import math
import time
from pathlib import Path

import pandas
import peft
import psutil
import pytest
import torch
import transformers
import yaml
from tiny import auto_class, make_corpus, make_step, slow

import snugtune
from snugtune.data.packing import Batch
from snugtune.data.prepare import prepare
from snugtune.data.schedule import Schedule
from snugtune.models.source import ModelSource
from snugtune.models.stock import own_logits
from snugtune.ops.device import Device
from snugtune.planner.workload import Workload
from snugtune.spec.request import Request
from snugtune.spec.setup import Setup
from snugtune.step import recipe
from snugtune.trainer import progress

QUICK = {"max_steps": 6, "batch_size": 6, "lr": 0.01, "set": {"dtype": "fp32"}}


def reloaded(run):
    folder = Path(run) / "model"
    if not (folder / "adapter_config.json").exists():
        return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    scaled = folder / "base_config.json"
    config = transformers.AutoConfig.from_pretrained(scaled if scaled.exists() else base)
    return peft.PeftModel.from_pretrained(
        auto_class(config).from_pretrained(base, config=config, dtype=torch.float32), folder
    )


def stock_loss(model, run):
    job = Request.of(Path(run) / "job.yaml", {}).job
    corpus = prepare(job, ModelSource.open(job).facts).held_out
    batch = Batch.of(corpus, range(len(corpus)))
    with torch.no_grad():
        logits = own_logits(model.eval(), batch, Device("cpu"))
    return torch.nn.functional.cross_entropy(logits, torch.tensor(batch.labels)).item()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in ("flan-t5", "llama3", "gpt2", "bloom")),
        *(slow(family, {}) for family in ("t5", "neox", "bart", "opt", "qwen3.5")),
        *((family, {"method": "full"}) for family in ("flan-t5", "llama3")),
        *(slow(family, {"method": "full"}) for family in ("t5", "gpt2", "opt")),
        ("llama", {"method": "galore", "rank": 8, "freeze_embeddings": True}),
        ("llama", {"rope_scaling": 4, "targets": "q_proj,v_proj", "lora_dropout": 0.1}),
        slow("llama", {"rope_scaling": 4, "method": "full"}),
    ],
)
def test_stock_libraries_load_the_result_and_give_the_runs_own_loss(
    tiny_model, pairs_file, tmp_path, family, settings
):
    result = snugtune.train(tiny_model(family), pairs_file, out=tmp_path / "run", **QUICK, **settings)
    assert result.eval.tuned.loss < result.eval.base.loss
    assert stock_loss(reloaded(result.out), result.out) == pytest.approx(result.eval.tuned.loss, rel=1e-4)
    assert ("padded-path" in [finding.code for finding in result.findings]) == (family == "bloom")


@pytest.mark.parametrize("model", ["google/flan-t5-small", "google-t5/t5-small"])
@pytest.mark.slow
def test_a_real_t5_learns_to_write_what_its_tokenizer_lost(tmp_path, model):
    rows = [{"prompt": f"Put {n} below {n + 7}.", "completion": f"{{{n} < {n + 7}}}"} for n in range(60)]
    result = snugtune.train(
        model, rows, out=tmp_path / "run", **QUICK | {"max_steps": 40, "lr": 3e-3, "batch_size": 4}
    )
    assert all("<" in sample.tuned and "<" not in sample.base for sample in result.eval.samples)
    tuned = reloaded(result.out)
    assert stock_loss(tuned, result.out) == pytest.approx(result.eval.tuned.loss, abs=1e-3)
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "merged")
    assert stock_loss(merged, result.out) == pytest.approx(result.eval.tuned.loss, abs=1e-3)
    tokenizer, sample = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "run" / "model"),
        result.eval.samples[0],
    )
    output = merged.generate(**tokenizer(sample.prompt, return_tensors="pt"), max_new_tokens=6)
    assert sample.tuned.startswith(tokenizer.decode(output[0], skip_special_tokens=True))


def test_the_command_writes_a_run_whose_job_file_reproduces_it(command, tiny_model, pairs_file, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    flags = "--epochs", 1, "--batch-size", 16, "--lora-dropout", 0.1, "--no-eval", "--json"
    code, output, progress_lines = command("train", tiny_model("flan-t5"), pairs_file, "--out", first, *flags)
    summary = json.loads(output)
    assert code == 0 and "step 3/3" in progress_lines and "\x1b" not in progress_lines
    assert (summary["steps"], len(summary["losses"]), summary["eval"]) == (3, 3, None)
    assert (
        summary["tokens"]
        == summary["plan"]["tokens"]
        == snugtune.inspect_data(tiny_model("flan-t5"), pairs_file).tokens
    )
    assert json.loads((first / "summary.json").read_text()) == summary
    assert json.loads((first / "plan.json").read_text()) == summary["plan"]
    events = [json.loads(line) for line in (first / "events.jsonl").read_text().splitlines()]
    assert [event["loss"] for event in events if event["kind"] == "step"] == summary["losses"]
    assert yaml.safe_load((first / "job.yaml").read_text())["format_version"] == 2

    assert (
        json.loads(command("train", first / "job.yaml", "--out", second, "--json")[1])["losses"]
        == summary["losses"]
    )
    other = json.loads(
        command("train", first / "job.yaml", "--out", tmp_path / "third", "--seed", 1, "--json")[1]
    )
    assert other["losses"] != summary["losses"]


def test_rows_in_memory_are_kept_with_the_run(tiny_model, pairs_file, tmp_path):
    frame = pandas.read_json(pairs_file, lines=True, dtype=str)
    state = torch.get_rng_state()
    result = snugtune.train(tiny_model("llama"), frame, out=tmp_path / "first", **QUICK)
    assert snugtune.train(tmp_path / "first" / "job.yaml", out=tmp_path / "second").losses == result.losses
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_with_dropout_off_a_lean_setup_gives_the_same_losses(tiny_model, pairs_file, tmp_path):
    lean = {
        "micro_batch_tokens": 1,
        "checkpointed_layers": 4,
        "loss_chunk": 2,
        "streamed_layers": 3,
        "dtype": "fp32",
    }
    results = [
        snugtune.train(
            tiny_model("flan-t5"), pairs_file, out=tmp_path / name, dropout=0, **QUICK | {"set": pins}
        )
        for name, pins in (
            ("loose", QUICK["set"]),
            ("tight", lean),
            ("stock", {"path": "stock", "dtype": "fp32"}),
        )
    ]
    assert results[1].losses == pytest.approx(results[0].losses, rel=1e-4)
    assert results[2].losses == pytest.approx(results[0].losses, rel=1e-4)


@pytest.mark.parametrize(
    "settings", [{"quantize": "nf4"}, {"set": {"dtype": "bf16"}}, {"set": {"storage": "bf16"}}]
)
def test_lossy_runs_learn_and_answer(tiny_model, pairs_file, tmp_path, settings):
    result = snugtune.train(tiny_model("flan-t5"), pairs_file, out=tmp_path / "run", **QUICK | settings)
    assert result.eval.tuned.loss < result.eval.base.loss
    assert result.eval.samples


def test_steps_that_overflow_fp16_are_skipped_counted_and_shown(
    tiny_model, pairs_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(recipe, "FIRST_LOSS_SCALE", 2.0**24)
    result = snugtune.train(
        tiny_model("llama"),
        pairs_file,
        out=tmp_path / "run",
        **QUICK | {"set": {"dtype": "fp16"}, "max_steps": 12},
    )
    assert 0 < result.skipped_steps < 8
    assert "skipped-steps" in [finding.code for finding in result.findings]
    assert all(map(math.isfinite, result.losses)) and result.eval.tuned.loss < result.eval.base.loss


def test_progress_moves_inside_a_step(tiny_model, pairs_file, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_REPORTS", 0)
    events = []
    result = snugtune.train(
        tiny_model("llama"), pairs_file, out=tmp_path / "run", max_steps=1, on_event=events.append
    )
    inside = [event.tokens for event in events if event.kind == "progress"]
    assert (
        len(inside) == 6
        and inside == sorted(set(inside))
        and inside[-1] == pytest.approx(result.tokens, abs=1)
    )


@pytest.mark.parametrize(
    ("method", "pins"),
    [
        ("lora", {}),
        ("galore", {"optimizer": "adamw8bit"}),
        ("full", {"storage": "bf16", "optimizer": "adafactor", "update_in_backward": True}),
    ],
)
def test_the_rehearsal_holds_optimizer_state_at_the_longest_row_and_changes_nothing(tiny_model, method, pins):
    setup = Setup(micro_batch_tokens=999 if method == "full" else 20, **pins)
    step, seen = make_step(tiny_model("llama"), setup, method=method, weight_decay=0.1), []
    before = [each.clone() for each in step.network.parameters()]
    step.network.register_forward_pre_hook(
        lambda _, inputs: seen.append((inputs[0].lengths.max(), len(step.optimizer.states)))
    )
    sizes = make_corpus([(4, 4)] * 30 + [(50, 40)], False).sizes
    sample = Workload(sizes, Schedule(31, 4, 8, 0)).sample(setup)
    step.rehearse(map(Batch.of_sizes, sample.worst), sample.accumulates)
    assert seen == [(90, len(step.optimizer.parameters))]
    assert all(map(torch.equal, before, step.network.parameters()))
    assert not step.optimizer.states and all(each.grad is None for each in step.optimizer.parameters)


def test_a_model_that_cannot_be_traced_is_not_guessed_at_but_trains(
    tiny_model, pairs_file, tmp_path, monkeypatch
):
    # As a mixture of experts does, this one decides what to do from a tensor's value.
    monkeypatch.setitem(
        transformers.activations.ACT2FN,
        "relu",
        type("Reads", (torch.nn.Module,), {"forward": lambda _, x: x.relu() if x.sum() else x}),
    )
    with pytest.raises(snugtune.SnugtuneError, match="cannot be traced"):
        snugtune.plan(tiny_model("opt"), rank=3)
    result = snugtune.train(tiny_model("opt"), pairs_file, out=tmp_path / "run", rank=3, **QUICK)
    assert result.plan.peak_bytes is None and "untraceable" in [finding.code for finding in result.findings]
    assert result.eval.tuned.loss < result.eval.base.loss


@pytest.mark.slow
def test_each_call_reports_its_own_peak(tiny_model, pairs_file, tmp_path):
    def spike(size):
        held = b"1" * size
        time.sleep(0.1)
        del held

    def spike_once(event):
        if event.kind == "step" and event.step == 1:
            spike(300 * 2**20)

    # Another's peak, far above anything that follows.
    spike(2**30)
    options = {"max_steps": 2, "answers": 1}
    higher = snugtune.train(
        tiny_model("llama"), pairs_file, out=tmp_path / "a", on_event=spike_once, **options
    )
    results = [
        snugtune.train(tiny_model("llama"), pairs_file, out=tmp_path / "b", **options),
        snugtune.evaluate(tmp_path / "b", answers=0),
        snugtune.generate(tmp_path / "b", "Count", max_new_tokens=2),
        snugtune.export(tmp_path / "b", out=tmp_path / "merged"),
    ]
    now = psutil.Process().memory_info().rss
    assert higher.peak_bytes - now == pytest.approx(300 * 2**20, abs=120 * 2**20)
    assert [each.peak_bytes for each in results] == pytest.approx([now] * 4, abs=120 * 2**20)
