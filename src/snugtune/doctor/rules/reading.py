"""Options that the libraries have renamed, and what the doctor could not work out."""

from snugtune.doctor.case import Case, Findings
from snugtune.doctor.script import finding

_FLAGS = ("model", "data", "max_length", "max_target_length", "examples")


def renamed_options(case: Case) -> Findings:
    for old, new in case.script.outdated.items():
        message = (
            f"Current libraries no longer take {old}, so the script is judged as it ran on transformers 4."
        )
        fix = f"With current libraries, use {new}." if new else "With current libraries, leave it out."
        yield finding("renamed-option", "note", case.script.outdated.places[old], message, fix, 0.05)


def unresolved(case: Case) -> Findings:
    script = case.script
    for name, (spelling, place) in script.unresolved.items():
        taken = "the default is assumed" if getattr(script, name) else "it is left out"
        message = f"The value of {spelling} is not valid, or the files do not show it, so {taken}."
        flag = f"--{name.replace('_', '-')}"
        fix = f"Pass {flag}." if name in _FLAGS else "Give the launch command, or write it out."
        if name == "zero_stage":
            message, fix = "The DeepSpeed config was not found, so ZeRO-2 is assumed.", "Give that file too."
        yield finding("unresolved", "note", place, message, fix, 0.01)
    for question, fix in script.guesses.values():
        yield finding("assumed", "note", script.place("trainer", "model"), question, fix, 0.9)
    if script.doings.is_cut_short:
        message = "The script takes too many steps to follow, and only its first part was read."
        yield finding("unresolved", "note", None, message, "Give the part that trains the model.", 0.01)


RULES = (renamed_options, unresolved)
