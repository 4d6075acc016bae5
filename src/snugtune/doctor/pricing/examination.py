"""Opening the script's model and data, and pricing it beside snugtune's own plan."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from snugtune.data.objective import with_objective
from snugtune.data.prepare import Prepared, prepare
from snugtune.data.schedule import Schedule
from snugtune.data.tokenizer import load_tokenizer
from snugtune.data.tokens.translating import has_language_tokens
from snugtune.doctor.case import Anatomy, Case
from snugtune.doctor.emitting.job import why_foreign
from snugtune.doctor.pricing import memory_rules, speed_rules
from snugtune.doctor.pricing.replay import Replay, optimizer_like
from snugtune.doctor.script import finding
from snugtune.models.experts import expert_stacks, publishes_each_expert
from snugtune.models.source import ModelSource
from snugtune.models.targets import EXPERT_LAYERS, endings, linear_layers, matches
from snugtune.planner.cost.pricing import UntraceableError
from snugtune.planner.defaults import with_model_defaults
from snugtune.planner.planning import make_plan
from snugtune.planner.stating import state_problems
from snugtune.planner.trace.recorder import forget_operations
from snugtune.planner.workload import Workload
from snugtune.spec.diagnosis import Diagnosis, ScriptFinding
from snugtune.spec.errors import InputError, SnugtuneError
from snugtune.spec.findings import Severity
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine

# Beyond this, building the traced batch would itself take the memory and time that it is to predict.
_MOST_TOKENS = 2**22
_LOSSY_FIX = "Replace them in the data, use a model whose tokenizer has them, or train with snugtune, which repairs it."
_NO_EVALUATION = {"eval": False, "eval_data": None, "held_out": None}


def anatomy_of(source: ModelSource) -> Anatomy:
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as peft_defaults

    model, usual = source.skeleton(), peft_defaults.get(source.config.model_type, "all-linear")
    return Anatomy(
        facts=source.facts,
        saved_dtype=source.saved_dtype,
        parameters=sum(each.numel() for each in model.parameters()),
        has_separate_head=source.has_separate_head,
        modules=tuple(name for name, _ in model.named_modules(remove_duplicate=False) if name),
        linear_layers=tuple(linear_layers(model)),
        usual_targets=usual if isinstance(usual, str) else tuple(usual),
        expert_layers={
            layer: endings(name for name in expert_stacks(model) if matches(name, stacks))
            for layer, stacks in EXPERT_LAYERS.items()
            if source.experts and layer != "gate_up_proj" and publishes_each_expert(model)
        },
        expert_share=source.experts.numbers / source.parameter_count if source.experts else 0.0,
    )


def read_data(case: Case, job: Job, is_given: bool) -> tuple[Prepared | None, list[ScriptFinding]]:
    """As the script's tokenizer would read it, with no repair. Data that the user named must be readable."""
    assert case.anatomy is not None
    script, has_tokenizer = case.script, False
    job = job.model_copy(update={"repair_tokenizer": False, **_NO_EVALUATION})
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
        message = f"The data was not read. {error.message}"
        return None, [finding("unresolved", "note", script.place("data"), message, fix, 0.01)]
    place, report = script.place("tokenizer", "model"), data.report
    lossy = (each for each in report.findings if each.code == "lossy-tokenizer")
    found = [finding(each.code, "warning", place, each.message, _LOSSY_FIX) for each in lossy]
    if count := script.max_length and report.truncated + report.dropped * (not case.is_seq2seq):
        share = count / (report.examples + report.dropped)
        message = f"{count:,} examples ({share:.0%}) are over the length limit, and are cut off or dropped."
        fix = "Raise the limit. `snugtune data` names one that keeps them."
        severity: Severity = "warning" if share > 0.25 and not script.packing else "note"
        found.append(finding("truncated-examples", severity, script.place("max_length"), message, fix, share))
    return data, found


