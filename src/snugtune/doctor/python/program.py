"""Following a whole program: its modules, its calls, and the command line that it is given."""

import ast
import re
from collections import ChainMap
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from snugtune.doctor.python import command_line, library
from snugtune.doctor.python.expressions import Doings, ExhaustedError, Function
from snugtune.doctor.python.operators import either
from snugtune.doctor.python.statements import Class, Follower
from snugtune.doctor.values import Options, Passage, Place, Thing

_MOST_NESTED_CALLS = 12
_IGNORED_LABEL = re.compile(r"^[^#\n]*(?:- ?100\b|ignore_index|IGNORE_)", re.MULTILINE)
_DATACLASS_PARSERS = (
    "parse_args_into_dataclasses",
    "parse_args_and_config",
    "parse_json_file",
    "parse_yaml_file",
)


@dataclass(frozen=True)
class Code:
    passage: Passage
    statements: list[ast.stmt]


def follow(code: list[Code], flags: Options, environment: Options, host: library.Host) -> Doings:
    program = _Program(code, flags, host)
    program.doings.environment.merge(environment)
    if host.processes > 1:
        program.doings.environment.update(WORLD_SIZE=str(host.processes), LOCAL_RANK=Thing("local_rank"))
    program.doings.masks_labels = any(_IGNORED_LABEL.search(each.passage.text) for each in code)
    try:
        program.run()
    except (ExhaustedError, RecursionError):
        program.doings.is_cut_short = True
    return program.doings


