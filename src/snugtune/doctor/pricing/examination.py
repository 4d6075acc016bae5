"""Opening the script's model and data, and pricing it beside snugtune's own plan."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from snugtune.data.prepare import Prepared, prepare
from snugtune.data.schedule import Schedule
from snugtune.data.tokenizer import load_tokenizer
from snugtune.data.tokens.translating import has_language_tokens
from snugtune.doctor.case import Anatomy, Case, Findings
from snugtune.doctor.pricing import memory_rules, speed_rules
from snugtune.doctor.pricing.replay import Replay, optimizer_like
from snugtune.doctor.script import finding
from snugtune.models.experts import expert_stacks, publishes_each_expert
from snugtune.models.source import ModelSource
from snugtune.models.targets import EXPERT_LAYERS, endings, linear_layers, matches
from snugtune.planner.cost.pricing import UntraceableError
from snugtune.planner.defaults import with_model_defaults
from snugtune.planner.planning import make_plan
from snugtune.planner.problem import Problem
from snugtune.planner.stating import state_problems
from snugtune.planner.trace.recorder import forget_operations
from snugtune.planner.workload import Workload
from snugtune.spec.diagnosis import ScriptFinding
from snugtune.spec.errors import InputError, SnugtuneError
from snugtune.spec.findings import Severity
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine
from snugtune.spec.plan import Plan

# Beyond this, building the traced batch would itself take the memory and time that it is to predict.
_MOST_TOKENS = 2**22
_LOSSY_FIX = "Replace them in the data, use a model whose tokenizer has them, or train with snugtune, which repairs it."


@dataclass
class Examination:
    findings: list[ScriptFinding] = field(default_factory=list)
    estimate: Plan | None = None
    plan: Plan | None = None


def anatomy_of(source: ModelSource) -> Anatomy:
    model = source.skeleton()
    return Anatomy(
        facts=source.facts,
        saved_dtype=source.saved_dtype,
        parameters=sum(each.numel() for each in model.parameters()),
        has_separate_head=source.has_separate_head,
        modules=tuple(name for name, _ in model.named_modules(remove_duplicate=False) if name),
        linear_layers=tuple(linear_layers(model)),
        usual_targets=_peft_default_targets(source.config.model_type),
        expert_layers={
            layer: endings(name for name in expert_stacks(model) if matches(name, stacks))
            for layer, stacks in EXPERT_LAYERS.items()
            if source.experts and layer != "gate_up_proj" and publishes_each_expert(model)
        },
        expert_share=source.experts.numbers / source.parameter_count if source.experts else 0.0,
    )


def _peft_default_targets(model_type: str) -> tuple[str, ...] | str:
    """What a `LoraConfig` with no `target_modules` adapts: names, or a regular expression."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as defaults

    targets = defaults.get(model_type, "all-linear")
    return targets if isinstance(targets, str) else tuple(targets)


def read_data(case: Case, job: Job, is_given: bool) -> tuple[Prepared | None, list[ScriptFinding]]:
    """As the script's tokenizer would read it, with no repair. Data that the user named must be readable."""
    assert case.anatomy is not None
    job, place = job.model_copy(update={"repair_tokenizer": False, "eval": False}), case.script.place("data")
    has_tokenizer = False
    try:
        tokenizer, has_tokenizer = load_tokenizer(job), True
        if has_language_tokens(tokenizer):
            # Only the lengths matter here, and they are the same for any language token.
            job = job.model_copy(update=dict.fromkeys(("source_lang", "target_lang"), tokenizer.src_lang))
        data = prepare(job, case.anatomy.facts)
    except InputError as error:
        if is_given and has_tokenizer:
            raise
        fix = "Pass --data, with --prompt and --response." if has_tokenizer else error.fix
        return None, [
            finding("unresolved", "note", place, f"The data was not read. {error.message}", fix, 0.01)
        ]
    found = []
    for each in data.report.findings:
        if each.code == "lossy-tokenizer":
            found.append(
                finding(
                    each.code, "warning", case.script.place("tokenizer", "model"), each.message, _LOSSY_FIX
                )
            )
    if count := case.script.max_length and data.report.truncated + data.report.dropped * (
        not case.is_seq2seq
    ):
        share = count / (data.report.examples + data.report.dropped)
        message = f"{count:,} examples ({share:.0%}) are over the length limit, which cuts off their ends."
        fix = "Raise the limit; `snugtune data` names one that keeps them."
        severity: Severity = "warning" if share > 0.25 and not case.script.packing else "note"
        found.append(
            finding("truncated-examples", severity, case.script.place("max_length"), message, fix, share)
        )
    return data, found


