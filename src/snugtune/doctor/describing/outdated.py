"""Noting the options that the libraries have renamed or removed, which also dates the script."""

from snugtune.doctor.describing.names import DEPRECATED, GONE
from snugtune.doctor.script import Outdated, Script
from snugtune.doctor.values import Options


def note_outdated(script: Script, options: Options, group: str) -> None:
    for table, is_gone in ((GONE, True), (DEPRECATED, False)):
        script.outdated += [
            Outdated(old, new, is_gone, options.places.get(old))
            for old, new in table.get(group, {}).items()
            if old in options
        ]


def note_outdated_imports(script: Script) -> None:
    for thing in (*script.doings.imports, *script.doings.calls):
        gone = GONE[thing.owner_name] if thing.owner_name in ("peft", "trl", "transformers") else {}
        if thing.name in gone and all(each.old != thing.name for each in script.outdated):
            script.outdated.append(Outdated(thing.name, gone[thing.name], True, thing.place))