class _Program(Follower):
    def __init__(self, code: list[Code], flags: Options, host: library.Host) -> None:
        super().__init__(host)
        self._flags = flags
        self._files: dict[str, list[Code]] = {}
        for each in code:
            self._files.setdefault(each.passage.file, []).append(each)
        self._modules: dict[str, Thing] = {}
        self._called: set[ast.AST] = set()
        self._active: list[ast.AST] = []

    def run(self) -> None:
        while self._files:
            self._run_file(next(iter(self._files)))
        # Snippets leave their callers out, and libraries call what they are handed. Those that take
        # no argument go first, since they may call the others with real values.
        while uncalled := [each for each in self.functions if each.node not in self._called]:
            self.spend(len(self.functions) // 16)
            function = min(uncalled, key=_likely_order)
            given = command_line.parsed(self.doings.calls, self._flags, decorators_only=True)
            self._invoke(function, [], given)

    def import_module(self, name: str) -> Thing:
        last = name.rpartition(".")[2]
        for file in self._files:
            if PurePath(file).name == f"{last}.py" and name.partition(".")[0] not in _LIBRARIES:
                self._run_file(file)
                break
        return self._modules.setdefault(last, Thing(last))

    def call(self, callee: Any, arguments: list[Any], keywords: Options, place: Place) -> Any:
        if isinstance(callee, Function):
            return self._invoke(callee, arguments, keywords)
        if isinstance(callee, Class):
            return self._instance(callee, arguments, keywords, place)
        if not isinstance(callee, Thing):
            return Thing()
        if (result := self._reflect(callee, arguments, keywords, place)) is not library.NOT_KNOWN:
            return result
        if (
            result := library.function_result(callee, arguments, keywords, self.host)
        ) is not library.NOT_KNOWN:
            return self._invoke(result, [], Options()) if isinstance(result, Function) else result
        if callee.arguments is not None:
            # An object is called, as a tokenizer is.
            made = Thing("__call__", callee, arguments, keywords, place)
        else:
            made = Thing(callee.name, callee.owner, arguments, keywords, place)
        self.doings.calls.append(made)
        return made

    def _reflect(self, callee: Thing, arguments: list[Any], keywords: Options, place: Place) -> Any:
        """Functions whose results depend on the program's own state."""
        first, second = [*arguments, None, None][:2]
        if callee.name == "getenv":
            return library.method_result(self.doings.environment, "get", arguments, keywords, place)
        if callee.name == "getattr" and isinstance(second, str):
            return self.attribute(first, second)
        if callee.name == "setattr" and isinstance(first, Thing) and isinstance(second, str):
            return first.options.put(second, arguments[2] if arguments[2:] else Thing(), place)
        if callee.name == "partial" and isinstance(first, Function):
            self._invoke(first, arguments[1:], keywords)
        if callee.name == "map" and isinstance(first, Function):
            extra = keywords.get("fn_kwargs")
            self._invoke(first, [], extra if isinstance(extra, Options) else Options())
        parser = callee.owner
        if parser is not None and callee.name in _DATACLASS_PARSERS:
            self.doings.calls.append(Thing("parse_dataclasses", parser, [], place=place))
            kinds = parser.given(0, "dataclass_types")
            kinds = kinds if isinstance(kinds, list | tuple) else [kinds]
            return [self._from_flags(kind, place) for kind in kinds]
        if callee.name in ("parse_args", "parse_known_args"):
            self.spend(len(self.doings.calls) // 16)
            namespace = Thing("Namespace", None, [], command_line.parsed(self.doings.calls, self._flags))
            self.doings.variables.merge(namespace.options)
            return namespace if callee.name == "parse_args" else (namespace, [])
        return library.NOT_KNOWN

    def _from_flags(self, kind: Any, place: Place) -> Any:
        self.spend(len(self._flags) // 16)
        return self.call(kind, [], Options().merge(self._flags), place)

    def _run_file(self, file: str) -> None:
        outer = self.scope, self.passage
        self.scope = ChainMap()
        for code in self._files.pop(file):
            self.passage = code.passage
            for statement in code.statements:
                # One by one, since a `return` whose `def` was lost must not end the snippet.
                self.block([statement])
        if (name := PurePath(file).stem) not in _LIBRARIES:
            self._modules.setdefault(name, Thing(name)).options.update(self.scope)
        self.scope, self.passage = outer

    def _instance(self, kind: Class, arguments: list[Any], keywords: Options, place: Place) -> Thing:
        self.spend(len(kind.options) // 16)
        name, owner = (base.name, base.owner) if (base := kind.library_base) else (kind.name, kind)
        made = Thing(name, owner, arguments, Options().merge(kind.options), place)
        made.options.update(zip(kind.fields, arguments, strict=False))
        made.options.merge(keywords)
        self.doings.calls.append(made)
        if isinstance(start := self.attribute(made, "__init__"), Function):
            self._invoke(start, arguments, keywords)
        elif isinstance(finish := self.attribute(made, "__post_init__"), Function):
            self._invoke(finish, [], Options())
        return made

    def _invoke(self, function: Function, arguments: list[Any], keywords: Options) -> Any:
        node = function.node
        self._called.add(node)
        if node in self._active or len(self._active) >= _MOST_NESTED_CALLS:
            return Thing()
        outer = self.scope, self.passage, self.possible_returns
        self.scope, self.passage, self.possible_returns = function.scope.new_child(), function.passage, []
        self._active.append(node)
        is_method = function.bound is not None and not function.is_static
        self._bind(node.args, [function.bound, *arguments] if is_method else arguments, keywords)
        if isinstance(node, ast.Lambda):
            results = [self.value(node.body)]
        else:
            results = [returned.value] if (returned := self.block(node.body)) else []
        result, *others = [*results, *self.possible_returns] or [None]
        for other in others:
            result = either(result, other)
        self._active.pop()
        self.scope, self.passage, self.possible_returns = outer
        return result

    def _bind(self, parameters: ast.arguments, arguments: list[Any], keywords: Options) -> None:
        positional = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
        named = [each.arg for each in parameters.kwonlyargs]
        self.spend(len(positional) + len(named))
        defaults: dict[str, ast.expr | None] = dict(
            zip(positional[::-1], parameters.defaults[::-1], strict=False)
        )
        defaults |= dict(zip(named, parameters.kw_defaults, strict=True))
        given = {**keywords, **dict(zip(positional, arguments, strict=False))}
        for name in (*positional, *named):
            if name in given:
                self.scope[name] = given[name]
            else:
                self.scope[name] = self.value(defaults[name]) if defaults.get(name) else Thing(name)
        if parameters.vararg:
            self.scope[parameters.vararg.arg] = tuple(arguments[len(positional) :])
        if parameters.kwarg:
            rest = self.scope[parameters.kwarg.arg] = Options().merge(keywords)
            for name in (*positional, *named):
                rest.pop(name, None)


# A script that is itself called trl.py does not take that library's place.
_LIBRARIES = ("torch", "transformers", "peft", "trl", "os", "datasets")


def _likely_order(function: Function) -> tuple[bool, int]:
    parameters = function.node.args
    return getattr(function.node, "name", "") not in ("main", "train"), len(parameters.args) - len(
        parameters.defaults
    )