def examine(
    case: Case, job: Job, machine: Machine, source: ModelSource, data: Prepared | None
) -> Examination:
    script = case.script
    job = with_model_defaults(job.model_copy(update={"eval": False}), source)
    (problem,) = state_problems(job, machine, source, data, script.examples)
    if data is not None and script.examples and script.examples < len(data.train):
        problem = _first_examples(problem, script.examples)
    length, target = problem.job.max_length or 0, problem.job.max_target_length
    limits = np.array([[length + target, length, target] if target else [length, 0, length - 1]], np.int64)
    is_length_known = data is not None or "max_length" in script.places
    replay = Replay(case, problem, limits if script.max_length else None, source.skeleton(), is_length_known)
    result = Examination(list(_assumptions(replay, data is not None)))
    if why := _why_no_estimate(replay):
        return Examination([finding("no-estimate", "note", script.place("trainer"), why, cost=0.01)])
    try:
        result.estimate = replay.as_plan()
        for rule in (*memory_rules.RULES, *speed_rules.RULES):
            result.findings += rule(replay)
    except UntraceableError as error:
        code = "unresolved" if result.estimate else "no-estimate"
        result.findings.append(finding(code, "note", script.place("model"), error.message, cost=0.01))
    with contextlib.suppress(SnugtuneError):
        result.plan = make_plan(problem)
    forget_operations()
    return result


def _first_examples(problem: Problem, count: int) -> Problem:
    return replace(
        problem, workload=Workload(problem.workload.sizes[:count], Schedule.of(problem.job, count))
    )


def _why_no_estimate(replay: Replay) -> str | None:
    script = replay.script
    if script.trainer.startswith(("DPO", "GRPO", "KTO", "ORPO", "RLOO", "PPO", "CPO", "Reward")):
        return f"{script.trainer}'s memory and time are not estimated, only those of supervised training."
    if "Classification" in script.model_class:
        return "A classifier's memory and time are not estimated, only a language model's."
    if script.is_quantized and not script.adapter:
        return "There is no estimate, since quantized weights cannot be trained and no adapter is in sight."
    if (
        max(script.micro_batch, script.eval_batch * script.evaluates) * replay.workload.longest[0, 0]
        > _MOST_TOKENS
    ):
        return f"There is no estimate for batches of over {_MOST_TOKENS:,} tokens, which fit no card."
    return None


def _assumptions(replay: Replay, has_data: bool) -> Findings:
    for message, fix in _assumed(replay, has_data):
        yield finding("assumed", "note", None, message, fix, 0)


def _assumed(replay: Replay, has_data: bool) -> Iterator[tuple[str, str]]:
    script, job = replay.script, replay.base.job
    if not has_data:
        target = f", with a target of {job.max_target_length:,}" if job.max_target_length else ""
        flags = "--max-length and --max-target-length" if target else "--max-length"
        yield (
            f"Every example is taken to have {job.max_length:,} tokens{target}.",
            f"Pass --data, or {flags}.",
        )
        if script.examples is None and script.max_steps < 1:
            yield (
                f"The time is for {replay.base.workload.schedule.examples:,} examples.",
                "Pass --data or --examples.",
            )
    if script.processes > 1 and "processes" not in script.places and not script.is_one_process:
        yield (
            f"One process is taken to run on each of the {script.devices} cards.",
            "Pass --processes, or give the launch command.",
        )
    if not script.place("trainer"):
        yield (
            "No trainer or optimizer is in sight, so the Trainer's defaults are assumed.",
            "Give the whole script.",
        )
    if script.adapter not in (None, "LoraConfig"):
        yield f"The {script.adapter} is priced as LoRA of rank {script.rank}.", ""
    elif not replay.is_reproduced:
        yield f"The optimizer {script.optimizer} is priced as {optimizer_like(script.optimizer)}.", ""
    if script.freezes_others and not script.adapter:
        yield "The script freezes some weights, and the estimate is for training them all.", ""
    if script.other_kernels:
        yield (
            f"{script.other_kernels}'s kernels are not followed, and need less memory and time than estimated.",
            "",
        )
    if script.zero_stage == 1:
        yield "ZeRO-1 is priced as ZeRO-2, which also shards the gradients.", ""
    if script.int8:
        yield "8-bit layers are priced as dequantized products. bitsandbytes' own are often slower.", ""
