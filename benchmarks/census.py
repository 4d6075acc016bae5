"""Every causal and encoder-decoder type in the installed transformers, tiny and random, through all of snugtune.

python benchmarks/census.py [TYPE ...] [--processes 2]

The reference is always untouched transformers with PEFT, on one example at a time.
"""

import argparse
import concurrent.futures
import functools
import json
import multiprocessing
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
from tiny_models import CAUSAL, SEQ2SEQ, auto_class, byte_tokenizer, tiny_model
from torch.nn import functional

import snugtune
from snugtune.data.packing import Batch
from snugtune.inference.generation.generate import Batching, Generator
from snugtune.inference.serving.placing import PlacedLoader, Placement
from snugtune.models.adapter import starting_source
from snugtune.models.assemble import assemble
from snugtune.models.experts import expert_stacks
from snugtune.models.hub import quiet_libraries
from snugtune.models.passes.linear import movable_layers
from snugtune.models.probe.probing import traits_of
from snugtune.models.source import ModelSource
from snugtune.ops.device import Device
from snugtune.ops.formats import bitsandbytes
from snugtune.spec.job import Job
from snugtune.spec.request import Request
from snugtune.spec.setup import Setup
from snugtune.spec.using import Decoding

CHECKS = ("parity", "plan", "nf4", "export", "generation")
# Tokens in all, the prompt's and the trained ones. The longest passes every tiny window, and a mixer's chunk.
_SIZES = np.array([[13, 9, 4], [80, 10, 70], [3, 2, 1], [31, 17, 14]])
_TOLERANCE, _ANSWER_TOKENS = 1e-3, 6


