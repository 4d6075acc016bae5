"""The choices that round differently, from the most exact to the least: precision, quantization, optimizer."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from snugtune.machine.detect import has_flash_kernel
from snugtune.planner.problem import Problem
from snugtune.planner.search.engines import arrangements
from snugtune.planner.search.limits import why_no_fla_here, why_no_kernels, why_not, why_not_joined
from snugtune.spec.errors import InputError
from snugtune.spec.plan import Rejected
from snugtune.spec.setup import DTYPE_BYTES, ENGINE_FIELDS, Dtype, ExpertsKernel, Setup

# How far each choice departs from exact training. Only the order of the sums matters.
_DEPARTURE = {"bf16": 1, "int8": 2, "nf4": 4, "adamw8bit": 6, "adafactor": 12}
_NARROWER, _UPDATE_IN_BACKWARD = 1, 3
# A shorter prefix saves less than copying it for attention costs.
_LEAST_SHARED_TOKENS = 8
_LAUNCHES_FOR_AN_EXPERT = 20
# oneDNN takes about 1 ms to build a kernel for each new shape, which a narrower model's products do not repay.
_LEAST_ONEDNN_WIDTH = 256
# A narrower model is a toy, whose whole run takes less time than compiling the kernels.
_LEAST_KERNELS_WIDTH = 256
# What tells one variant from another.
VARIANT_FIELDS = (
    "dtype",
    "storage",
    "adapter_storage",
    "quantize",
    "optimizer",
    "update_in_backward",
    *ENGINE_FIELDS,
)


class Variant(NamedTuple):
    departure: int
    # With nothing yet done to save memory, and each step in one micro-batch.
    setup: Setup


def matmul_rate(dtype: Dtype, problem: Problem) -> float:
    return problem.rates.best_matmul_flops(dtype)


def usable_dtypes(problem: Problem) -> list[Dtype]:
    """The first is the one to train in, unless a CPU's speed in another repays the rounding."""
    if "dtype" in problem.pins:
        return [problem.pins["dtype"]]
    if problem.hardware.kind == "mps":
        return ["fp32"]
    native: Dtype = "bf16" if "bf16" in problem.hardware.dtypes else "fp16"
    # At a like rate, 16 bits still halve the memory that is moved and held.
    is_quick = matmul_rate(native, problem) > 0.9 * matmul_rate("fp32", problem)
    if problem.is_cpu or not is_quick:
        return ["fp32", native] if is_quick else ["fp32"]
    # Stock T5 overflows in fp16, and the stock path cannot know which other models do. On the padded path, code
    # that we know nothing of may cast the stream back.
    path = problem.pins.get("path", problem.traits.path)
    may_overflow = path == "stock" or (path == "padded" and problem.traits.overflows)
    return ["fp32", native] if native == "fp16" and may_overflow else [native, "fp32"]


def variants(problem: Problem, dtypes: list[Dtype]) -> tuple[list[Variant], list[Rejected]]:
    """Those that can run, most exact first, and those that cannot."""
    job, pins, saved = problem.job, problem.pins, problem.source.saved_quantization
    quantizations: list[str] = ["none", "int8", "nf4"] if saved == "none" else [saved]
    asked: str = job.quantize
    if saved in ("fp8", "mxfp4") and job.method == "lora":
        # Widening them would change no number, and only take memory.
        asked = saved if asked == "none" and "quantize" not in pins else asked
        quantizations += ["nf4"] * (saved == "fp8")
    adapter_storages = ["fp32", "bf16"]
    if job.method != "lora":
        quantizations, adapter_storages = ["none"], ["fp32"]
    options: dict[str, list[Any]] = {
        "quantize": _narrowed("quantize", asked, pins, quantizations),
        "optimizer": _narrowed("optimizer", job.optimizer, pins, ["adamw", "adamw8bit", "adafactor"]),
        "update_in_backward": [pins["update_in_backward"]] if "update_in_backward" in pins else [False, True],
        "adapter_storage": _narrowed("adapter_storage", "auto", pins, adapter_storages),
    }
    if job.method == "lora":
        del options["update_in_backward"][1:]
    found: list[Variant] = []
    refused: list[Rejected] = []
    for narrower, precision in _precisions(problem, dtypes):
        for engine, *values in itertools.product(
            arrangements(problem, precision["storage"]), *options.values()
        ):
            fields = precision | engine | dict(zip(options, values, strict=True))
            if "storage" not in pins and not _suits_engine(fields, problem):
                continue
            setup, reasons = _first_valid(
                fields,
                problem,
                [pins["path"]] if "path" in pins else list(dict.fromkeys((problem.traits.path, "stock"))),
            )
            refused += reasons
            if setup is not None:
                departure = sum(_DEPARTURE.get(value, 0) for value in values)
                found.append(
                    Variant(departure + narrower + _UPDATE_IN_BACKWARD * setup.update_in_backward, setup)
                )
    if not found:
        raise InputError(f"That setup cannot run: {_likeliest_reason(refused)}.", _how_to_unpin(problem))
    return sorted(found, key=lambda variant: variant.departure), refused


