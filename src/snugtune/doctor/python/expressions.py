"""The values of expressions, as far as they can be known without running anything."""

import ast
import operator
from collections import ChainMap
from dataclasses import dataclass, field, replace
from typing import Any

from snugtune.doctor.python import library
from snugtune.doctor.python.operators import LONGEST, attempt, bounded, combine, compare, either, truth
from snugtune.doctor.values import SCALARS, Options, Passage, Place, Store, Thing

Scope = ChainMap[str, Any]
_MOST_STEPS, _MOST_DEPTH, _MOST_ITEMS = 100_000, 100, 64
# JSON's words are here so that a pasted config reads as a dict.
_CONSTANTS = {"true": True, "false": False, "null": None, "__name__": "__main__"}


class ExhaustedError(Exception):
    """The script takes more following than any real one does."""


@dataclass(eq=False, repr=False)
class Function:
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Scope
    passage: Passage
    # For a method, the object that it was taken from.
    bound: Thing | None = None
    is_static: bool = False


@dataclass
class Doings:
    """What the script would do with its libraries, in order."""

    calls: list[Thing] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    dicts: list[Options] = field(default_factory=list)
    imports: list[Thing] = field(default_factory=list)
    # The last value of each variable or declared flag, in any scope.
    variables: Options = field(default_factory=Options)
    environment: Options = field(default_factory=Options)
    # Whether the label that carries no loss is mentioned anywhere.
    masks_labels: bool = False
    is_cut_short: bool = False