def examine(case: Case, job: Job, machine: Machine, source: ModelSource, data: Prepared | None) -> Diagnosis:
    script, estimate, plan = case.script, None, None
    if why := why_foreign(script):
        raise InputError(why, "")
    job = with_model_defaults(with_objective(job.model_copy(update=_NO_EVALUATION)), source)
    (problem,) = state_problems(job, machine, source, data, script.examples)
    if data is not None and (count := script.examples or 0) in range(1, len(data.train)):
        problem = replace(
            problem, workload=Workload(problem.workload.sizes[:count], Schedule.of(problem.job, count))
        )
    length, target = problem.job.max_length or 0, problem.job.max_target_length
    limits = np.array([[length + target, length, target] if target else [length, 0, length - 1]], np.int64)
    is_length_known = data is not None or "max_length" in script.places
    replay = Replay(case, problem, limits if script.max_length else None, source.skeleton(), is_length_known)
    found = [finding("assumed", "note", None, *each, 0) for each in _assumed(replay, data is not None)]
    if why := _why_no_estimate(replay):
        message = f"There is no estimate for the run as it is written, since {why}."
        found.append(finding("no-estimate", "note", script.place("trainer"), message, cost=0.01))
    else:
        found += [finding("assumed", "note", None, message, cost=0) for message in _approximated(replay)]
        try:
            estimate = replay.as_plan()
            for rule in (*memory_rules.RULES, *speed_rules.RULES):
                found += rule(replay)
        except UntraceableError as error:
            code = "unresolved" if estimate else "no-estimate"
            found.append(finding(code, "note", script.place("model"), error.message, cost=0.01))
    with contextlib.suppress(SnugtuneError):
        plan = make_plan(problem)
    forget_operations()
    return Diagnosis(findings=tuple(found), estimate=estimate, plan=plan)


def _why_no_estimate(replay: Replay) -> str | None:
    script = replay.script
    if script.other_kernels:
        return f"the doctor does not model {script.other_kernels}'s own kernels"
    if script.objective != "sft":
        return f"the doctor does not model other trainers' {script.objective.upper()}"
    if script.is_quantized and not script.adapter:
        return "its weights are quantized and no adapter is in sight"
    batch = max(script.micro_batch, script.eval_batch * script.evaluates)
    return "its batches fit no card" if batch * replay.workload.longest[0, 0] > _MOST_TOKENS else None


def _assumed(replay: Replay, has_data: bool) -> Iterator[tuple[str, str]]:
    script, job, examples = replay.script, replay.base.job, replay.base.workload.schedule.examples
    if not has_data:
        target = f", with a target of {job.max_target_length:,}" if job.max_target_length else ""
        fix = f"Pass --data, or --max-length{' and --max-target-length' * bool(target)}."
        yield f"Every example is taken to have {job.max_length:,} tokens{target}.", fix
        if script.examples is None and script.max_steps < 1:
            yield f"The time is for {examples:,} examples.", "Pass --data or --examples."
    if script.processes > 1 and "processes" not in script.places and not script.is_one_process:
        yield "One process is taken to run on each card.", "Pass --processes, or give the launch command."
    if not script.place("trainer"):
        yield "No trainer is in sight, so the Trainer's defaults are assumed.", "Give the whole script."


def _approximated(replay: Replay) -> Iterator[str]:
    script = replay.script
    if script.adapter not in (None, "LoraConfig") or script.dora:
        yield f"The adapter is priced as plain LoRA of rank {script.rank}."
    elif not replay.is_reproduced:
        yield f"The optimizer {script.optimizer} is priced as {optimizer_like(script.optimizer)}."
    if script.freezes_others and not script.adapter:
        yield "The script freezes some weights, but the estimate is for training them all."
    if script.zero_stage == 1:
        yield "ZeRO-1 is priced as ZeRO-2, which also shards the gradients."
    if script.int8:
        yield "8-bit layers are priced as if they were dequantized, and bitsandbytes' own are often slower."