class Subject:
    """One type. Each check raises if it fails."""

    def __init__(self, model_type: str, folder: Path) -> None:
        self.base, self.run, self.exported = (str(folder / name) for name in ("base", "run", "export"))
        model, self.data = tiny_model(model_type), folder / "data.jsonl"
        self.is_seq2seq, self.kind = model.config.is_encoder_decoder, auto_class(model.config)
        model.save_pretrained(self.base)
        byte_tokenizer(self.is_seq2seq).save_pretrained(self.base)
        rows = ({"prompt": f"Count {n}:", "completion": " 1 2 3" * (1 + n % 3)} for n in range(8))
        self.data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        empty, random = Batch.of_sizes(_SIZES * [1, self.is_seq2seq, 1]), np.random.default_rng(0)
        tokens, source = (random.integers(3, 256, len(each)) for each in (empty.tokens, empty.source))
        self.batch = Batch(tokens, empty.lengths, empty.trained_at, source, empty.source_lengths)
        # A model that cannot run by itself says nothing about us.
        self.logits(model)

    @functools.cached_property
    def traits(self) -> Any:
        return traits_of(ModelSource.open(Job(model=self.base)))

    def train(self) -> None:
        snugtune.train(
            self.base,
            self.data,
            out=self.run,
            tokenizer=self.base,
            quantize="nf4",
            rank=4,
            lr=0.01,
            max_steps=2,
            batch_size=4,
            dropout=0,
            eval=False,
        )

    def parity(self) -> None:
        """Of the loss and of every adapter's gradient. Experts also go in groups, streamed and all checkpointed."""
        self.compare(self.ours("none"))
        if (source := ModelSource.open(Job(model=self.base))).experts:
            layers = source.layer_count * (self.traits.path != "stock")
            streamed = {"streamed_layers": layers, "stream_from": "disk", "stream_experts_only": True}
            self.compare(self.ours("none", experts="grouped", checkpointed_layers=layers, **streamed))

    def compare(self, network: Any) -> None:
        model = self.reference(is_quantized=False)
        ours = network(self.batch)
        theirs = functional.cross_entropy(
            self.logits(model), torch.tensor(self.batch.labels), reduction="sum"
        )
        (ours + theirs).backward()
        require_close(ours, theirs, "the loss")
        pairs = [
            (each.grad, getattr(model.get_submodule(name), f"lora_{side}").default.weight.grad)
            for name, both in network.adapters().items()
            for side, each in zip("AB", both, strict=True)
        ]
        largest = max(each.norm() for _, each in pairs if each is not None)
        for found, expected in pairs:
            found, expected = (torch.zeros(1) if each is None else each for each in (found, expected))
            require_close(found, expected, "a gradient", 1e-2 * largest)

    def plan(self) -> None:
        plan = snugtune.plan(
            self.base, gpu="RTX4090", max_length=64, max_target_length=16 if self.is_seq2seq else None
        )
        assert plan.fits and plan.peak_bytes and plan.setup.path == self.traits.path, "there is no plan"
        for finding in plan.findings:
            assert finding.code != "unpriced-operations", finding.message

    @torch.no_grad()
    def nf4(self) -> None:
        network = self.ours("nf4").eval()
        expected = self.logits(self.reference(is_quantized=True))
        require_close(network.head.logits(network.backbone(self.batch)), expected, "the logits")

    @torch.no_grad()
    def export(self) -> None:
        snugtune.export(self.run, out=self.exported)
        model, report = self.kind.from_pretrained(
            self.exported, output_loading_info=True, attn_implementation="eager"
        )
        reference = self.reference(is_quantized=True)
        assert type(model) is type(reference) and not any(report.values()), f"it loads with {report}"
        require_close(self.logits(model), self.logits(reference), "the logits")

    @torch.no_grad()
    def generation(self) -> None:
        network, model = self.ours("nf4", streams=True), self.reference(is_quantized=True)
        prompts = [self.batch.tokens[:length] for length in (9, 4)]
        facts, devices = ModelSource.open(Job(model=self.base)).facts, [Device("cpu")] * len(network.layers())
        generator = Generator(network, devices, Batching(8, 10**4), facts, (1,))
        found = {
            n: each
            for batch in generator.answers(prompts, Decoding(max_new_tokens=_ANSWER_TOKENS))
            for n, each in batch.items()
        }
        for number, prompt in enumerate(prompts):
            # For a few types, transformers' answers with a cache are not those without one.
            answers = (self.answer(model, prompt, use_cache) for use_cache in (False, True))
            assert found[number] in answers, "the answers differ"

    def answer(self, model: Any, prompt: Any, use_cache: bool) -> list[int]:
        ids = torch.tensor(prompt)[None]
        options = {"do_sample": False, "num_beams": 1, "eos_token_id": 1, "forced_eos_token_id": None}
        options |= {"max_new_tokens": _ANSWER_TOKENS, "use_cache": use_cache}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return output[0, 1 if self.is_seq2seq else len(prompt) :].tolist()

    def ours(self, quantize: Any, streams: bool = False, **changes: Any) -> Any:
        job = Request.of(Path(self.run, "job.yaml"), {}).job.model_copy(
            update={"adapter": f"{self.run}/model"}
        )
        source, traits = starting_source(job), self.traits
        is_ours = traits.path != "stock"
        setup = Setup(
            path=traits.path,
            attention="math" if traits.needs and is_ours else "eager",
            quantize=quantize,
            join_projections=is_ours and quantize == "none",
            checkpointed_layers=int(is_ours),
        ).model_copy(update=changes)
        device, checkpoint, loader = Device("cpu"), source.checkpoint(), None
        if streams and is_ours:
            loader = PlacedLoader(
                source, setup, [device], checkpoint, Placement(2, (source.layer_count - 2,))
            )
        return assemble(source, job, setup, device, checkpoint, loader=loader).eval()

    def reference(self, is_quantized: bool) -> Any:
        model = self.kind.from_pretrained(self.base, attn_implementation="eager")
        layers = movable_layers(model, self.traits, self.traits.path == "stock") if is_quantized else []
        assert any(layers) or not is_quantized, "nothing is quantized"
        for module in (model.get_submodule(name) for names in layers for name in names):
            weight = module.weight.data
            rounded = in_nf4(weight) if hasattr(module, "in_features") else in_nf4(weight.t()).t()
            module.weight = torch.nn.Parameter(rounded)
        for name, stack in expert_stacks(model).items() if is_quantized else ():
            is_turned = model.get_submodule(name.rpartition(".")[0]).is_transposed
            for matrix in stack.data.mT if is_turned else stack.data:
                matrix.copy_(in_nf4(matrix))
        return (
            peft.PeftModel.from_pretrained(model, f"{self.run}/model", is_trainable=True)
            .eval()
            .get_base_model()
        )

    def logits(self, model: Any) -> torch.Tensor:
        found = []
        for each in self.batch.each_alone():
            tokens = torch.tensor(each.tokens)[None]
            inputs = (
                {"input_ids": torch.tensor(each.source)[None], "labels": tokens}
                if self.is_seq2seq
                else {"input_ids": tokens}
            )
            found.append(model(**inputs, use_cache=False).logits[0, each.trained_at - (not self.is_seq2seq)])
        return torch.cat(found)