class Evaluator:
    def __init__(self, host: library.Host) -> None:
        self.host, self.doings = host, Doings()
        self.passage = Passage("", "")
        self.scope: Scope = ChainMap()
        self._undefined: dict[str, Thing] = {}
        self._steps = self._depth = 0

    def call(self, callee: Any, arguments: list[Any], keywords: Options, place: Place) -> Any:
        raise NotImplementedError

    def assign(self, target: ast.expr, value: Any) -> None:
        raise NotImplementedError

    def define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> Function:
        raise NotImplementedError

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise ExhaustedError

    def place(self, node: Any) -> Place:
        return self.passage.at(node.lineno)

    def value(self, node: ast.expr | None) -> Any:
        self.spend()
        if node is None or self._depth >= _MOST_DEPTH:
            return None if node is None else Thing()
        self._depth += 1
        try:
            result = self._value(node)
        finally:
            self._depth -= 1
        # Whatever is done with a large value takes time in line with its size.
        self.spend(len(result) // 16 if isinstance(result, list | tuple | Options) else 0)
        return result

    def attribute(self, owner: Any, name: str) -> Any:
        if not isinstance(owner, Thing):
            # Config objects are often dicts whose keys are read as attributes.
            return owner.get(name, Thing(name)) if isinstance(owner, Options) else Thing(name)
        found = library.attribute(owner, name, self.host, self.doings.environment)
        if isinstance(found, Function) and owner.arguments is not None:
            return replace(found, bound=owner)
        return found

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return bounded(value)
            case ast.Name(name) if name in self.scope:
                return self.scope[name]
            case ast.Name(name):
                return _CONSTANTS.get(name, self._undefined.setdefault(name, Thing(name)))
            case ast.Attribute(owner, name):
                return self.attribute(self.value(owner), name)
            case ast.Subscript(owner, index):
                return self._item(self.value(owner), index)
            case ast.Call():
                return self._call(node)
            case ast.BinOp(left, operation, right):
                return combine(operation, self.value(left), self.value(right))
            case ast.UnaryOp(ast.Not(), operand):
                return Thing() if (known := truth(self.value(operand))) is None else not known
            case ast.UnaryOp(sign, operand):
                signed = operator.neg if isinstance(sign, ast.USub) else operator.pos
                return attempt(signed, self.value(operand))
            case ast.BoolOp(joiner, operands):
                return self._short_circuit(operands, stops_at=isinstance(joiner, ast.Or))
            case ast.Compare(left, operations, rights):
                values = [self.value(each) for each in (left, *rights)]
                results = list(map(compare, operations, values, values[1:]))
                return Thing() if any(isinstance(each, Thing) for each in results) else all(results)
            case ast.IfExp(test, body, otherwise):
                if (known := truth(self.value(test))) is None:
                    return either(self.value(body), self.value(otherwise))
                return self.value(body if known else otherwise)
            case ast.List(items) | ast.Set(items):
                return self._items(items)
            case ast.Tuple(items):
                return tuple(self._items(items))
            case ast.Dict(keys, items):
                return self._dict(keys, items)
            case ast.JoinedStr(parts):
                texts = [self.value(part) for part in parts]
                is_known = all(isinstance(text, SCALARS) for text in texts)
                return bounded("".join(map(str, texts[:_MOST_ITEMS]))) if is_known else Thing()
            case ast.FormattedValue(inner) | ast.Await(inner):
                return self.value(inner)
            case ast.NamedExpr(target, inner):
                self.assign(target, result := self.value(inner))
                return result
            case ast.Lambda():
                return self.define(node)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node)
        return Thing()

    def _call(self, node: ast.Call) -> Any:
        method = node.func.attr if isinstance(node.func, ast.Attribute) else None
        owner = self.value(node.func.value if isinstance(node.func, ast.Attribute) else node.func)
        arguments, keywords = self._items(node.args), Options()
        for keyword in node.keywords:
            value = self.value(keyword.value)
            if keyword.arg is not None:
                keywords.put(keyword.arg, value, self.place(keyword))
            elif isinstance(value, Options):
                keywords.merge(value)
            else:
                keywords.put("**", Thing(), self.place(keyword))
        if method and isinstance(owner, str | list | Options):
            return library.method_result(owner, method, arguments, keywords, self.place(node))
        callee = self.attribute(owner, method) if method else owner
        return self.call(callee, arguments, keywords, self.place(node))

    def _item(self, owner: Any, index: ast.expr) -> Any:
        if isinstance(index, ast.Slice):
            key: Any = slice(*(self.value(each) for each in (index.lower, index.upper, index.step)))
        else:
            key = self.value(index)
        if isinstance(owner, Thing):
            return owner.member(key if isinstance(key, str) else "")
        if isinstance(owner, Options):
            return owner.get(key, Thing()) if isinstance(key, SCALARS) else Thing()
        return attempt(operator.getitem, owner, key)

    def _items(self, nodes: list[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes[:LONGEST]:
            value = self.value(node.value if isinstance(node, ast.Starred) else node)
            is_spread = isinstance(node, ast.Starred) and isinstance(value, list | tuple)
            items += value if is_spread else [value]
        return items[:LONGEST]

    def _dict(self, keys: list[ast.expr | None], items: list[ast.expr]) -> Options:
        entries = Options()
        for key_node, item in zip(keys, items, strict=True):
            key, value = self.value(key_node), self.value(item)
            if key_node is None:
                entries.merge(value if isinstance(value, Options) else {"**": Thing()})
            elif isinstance(key, SCALARS):
                entries.put(key, value, self.place(key_node))
        self.doings.dicts.append(entries)
        return entries

    def _short_circuit(self, operands: list[ast.expr], stops_at: bool) -> Any:
        undecided = None
        for operand in operands:
            known = truth(value := self.value(operand))
            if known is stops_at:
                # `unknown or 512` may be either, but `unknown and False` is false.
                return value if undecided is None or isinstance(value, bool) else undecided
            undecided = value if known is None else undecided
        return value if undecided is None else undecided

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Any:
        loop, outer = node.generators[0], self.scope
        items = self.value(loop.iter)
        is_known = (
            isinstance(items, list | tuple | range) and not items[_MOST_ITEMS:] and not node.generators[1:]
        )
        found, entries, self.scope = [], Options(), outer.new_child()
        for item in items if is_known else [Thing()]:
            self.assign(loop.target, item)
            tests = [truth(self.value(test)) for test in loop.ifs]
            is_known &= None not in tests
            if False in tests:
                continue
            if not isinstance(node, ast.DictComp):
                found.append(self.value(node.elt))
            elif isinstance(key := self.value(node.key), SCALARS):
                entries.put(key, self.value(node.value), self.place(node))
        self.scope = outer
        if not is_known:
            return Thing(arguments=found)
        return entries if isinstance(node, ast.DictComp) else found