def _suits_engine(fields: dict[str, Any], problem: Problem) -> bool:
    """DeepSpeed holds weights in the matmuls' dtype, and it alone can train ones that are held in fp16."""
    if fields["engine"] == "deepspeed":
        return fields["storage"] == fields["dtype"]
    return fields["storage"] != "fp16" or problem.job.method == "lora"


def _narrowed(name: str, asked: str, pins: dict[str, Any], free: list[str]) -> list[Any]:
    if asked != "auto" and pins.get(name, asked) != asked:
        raise InputError(
            f"--{name} {asked} and --set {name}={pins[name]} contradict each other.", "Leave one out."
        )
    return [pins[name]] if name in pins else free if asked == "auto" else [asked]


def _precisions(problem: Problem, dtypes: list[Dtype]) -> Iterator[tuple[int, dict[str, Any]]]:
    saved = problem.source.saved_dtype
    for rank, dtype in enumerate(dtypes):
        storages: dict[str, int]
        if "storage" in problem.pins:
            storages = {problem.pins["storage"]: 0}
        elif problem.job.method != "lora":
            storages = {"fp32": 0, "bf16": _NARROWER} | ({"fp16": _NARROWER} if dtype == "fp16" else {})
        elif DTYPE_BYTES[dtype] == 2:
            storages = {dtype: 0}
        else:
            # Weights that were published in 16 bits lose nothing by staying so.
            storages = {"fp32": 0} | ({"bf16": _NARROWER} if saved == "fp32" else {saved: 0})
        for storage, narrower in storages.items():
            yield narrower + (_NARROWER if rank else 0), {"dtype": dtype, "storage": storage}


def _first_valid(
    fields: dict[str, Any], problem: Problem, paths: list[str]
) -> tuple[Setup | None, list[Rejected]]:
    """The quickest path and kernels that can run with these fields."""
    pins = problem.pins
    reasons: list[Rejected] = []
    for path in paths:
        uses_onednn = path != "stock" and fields["dtype"] == "fp32" and _is_onednn_quicker(problem)
        automatic: dict[str, Any] = {
            "path": path,
            "storage": fields["dtype"],
            "experts": _experts_kernel(fields["dtype"], problem),
            "stream_experts_only": bool(problem.source.experts),
            "matmul": "onednn" if uses_onednn else "torch",
            **(_shortcuts(fields, problem) if path != "stock" else {}),
            "micro_batch_tokens": problem.workload.whole_step_tokens(padded=path != "fast"),
            "stream_from": "ram"
            if problem.hardware.kind == "cuda" and fields["engine"] == "local"
            else "disk",
            "autocast": path == "stock" and fields["dtype"] not in ("fp32", fields.get("storage")),
            "checkpointed_layers": problem.source.layer_count if pins.get("offload_checkpoints") else 0,
        }
        for kernel in (
            [pins["attention"]] if "attention" in pins else _kernels(path, fields["dtype"], problem)
        ):
            setup = Setup.model_validate(automatic | pins | fields | {"attention": kernel})
            if (reason := why_not(setup, problem)) is None:
                return setup, reasons
            reasons.append(Rejected(setup=setup, reason=reason))
        # A model that has a fast path leaves it only for a pin that the stock path alone has.
        stock_pins = (
            pins.get("attention") in ("sdpa", "eager")
            or pins.get("autocast")
            or pins.get("fused_optimizer") is False
        )
        if path != "stock" and not stock_pins:
            break
    return None, reasons


