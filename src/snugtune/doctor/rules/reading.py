"""Options that the libraries have renamed, and what the doctor could not work out."""

from snugtune.doctor.case import Case, Findings
from snugtune.doctor.script import finding

_FLAGS = {
    "model": "--model",
    "max_length": "--max-length",
    "max_target_length": "--max-target-length",
    "examples": "--examples",
}


def renamed_options(case: Case) -> Findings:
    for old, new, is_gone, place in case.script.outdated:
        if is_gone:
            message = f"Current libraries no longer take {old}, so the script is judged as it ran on transformers 4."
        elif case.script.is_older:
            continue
        else:
            message = f"{old} still works, but has been renamed."
        fix = f"With current libraries, use {new}." if new else "With current libraries, leave it out."
        yield finding("renamed-option", "note", place, message, fix, 0.05 if is_gone else 0.02)


def unresolved(case: Case) -> Findings:
    script = case.script
    for name, (spelling, place) in script.unresolved.items():
        if name == "zero_stage":
            taken, fix = "stage 2 with no offload is assumed", "Give that file too."
        else:
            taken = (
                "it is left unknown" if getattr(script, name) is None else "the library's default is assumed"
            )
            fix = (
                f"Pass {_FLAGS[name]}."
                if name in _FLAGS
                else "Write the value out, or give the launch command too."
            )
        message = (
            f"The value of {spelling} is not valid or cannot be worked out without running the script, "
            f"so {taken}."
        )
        yield finding("unresolved", "note", place, message, fix, 0.01)
    if script.doings.is_cut_short:
        message = "The script takes too many steps to follow, and only its first part was read."
        yield finding(
            "unresolved", "note", None, message, "Give the part that loads and trains the model.", 0.01
        )


RULES = (renamed_options, unresolved)
