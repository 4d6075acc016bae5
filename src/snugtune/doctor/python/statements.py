"""Following statements: assignments, branches, and the script's own functions and classes."""

import ast
from collections import ChainMap
from dataclasses import dataclass
from typing import Any

from snugtune.doctor.python.expressions import Evaluator, Function
from snugtune.doctor.python.library import Host
from snugtune.doctor.python.operators import combine, either, truth
from snugtune.doctor.values import SCALARS, Options, Store, Thing

_MOST_NESTED_BLOCKS, _MOST_ROUNDS = 40, 32


@dataclass
class Returned:
    value: Any


class Class(Thing):
    """One of the script's own. Its options are its attributes, and `library_base` is what it extends."""

    library_base: Thing | None = None
    fields: tuple[str, ...] = ()


class Follower(Evaluator):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.functions: list[Function] = []
        # What the current function returns on branches that may or may not be taken.
        self.possible_returns: list[Any] = []
        self._blocks = 0

    def import_module(self, name: str) -> Thing:
        raise NotImplementedError

    def define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> Function:
        self.functions.append(Function(node, self.scope, self.passage))
        return self.functions[-1]

    def block(self, statements: list[ast.stmt]) -> Returned | None:
        if self._blocks >= _MOST_NESTED_BLOCKS:
            return None
        self._blocks += 1
        try:
            return next(filter(None, map(self._statement, statements)), None)
        finally:
            self._blocks -= 1

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                is_global = f"global {name}" in self.scope.maps[0]
                self.scope.maps[-1 if is_global else 0][name] = value
                self.doings.variables.put(name, value, self.place(target))
            case ast.Tuple(targets) | ast.List(targets):
                known = value if isinstance(value, list | tuple) else ()
                for index, each in enumerate(targets):
                    self.assign(each, known[index] if index < len(known) else Thing())
            case ast.Attribute(owner, name):
                self.store(self.value(owner), name, value, target)
            case ast.Subscript(owner, index):
                self.store(self.value(owner), self.value(index), value, target)

    def store(self, owner: Any, name: Any, value: Any, node: ast.AST) -> None:
        entries = owner.options if isinstance(owner, Thing) else owner
        if isinstance(entries, Options) and isinstance(name, SCALARS):
            entries.put(name, value, self.place(node))
        self.doings.stores.append(
            Store(owner, name if isinstance(name, str) else "", value, self.place(node))
        )

    def _statement(self, node: ast.stmt) -> Returned | None:
        self.spend()
        match node:
            case ast.Expr(value):
                self.value(value)
            case ast.Assign(targets, value):
                result = self.value(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target, _, value) if value is not None:
                self.assign(target, self.value(value))
            case ast.AugAssign(target, operation, value):
                self.assign(target, combine(operation, self.value(target), self.value(value)))
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.Global(names):
                self.scope.update({f"global {name}": True for name in names})
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                # For what they declare, such as click's options.
                decorators = [getattr(self.value(each), "name", "") for each in node.decorator_list]
                function = self.define(node)
                function.is_static = "staticmethod" in decorators
                self.scope[node.name] = function
            case ast.ClassDef():
                self.scope[node.name] = self._class(node)
            case ast.Return(value):
                return Returned(self.value(value))
            case ast.If(test, body, otherwise):
                known = truth(self.value(test))
                return (
                    self._both(body, otherwise) if known is None else self.block(body if known else otherwise)
                )
            case ast.For():
                self._loop(node)
            case ast.While(_, body):
                self._both(body, [])
            case ast.With(items, body):
                for item in items:
                    manager = self.value(item.context_expr)
                    if item.optional_vars is not None:
                        self.assign(item.optional_vars, manager)
                return self.block(body)
            case ast.Try(body, _, otherwise, last):
                return self.block([*body, *otherwise, *last])
            case ast.Match(subject, cases):
                return self._match(self.value(subject), cases)
        return None

    def _both(self, body: list[ast.stmt], otherwise: list[ast.stmt]) -> Returned | None:
        """Follows both branches, and keeps no constant on which they disagree."""
        variables = self.scope.maps[0]
        self.spend(len(variables) // 16)
        before = dict(variables)
        first, after_first = self.block(body), dict(variables)
        variables.update(before)
        second = self.block(otherwise)
        if first and second:
            return Returned(either(first.value, second.value))
        if early := first or second:
            self.possible_returns.append(early.value)
        for name, value in after_first.items() if not first else ():
            if variables[name] is not value:
                variables[name] = value if second else either(value, variables[name])
        return None

    def _loop(self, node: ast.For) -> None:
        """A short list is followed item by item. Any other loop is followed once."""
        items = self.value(node.iter)
        if isinstance(items, range) and "epoch" in getattr(node.target, "id", "").lower():
            self.store(None, "epochs", items.stop - items.start, node)
        for item in items[:_MOST_ROUNDS] if isinstance(items, list | tuple) else [Thing()]:
            self.assign(node.target, item)
            if returned := self.block(node.body):
                self.possible_returns.append(returned.value)

    def _match(self, subject: Any, cases: list[ast.match_case]) -> Returned | None:
        for case in cases:
            wanted = self.value(case.pattern.value) if isinstance(case.pattern, ast.MatchValue) else Thing()
            is_decided = isinstance(subject, SCALARS) and isinstance(wanted, SCALARS)
            if isinstance(case.pattern, ast.MatchAs) and isinstance(subject, SCALARS):
                return self.block(case.body)
            if is_decided and wanted == subject:
                return self.block(case.body)
            if not is_decided:
                self._both(case.body, [])
        return None

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                self.scope[alias.asname or name] = self.import_module(name)
            elif alias.name == "*":
                self.scope.update(self.import_module(node.module or "").options)
            else:
                module = self.import_module(node.module or "")
                self.scope[alias.asname or alias.name] = self.attribute(module, alias.name)
                self.doings.imports.append(Thing(alias.name, module, place=self.place(alias)))

    def _class(self, node: ast.ClassDef) -> Class:
        made, outer = Class(node.name), self.scope
        for base in map(self.value, node.bases):
            if isinstance(base, Class):
                made.options.merge(base.options)
                made.library_base, made.fields = base.library_base, base.fields
            elif isinstance(base, Thing):
                made.library_base = base
        self.scope = ChainMap({}, *outer.maps)
        for statement in node.body:
            self.block([statement])
            for name in self.scope.maps[0]:
                self.spend()
                if made.options.get(name, made) is not (value := self.scope[name]):
                    made.options.put(name, value, self.place(statement))
            if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
                made.fields = (*made.fields, statement.target.id)
        self.scope = outer
        return made
