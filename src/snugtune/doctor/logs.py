"""Failures that show in an error log, and what each means."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from snugtune.doctor.describing.names import GONE
from snugtune.doctor.rules import fixes
from snugtune.doctor.script import finding
from snugtune.doctor.values import Passage
from snugtune.spec.diagnosis import ScriptFinding
from snugtune.spec.findings import Severity

_QUOTED = 160
_LESS_MEMORY = (
    "Lower per_device_train_batch_size and raise gradient_accumulation_steps, turn on checkpointing, "
    "shorten the inputs, or load the model in 4 bits."
)
_RESERVED = re.compile(r"([\d.]{1,8}) GiB is reserved by PyTorch but unallocated")


class Failure(NamedTuple):
    code: str
    # In lower case. Each choice starts with plain text, which keeps the search of a large log quick.
    patterns: tuple[str, ...]
    cause: str
    fix: str
    severity: Severity = "error"


FAILURES = (
    Failure(
        "out-of-memory",
        ("cuda out of memory", "cuda error: out of memory", "cublas_status_alloc_failed", "outofmemoryerror"),
        "The card ran out of memory.",
        _LESS_MEMORY,
    ),
    Failure(
        "out-of-memory",
        ("no executable batch size found",),
        "auto_find_batch_size lowered the batch to zero: even one example does not fit the card.",
        "A smaller batch cannot help. Turn on checkpointing, shorten the inputs, or load the model in 4 bits.",
    ),
    Failure(
        "out-of-memory",
        ("some modules are dispatched on the cpu or the disk",),
        "The weights do not fit the card even when quantized, or another program holds its memory.",
        "Free the card, use 4 bits in place of 8, or choose a smaller model.",
    ),
    Failure(
        "device-map-with-data-parallel",
        (
            "must have its parameters and buffers on device",
            "can't train a model that has been loaded (?:with `device_map|in 8-bit[^\n]{0,40}(?:multiple|different))",
            "device_ids and output_device arguments only work with single-device",
            "zero-3 is not compatible with[^\n]{0,60}device_map",
        ),
        "The model's layers were spread over the cards, and then it was to be copied to each card as well.",
        fixes.COPIES_OR_SPLIT,
    ),
    Failure(
        "device-map-with-data-parallel",
        (
            r"at least two devices, cuda:\d+ and cuda:\d",
            r"is on cuda:\d+, different from other tensors on cuda:",
        ),
        "Tensors on two cards met in one operation, as they do when a model that is spread over cards is wrapped.",
        fixes.COPIES_OR_SPLIT,
    ),
    Failure(
        "wrong-device",
        (r"at least two devices, (?:cpu and|cuda:\d+ and cpu)", "is on cpu, different from other tensors on"),
        'A batch, or a layer that device_map="auto" had no room for, stayed on the CPU.',
        "Move each batch with .to(model.device), and check that model.hf_device_map names no cpu or disk.",
    ),
    Failure(
        "nan-outputs",
        ("probability tensor contains either",),
        "The model's scores were NaN or infinite when it sampled. Its activations overflowed fp16, "
        "which 8-bit layers also compute in, or training diverged.",
        "Load it in bf16 or fp32 and without 8 bits. If that does not help, train with a lower learning rate.",
    ),
    Failure(
        "nan-outputs",
        (
            r"loss['\"]?[:=] ?['\"]?nan\b",
            r"loss': '?0(?:\.0+)?'?, 'grad_norm': '?nan",
            "loss scale already at minimum",
        ),
        "The loss or the gradients became NaN: fp16 overflowed, or the learning rate is too high.",
        "Train in bf16 or fp32, or lower the learning rate.",
    ),
    Failure(
        "fp16-weights",
        ("attempting to unscale fp16 gradients",),
        "fp16=True needs the trained weights in fp32, and they were loaded in fp16.",
        fixes.FP32_TRAINED_WEIGHTS,
    ),
    Failure(
        "mixed-dtypes",
        (
            "_unscale_cuda\"? not implemented for 'bfloat16'",
            "expected scalar type (?:half|bfloat16|float) but found",
        ),
        "Two floating-point types met in one operation.",
        fixes.ONE_DTYPE,
    ),
    Failure(
        "torch-lacks-card",
        ("no kernel image is available", "is not compatible with the current pytorch installation"),
        "This build of torch, or of an extension, has no code for the card.",
        'For a P40 or a V100, run: pip install "torch<2.15" --index-url https://download.pytorch.org/whl/cu126 '
        "For a new card, install the newest torch.",
    ),
    Failure(
        "host-ram",
        (
            r"killed(?<![^\n]killed)[ \t]*(?:\n|$)",
            r"killed(?<=\d killed)  ",
            r"exitcode ?:? -9\b",
            r"return code = -9\b",
            r"exit code 137\b",
            r"signal 9 \(sigkill",
            "signals.sigkill",
            "oom[-_ ]?kill",
            "out of memory: kill",
            "defaultcpuallocator: (?:can't allocate|not enough) memory",
            "crashed after using all available ram",
        ),
        "The process was killed, which nearly always means that the host ran out of RAM. "
        "Each process loads its own copy of the model, and an offloaded AdamW takes 16 bytes or more a parameter.",
        "Load in 16 bits, start fewer processes, offload less, or train an adapter.",
    ),
    Failure(
        "bf16-unsupported",
        (
            "your setup doesn't support bf16",
            "device does not support bfloat16",
            "bfloat16 is only supported on",
        ),
        "bf16 was asked for, which TRL does by default, on a machine without it.",
        "Pass bf16=False, with fp16=True on an older card or use_cpu=True on a CPU.",
    ),
    Failure(
        "flash-unsupported",
        ("flashattention only supports ampere", "does not support flash attention"),
        "Flash attention needs capability 8.0, and a model that takes it.",
        'Pass attn_implementation="sdpa".',
    ),
    Failure(
        "int8-unsupported",
        ("cublaslt ran into an error",),
        "An 8-bit product failed on this card.",
        fixes.NF4,
    ),
    Failure(
        "no-input-gradients",
        ("does not require grad and does not have a grad_fn", "none of the inputs have requires_grad=true"),
        "No gradient reaches the trained weights. Re-entrant checkpointing cuts them off behind frozen embeddings.",
        fixes.INPUT_GRADIENTS,
    ),
    Failure(
        "unmatched-target",
        ("target modules[^\n]{0,300}not found in the base model",),
        "No layer of the model has a name that target_modules lists.",
        'Pass target_modules="all-linear".',
    ),
    Failure(
        "quantized-without-adapter",
        ("cannot perform fine-tuning on purely quantized models",),
        "Quantized weights cannot be trained.",
        fixes.ADD_ADAPTER,
    ),
    Failure(
        "token-out-of-range",
        ("srcindex < srcselectdimsize", "index out of range in self"),
        "A token's id or position is past the end of its embedding table.",
        "Call model.resize_token_embeddings(len(tokenizer)) after adding tokens, and truncate to the model's length.",
    ),
    Failure(
        "skipped-steps",
        (r"overflow! rank \d+ skipping step",),
        "fp16 gradients overflowed, and the step was skipped. A few such steps at the start are normal.",
        "If they go on, train in bf16. A trial that has only such steps has not tested the optimizer's memory.",
        "note",
    ),
)


def log_findings(passages: list[Passage], is_t5: bool | None) -> Iterator[ScriptFinding]:
    """Each kind of failure once, where it first shows. `is_t5` is None where the model is not known."""
    lowered = [(passage, _lower(passage.text)) for passage in passages if passage.text.strip()]
    for failure in FAILURES:
        for passage, text in lowered:
            starts = [match.start() for pattern in failure.patterns if (match := re.search(pattern, text))]
            if starts:
                yield from _explained(failure, passage, min(starts), is_t5)
                break
    renamed = {old: new for table in GONE.values() for old, new in table.items()}
    for passage, text in lowered:
        match = re.search(r"unexpected keyword argument '(\w{1,80})'", text)
        if match and match[1] in renamed:
            fix = f"Use {renamed[match[1]]}." if renamed[match[1]] else "Leave it out."
            message = f"The installed library no longer takes {match[1]}."
            yield finding("renamed-option", "error", passage.at_offset(match.start()), message, fix)


def _lower(text: str) -> str:
    """With each character where it was, which `str.lower` does not promise."""
    return text.encode("ascii", "replace").lower().decode()


def _explained(failure: Failure, passage: Passage, start: int, is_t5: bool | None) -> Iterator[ScriptFinding]:
    line_start = max(passage.text.rfind("\n", 0, start) + 1, start - _QUOTED // 2)
    line = passage.text[line_start : start + 1000].partition("\n")[0].strip()
    evidence = f' The log says: "{line[:_QUOTED]}{"..." * (len(line) > _QUOTED)}"'
    place, fix = passage.at_offset(start), failure.fix
    if (unused := _RESERVED.search(line)) and not unused[1].startswith("0"):
        fix += f" {unused[1]} GiB was lost to gaps: set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    if failure.code == "nan-outputs" and is_t5:
        message = f"The model's outputs became NaN. {fixes.T5_OVERFLOWS}{evidence}"
        yield finding("t5-fp16", "error", place, message, fixes.T5_PRECISION)
        return
    yield finding(failure.code, failure.severity, place, failure.cause + evidence, fix)
    if failure.code == "nan-outputs" and is_t5 is None:
        message = f"If the model is a T5, that is the likely cause. {fixes.T5_OVERFLOWS}"
        yield finding("t5-fp16", "note", place, message, fixes.T5_PRECISION)
