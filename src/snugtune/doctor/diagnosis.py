"""From the user's files and flags to a diagnosis. torch is imported only when there is a model to price."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snugtune.doctor.cards import mentioned_card
from snugtune.doctor.case import Case
from snugtune.doctor.describing.describe import beside, configs_beside, describe, is_recognized
from snugtune.doctor.describing.names import TOOLS
from snugtune.doctor.emitting.job import job_of
from snugtune.doctor.emitting.writing import check_is_new, emit
from snugtune.doctor.logs import log_findings
from snugtune.doctor.reading.files import WHAT_TO_GIVE, Material
from snugtune.doctor.rules import adapters, devices, evaluation, precision, reading, tokens
from snugtune.doctor.script import Script, finding
from snugtune.doctor.values import Place
from snugtune.machine.catalogue import find_gpu
from snugtune.spec.diagnosis import Diagnosis, ScriptFinding
from snugtune.spec.errors import InputError
from snugtune.spec.findings import gravest_first
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine

_RULES = [*precision.RULES, *adapters.RULES, *tokens.RULES, *devices.RULES, *evaluation.RULES, *reading.RULES]
_ASSUMED_CARD = "A100-40GB"
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@dataclass(frozen=True)
class Given:
    """What the flags supply, over whatever the script says."""

    # Fields of a `Job`.
    job: dict[str, Any]
    machine: Machine
    examples: int | None = None
    processes: int | None = None
    emit: Path | None = None


def diagnose(paths: list[Path], given: Given) -> Diagnosis:
    if given.emit:
        check_is_new(given.emit)
    material = Material()
    for path in paths:
        material.read(path)
    visit = _Visit(material, given)
    if not (is_recognized(visit.case.script) or next(log_findings(material.text, None), None)):
        message = f"Nothing in {', '.join(material.files)} is a model, a trainer, a launch command or a known error."
        raise InputError(message, WHAT_TO_GIVE)
    return visit.conclude()


class _Visit:
    def __init__(self, material: Material, given: Given) -> None:
        self._material, self._given, self._machine = material, given, given.machine
        self._findings: list[ScriptFinding] = []
        if given.machine.gpu:
            self._on_card(given.machine.gpu[0], True, True)
        elif (mention := mentioned_card(material)) and not self._describe(None, None).use_cpu:
            gpu, size = mention.gpu, ""
            if mention.gib and mention.gib * 1024 < 0.97 * gpu.memory_mib and not given.machine.memory:
                self._machine = given.machine.model_copy(update={"memory": f"{mention.gib}GiB"})
                size = f", limited to {mention.gib:g} GiB"
            self._on_card(f"{mention.cards or 1}x{gpu.name}", mention.is_sure, mention.is_size_known)
            message = f"Going by this line, the card is taken to be the {gpu.name}{size}."
            self._note("assumed", message, "Pass --gpu if it is another.", mention.place)
        else:
            self.case = Case(self._describe(8.0, None))

    def conclude(self) -> Diagnosis:
        script, result = self.case.script, Diagnosis(findings=())
        if is_recognized(script) and script.model:
            result = self._price(self._given.job.get("model") or script.model)
        elif self._given.emit:
            raise InputError(
                "--emit needs a training script and its model.", "Give the script, and pass --model."
            )
        elif is_recognized(script):
            self._note(
                "no-estimate", "There is no estimate, since the files do not name the model.", "Pass --model."
            )
        if is_recognized(script) and self.case.card is None:
            self._note("assumed", "No card is named, so nothing is checked against one.", "Pass --gpu.")
        named = replace(script, model=self._given.job.get("model") or script.model)
        is_t5 = (self.case.is_t5 or (not self.case.anatomy and named.sounds_like_t5)) if named.model else None
        found = [*log_findings(self._material.text, is_t5), *result.findings, *self._findings]
        found += [each for rule in _RULES for each in rule(self.case)]
        for theirs, ours in TOOLS.get(script.tool, {}).get("spelling", {}).items():
            found = [each.model_copy(update={"fix": each.fix.replace(theirs, ours)}) for each in found]
        return result.model_copy(update={"findings": _ordered(found)})

    def _note(self, code: str, message: str, fix: str, place: Place | None = None) -> None:
        self._findings.append(finding(code, "note", place, message, fix, 0))

    def _describe(self, capability: float | None, cards: int | None) -> Script:
        given, material = self._given, self._material
        script = describe(material, capability, cards, given.processes)
        for config in [each for each in configs_beside(script, material) if str(each) not in material.files]:
            try:
                material.read(config)
                script = describe(material, capability, cards, given.processes)
            except InputError as error:
                self._note("unresolved", error.message, error.fix)
        supplied = {name: given.job.get(name) for name in ("max_length", "max_target_length")}
        for name, value in (supplied | {"examples": given.examples}).items():
            script.take(name, value, script.places.get(name) if value == getattr(script, name) else None)
        if "model" in given.job:
            script.unresolved.pop("model", None)
            script.model = script.model or given.job["model"]
        return script

    def _on_card(self, name: str, is_known: bool, is_size_known: bool) -> None:
        count, gpu = find_gpu(name)
        script = self._describe(gpu.capability, count if count > 1 or self._given.machine.gpu else None)
        self._machine = self._machine.model_copy(update={"gpu": (f"{script.devices}x{gpu.name}",)})
        is_size_known |= bool(self._given.machine.memory)
        self.case = Case(script, None, gpu.name, gpu.capability, is_known, is_size_known)

    def _settle_machine(self) -> None:
        """With no card named, it is the machine at hand, unless that has no GPU and the script needs one."""
        from snugtune.machine.detect import detect

        here = detect(self._machine)
        script = self._describe(here.capability, here.devices)
        if here.kind != "cuda" and _needs_a_card(script):
            self._on_card(_ASSUMED_CARD, False, False)
            message = f"The script needs a GPU and names none, so an {_ASSUMED_CARD} is assumed."
        else:
            is_known = (
                here.kind == "cuda" or script.use_cpu or bool(self._machine.memory or self._machine.ram)
            )
            self.case = Case(script, None, here.name, here.capability, is_known, is_known)
            message = f"The script names no card, so it is judged on this machine's {here.name}."
        self._note("assumed", message, "Pass --gpu to name your card.")

    def _price(self, name: str) -> Diagnosis:
        from snugtune.doctor.pricing.examination import anatomy_of, examine, read_data
        from snugtune.models.hub import quiet_libraries
        from snugtune.models.source import ModelSource

        given, named, source, data = self._given, self._named(name), None, None
        result = Diagnosis(findings=())
        with quiet_libraries():
            try:
                source = ModelSource.open(Job(model=named["model"]))
            except InputError as error:
                if "model" in given.job and not _HUB_NAME.fullmatch(name):
                    raise
                message = (
                    f"There is no estimate, and the checks that need the model were skipped. {error.message}"
                )
                self._note("no-estimate", message, "Pass --model with a folder that holds its config.json.")
            if source and not self._machine.gpu:
                self._settle_machine()
            self.case = case = replace(self.case, anatomy=anatomy_of(source) if source else None)
            job = job_of(case, named, None)
            # A data set that only the script names is read from files at hand, and never fetched.
            is_at_hand = job.sources and not given.examples and all(map(os.path.isfile, job.sources))
            if source and (is_at_hand or "data" in given.job):
                data, found = read_data(case, job, is_given="data" in given.job)
                self._findings += found
            counts = [case.script.examples, len(data.train) if data else None]
            job = job_of(case, named, min(filter(None, counts), default=None))
            written = emit(case, job, given.emit) if given.emit else result
            self._findings += written.findings
            try:
                result = examine(case, job, self._machine, source, data) if source else result
            except InputError as error:
                self._note("no-estimate", f"There is no estimate. {error.message}", error.fix)
        return result.model_copy(update={"emitted": written.emitted})

    def _named(self, model: str) -> dict[str, Any]:
        """The model, the tokenizer and the data, under what the flags say."""
        script, given = self.case.script, self._given.job
        named: dict[str, Any] = {"model": str(beside(model, self._material) or model)}
        if script.tokenizer and script.tokenizer != script.model:
            named["tokenizer"] = str(beside(script.tokenizer, self._material) or script.tokenizer)
        if "data" not in given:
            named |= {"prompt": script.prompt, "response": script.response}
            data, held_out = (tuple(map(self._source, each)) for each in (script.data, script.eval_data))
            named["data"] = data if data and all(data) else None
            named["eval_data"] = held_out[0] if len(held_out) == 1 else None
        return named | {key: value for key, value in given.items() if "length" not in key}

    def _source(self, name: str) -> str | None:
        """A config's paths are kept even if they are not here. A script may make its file as it runs."""
        if path := beside(name, self._material):
            return str(path)
        is_on_hub = "/" in name and _HUB_NAME.fullmatch(name.partition(":")[0]) and not Path(name).suffix
        return name if is_on_hub or not self.case.script.trainer_call.name else None


def _needs_a_card(script: Script) -> bool:
    moves_there = script.calls("cuda") or "cuda" in (call.given(0, "device") for call in script.calls("to"))
    uses_one = script.fp16 or script.bf16 or script.is_quantized or script.engine != "local" or script.tool
    return not script.use_cpu and bool(uses_one or moves_there or "flash" in (script.attention or ""))


def _ordered(findings: list[ScriptFinding]) -> tuple[ScriptFinding, ...]:
    """The most costly first. A note is dropped where a graver finding says the same of the same line."""
    grave = {(each.code, each.file, each.line) for each in findings if each.severity != "note"}
    kept = [
        each for each in findings if each.severity != "note" or (each.code, each.file, each.line) not in grave
    ]
    return tuple(sorted(dict.fromkeys(kept), key=lambda each: (gravest_first(each), -each.cost)))