def _experts_kernel(dtype: Dtype, problem: Problem) -> ExpertsKernel:
    """Grouped products do up to twice the work, and the loop keeps a card busy only if an expert is large for it."""
    experts, rates = problem.source.experts, problem.rates
    if experts is None or problem.hardware.kind != "cuda" or problem.job.method != "lora":
        return "loop"
    numbers = experts.numbers / experts.layers / experts.each_layer
    rows = problem.workload.longest_example * experts.active / experts.each_layer
    seconds = numbers * (2 * DTYPE_BYTES[dtype] / rates.memory_bytes + 2 * rows / matmul_rate(dtype, problem))
    return "loop" if seconds > 2 * _LAUNCHES_FOR_AN_EXPERT * rates.launch_seconds else "grouped"


def _is_onednn_quicker(problem: Problem) -> bool:
    """At like rates MKL wins by a few percent, since oneDNN compiles code for each new shape."""
    if getattr(problem.source.config.get_text_config(), "hidden_size", 0) < _LEAST_ONEDNN_WIDTH:
        return False
    rates = problem.rates.matmul_flops
    return rates.get("onednn", 0) > 1.1 * rates["fp32"]


def _shortcuts(fields: dict[str, Any], problem: Problem) -> dict[str, Any]:
    """The fast path's choices that cost nothing where they apply."""
    setup, shared = Setup.model_validate(problem.pins | fields), problem.workload.shared_prefix
    can_share = problem.traits.attends_only and not (problem.balancing_weight or setup.cuda_graphs)
    fused = setup.model_copy(update={"kernels": "c" if problem.is_cpu else "triton"})
    return {
        "kernels": fused.kernels
        if _repays_kernels(problem) and not why_no_kernels(fused, problem)
        else "plain",
        "norm": "cuda" if problem.hardware.kind == "cuda" else "plain",
        "mixer": "plain" if why_no_fla_here(setup, problem) else "fla",
        # A joined weight that had to be cast would double what a product holds.
        "join_projections": setup.storage == setup.dtype and not why_not_joined(setup, problem),
        "shared_prefix": shared if shared >= _LEAST_SHARED_TOKENS and can_share else 0,
    }


def _repays_kernels(problem: Problem) -> bool:
    return getattr(problem.source.config.get_text_config(), "hidden_size", 0) >= _LEAST_KERNELS_WIDTH


def _kernels(path: str, dtype: Dtype, problem: Problem) -> tuple[str, ...]:
    if path != "stock":
        tries_c = dtype == "fp32" and _repays_kernels(problem) and problem.pins.get("kernels") != "plain"
        fused = {"cuda": ("flash", "efficient"), "cpu": ("c",) * tries_c + ("cpu",)}.get(
            problem.hardware.kind, ()
        )
        return (*fused, "math") if problem.traits.needs else ("eager",)
    settings, capability = problem.source.text_config.to_dict(), problem.hardware.capability
    is_grouped = settings.get("num_key_value_heads") not in (None, settings.get("num_attention_heads"))
    # Without flash, SDPA takes grouped queries to a quadratic kernel that a trace would not see.
    lacks_flash = capability is not None and (
        capability < 8 or dtype == "fp32" or not has_flash_kernel(problem.hardware)
    )
    return ("eager",) if is_grouped and lacks_flash else ("sdpa",)


def _likeliest_reason(refused: list[Rejected]) -> str:
    """The last kernel tried for the first variant asks the least, so its reason is the pins' own."""
    first = refused[0].setup
    return [
        each.reason
        for each in refused
        if all(getattr(each.setup, key) == getattr(first, key) for key in VARIANT_FIELDS)
    ][-1]


def _how_to_unpin(problem: Problem) -> str:
    flags = [
        f"--set {key}={str(value).lower()}"
        if key in problem.pins.keys() - {"engine", "processes"}
        else f"--{key} {value}"
        for key, value in problem.asked_for.items()
    ]
    return f"Change or leave out: {', '.join(flags)}" if flags else "Use --method lora."