def in_nf4(weight: torch.Tensor) -> torch.Tensor:
    """As one row, since bitsandbytes' AVX-512 kernel is wrong for rows that do not begin a block."""
    bnb = bitsandbytes("The census")
    parts = bnb.quantize_4bit(weight.reshape(1, -1), quant_type="nf4", compress_statistics=True)
    return bnb.dequantize_4bit(*parts).view(weight.shape)


class WrongError(AssertionError):
    """snugtune ran without a complaint, and gave another result than the reference."""


def require_close(found: torch.Tensor, expected: torch.Tensor, what: str, least: Any = 0) -> None:
    error = (found - expected).norm() / max(expected.norm(), least)
    if not error <= _TOLERANCE:
        raise WrongError(f"{what} is off by {error:.2g}")


def examine(model_type: str) -> dict[str, str]:
    """Its path with the reason, and for each check nothing or why it failed."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, quiet_libraries():
        subjects: list[Subject] = []
        if failure := _failure(lambda: subjects.append(Subject(model_type, Path(folder)))):
            return {"type": model_type, "path": "not built", "reason": failure}
        (subject,) = subjects
        if failure := _failure(lambda: subject.traits):
            return {"type": model_type, "path": "refused", "reason": failure} | dict.fromkeys(
                CHECKS, "refused"
            )
        row = {"type": model_type, "path": subject.traits.path, "reason": subject.traits.why_not_fast}
        failure = _failure(subject.train)
        return row | {name: failure or _failure(getattr(subject, name)) for name in CHECKS}


def _failure(action: Callable[[], object]) -> str:
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted({*CAUSAL, *SEQ2SEQ}))
    parser.add_argument("--processes", type=int, default=2)
    options, rows = parser.parse_args(), []
    print("| Type | Path | " + " | ".join(CHECKS) + " | Why not fast |\n" + "|---" * (len(CHECKS) + 3) + "|")
    with concurrent.futures.ProcessPoolExecutor(
        options.processes, multiprocessing.get_context("spawn")
    ) as pool:
        for row in pool.map(examine, options.types):
            cells = [row.get(name, "-") or "ok" for name in CHECKS]
            print("| " + " | ".join([row["type"], row["path"], *cells, row["reason"]]) + " |", flush=True)
            rows += [row] if CHECKS[0] in row else []
    passed = [row for row in rows if not any(row[name] for name in CHECKS)]
    wrong = [row["type"] for row in rows if any(row[name].startswith(WrongError.__name__) for name in CHECKS)]
    print(f"\n{len(rows)} types were built. {len(passed)} pass every check, ", end="")
    print(
        f"{sum(row['path'] == 'fast' for row in passed)} of them packed. Silently wrong: {', '.join(wrong) or 'none'}."
    )


if __name__ == "__main__":
    main()
