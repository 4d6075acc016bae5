"""docs/findings.md lists exactly the codes that the source can raise."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CODE = r"[a-z][a-z0-9]*(?:-[a-z0-9]+)*"
# Tables whose keys are codes.
TABLES = {"_NOTES", "_NOTICES", "_OUTCOMES"}


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def takers(nodes):
    """The name of each function or record that takes a `code: str`, and where among its arguments."""
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            fields = [(each.arg, name_of(each.annotation)) for each in node.args.args if each.arg != "self"]
        elif isinstance(node, ast.ClassDef):
            fields = [
                (name_of(each.target), name_of(each.annotation))
                for each in node.body
                if isinstance(each, ast.AnnAssign)
            ]
        else:
            continue
        if ("code", "str") in fields:
            yield node.name, fields.index(("code", "str"))


def expressions_for_codes(nodes):
    places = {("notice", 0), *takers(nodes)}
    for node in nodes:
        if isinstance(node, ast.Call):
            yield from (each for at, each in enumerate(node.args) if (name_of(node.func), at) in places)
            yield from (each.value for each in node.keywords if each.arg == "code")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = name_of(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            if name in ("code", "STOPPED"):
                yield node.value
            elif name in TABLES and isinstance(node.value, ast.Dict):
                yield from node.value.keys


def codes_in(package):
    nodes = [node for path in package.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    values = [
        getattr(choice, "value", None)
        for each in expressions_for_codes(nodes)
        for choice in ((each.body, each.orelse) if isinstance(each, ast.IfExp) else (each,))
    ]
    tables = (path.read_text(encoding="utf-8") for path in package.rglob("*.yaml"))
    values += [code for text in tables for code in re.findall(r"^- code: (.*)", text, re.MULTILINE)]
    return {value for value in values if isinstance(value, str) and re.fullmatch(CODE, value)}


def test_the_page_and_the_source_have_the_same_codes():
    page = (ROOT / "docs/findings.md").read_text(encoding="utf-8")
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    # A package at a time, since another's function of the same name need not take a code.
    raised = {code for package in ROOT.glob("src/snugtune/*/") for code in codes_in(package)}
    assert set(re.findall(f"`({CODE})`", first_cells)) == raised
