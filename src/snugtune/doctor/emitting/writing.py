"""Writing the job file, with a list of all that it does not carry over."""

import re
import textwrap
from pathlib import Path
from typing import Any

from snugtune.doctor.case import Case
from snugtune.doctor.emitting.job import OF_LORA, OF_OBJECTIVES, RECIPE, SCHEDULES, why_foreign
from snugtune.doctor.script import finding
from snugtune.doctor.values import Thing, table
from snugtune.spec.diagnosis import Diagnosis, Emitted
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.job_file import job_file_text

_KEYS = table("emitting/keys.yaml")
_HARMLESS = re.compile("|".join(" ".join(_KEYS["harmless"].values()).split()))
# Settings that reach the job in another form. `_hidden` reports where that loses something.
_CONVERTED = "model tokenizer data eval_data prompt response adapter targets micro_batch accumulation epochs"
_CONVERTED += " max_steps schedule warmup max_grad_norm optimizer objective loss held_out"
_MASKS = ("assistant_only_loss", "completion_only_loss")


def check_is_new(path: Path) -> None:
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"--emit {path} is not the name of a job file.", "Give a name that ends in .yaml.")
    if path.exists():
        raise InputError(f"--emit {path} would overwrite a file.", "Choose another name, or remove the file.")


def emit(case: Case, job: Job, path: Path) -> Diagnosis:
    script, reasons = case.script, _KEYS["reasons"]
    if why := why_foreign(script):
        raise InputError(f"No job file was written. {why}", "Leave out --emit to get the findings alone.")
    carried = {*RECIPE, *OF_LORA, *OF_OBJECTIVES[script.objective], *_CONVERTED.split()}
    carried |= job.model_fields_set & {"max_target_length"}
    found, not_needed = {}, []
    for key in [key for key in script.stated if script.spellings.get(key) not in carried]:
        shown = key if isinstance(key, str) and key.isprintable() else ascii(key)
        if _is_harmless(name := shown.rpartition(".")[2], script.stated[key]):
            not_needed.append(shown)
        else:
            why = reasons.get(name) or reasons.get(script.spellings.get(key)) or reasons["other"]
            found[shown] = script.stated.places.get(key), why
    for name, (key, place) in script.unresolved.items():
        if name in carried and not (name == "data" and job.data):
            found[key] = place, reasons.get(f"unknown {name}", reasons["unknown"])
    for name in (name for name, applies in _hidden(case, job).items() if applies):
        what, why = _KEYS["hidden"][name]
        found[what] = script.place(name, "trainer"), why
    emitted = Emitted(differences=tuple(found), not_needed=tuple(not_needed))
    notes = ["`snugtune doctor` wrote this job.", *emitted.summary]
    notes += [] if job.data else ["Add a line such as `data: train.jsonl`."]
    header = "".join(f"# {line}\n" for note in notes for line in textwrap.wrap(note, 110))
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(header + job_file_text(job.model_dump(mode="json", exclude_unset=True)))
    except OSError as error:
        message = f"--emit {path} cannot be written: {error.strerror}."
        raise InputError(message, "Choose another place.") from None
    findings = [
        finding("not-carried", "note", place, f"The job file does not carry over {key}.", why)
        for key, (place, why) in found.items()
    ]
    return Diagnosis(findings=tuple(findings), emitted=emitted)


def _is_harmless(name: str, value: Any) -> bool:
    is_usual = value in _KEYS["usual"][name] if name in _KEYS["usual"] else not value
    return is_usual or value is None or bool(_HARMLESS.match(name))


def _hidden(case: Case, job: Job) -> dict[str, Any]:
    """Whether each difference applies that no key shows by itself."""
    script = case.script
    rows = script.trainer_call.given(3, "train_dataset")
    steps = [each.name for each in rows.lineage() if each.place] if isinstance(rows, Thing) else []
    masks = [*script.calls("train_on_responses_only"), *map(script.stated.get, _MASKS)]
    named = {script.targets} if isinstance(script.targets, str) else set(script.targets or ())
    is_widened = not job.targets and "all-linear" not in named
    return {
        "trainer": not script.trainer,
        "preparation": rows is not None and steps != ["load_dataset"],
        "split": steps == ["load_dataset"] and rows.name not in ("load_dataset", "train"),
        "prompts": script.trainer == "SFTTrainer" and not any(masks),
        "data": (script.data and not job.data) or (script.eval_data and not job.eval_data),
        "schedule": script.schedule not in SCHEDULES,
        "warmup": "warmup" not in job.model_fields_set,
        "optimizer": not re.fullmatch(r"(paged_)?adamw\w*|adafactor", script.optimizer),
        "loss": script.loss not in (None, "nll", "chunked_nll", "kto", "dapo") and not job.preference_loss,
        "reward": job.objective == "grpo",
        "lora_dropout": script.dora and script.lora_dropout,
        "adapter": script.adapter not in (None, "LoraConfig"),
        "targets": script.adapter and (is_widened or named & {"lm_head", "embed_tokens"}),
        "experts": job.expert_rank,
        "freezes_others": script.freezes_others and not script.adapter,
        "tokenizer": script.calls("add_tokens", "get_chat_template", "setup_chat_format"),
        "guesses": script.guesses,
    }
