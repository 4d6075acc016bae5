"""The Python in a text that may also hold prose, magics, tracebacks and broken indentation."""

import ast
import re
import warnings
from itertools import islice
from typing import NamedTuple

_MOST_STATEMENT_LINES = 400
# Salvaging tries the same lines in several ways. It may parse a text a few times over, and a short one more often.
_MOST_PASSES, _SHORT_TEXT_PASSES, _FREE_PARSING = 4, 30, 300_000
_TYPOGRAPHY = str.maketrans("“”„‘’\xa0\u2003\u2212", '"""\'\'  -', "\u200b\ufeff")
# A quotation mark of a forum or a prompt of an interpreter, before the code.
_MARGIN = re.compile(r"^(?:>>> |\.\.\. (?=\s*\S)|(?:> ?){1,4}|In ?\[[\d ]{0,6}\]: ?)")
_ELISION = re.compile(
    r"(?<=[,(]) {0,4}(?:\.\.\.|…),?(?= {0,4}\))|^ {0,40}(?:\.\.\.|…),? {0,4}$|^ {0,40}// .*"
)
_FRAME = re.compile(r'\s*File "[^"]*", (?:line \d+|in )')
_TOKEN = re.compile(r"""'''|\"\"\"|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|#.*|[()\[\]{}]|["'].*""")
# Where code starts in a line of prose.
_INLINE = re.compile(r"(?:: |`)(?=\w{1,80} ?= ?[\w.]{1,200}\(|[\w.]{1,200}\((?:\w{1,80}=|$))")
_SAID = re.compile(
    r"""\b(\w{1,80})(?: ?= ?|: | is )(\d[\d.e-]{0,12}(?<!\D)(?![\w,]\w|\w)|True|False|"[\w./-]+")"""
)
_LONGEST_PROSE = 2000
_CLAUSE = re.compile(r"(?:else|elif|except|finally)\b")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Salvage(NamedTuple):
    statements: list[ast.stmt]
    # The text with its Python and comments blanked, line for line.
    rest: str


def salvage(text: str) -> Salvage:
    whole = _parse(text)
    if whole is not None and not any(map(_is_prose, whole)):
        return Salvage(whole, text if all(map(_is_record, whole)) else "")
    return _Salvager(text).run()


def constants_first(statements: list[ast.stmt], prose: str) -> list[ast.stmt]:
    """A post may give its settings below the code that uses them, or in a sentence."""
    used = {node.id for each in statements for node in ast.walk(each) if isinstance(node, ast.Name)}
    said = [
        ast.increment_lineno(statement, prose.count("\n", 0, match.start()))
        for match in islice(_SAID.finditer(prose), 100)
        for statement in (match[1] in used and _parse(f"{match[1]} = {match[2]}")) or ()
    ]
    first: dict[str, ast.stmt] = {}
    for statement in (*statements, *said):
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                called = (node.func for node in ast.walk(value) if isinstance(node, ast.Call))
                if all(getattr(each, "id", "").endswith(("Config", "Arguments", "dict")) for each in called):
                    first.setdefault(name, statement)
    return [*first.values(), *statements]


def _parse(text: str) -> list[ast.stmt] | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _is_prose(statement: ast.stmt) -> bool:
    """`Killed` and `num_processes: 8` happen to be valid Python."""
    if isinstance(statement, ast.Expr):
        return not isinstance(statement.value, ast.Call | ast.Dict | ast.Constant | ast.Await)
    return isinstance(statement, ast.AnnAssign) and statement.value is None


def _is_record(statement: ast.stmt) -> bool:
    """A bare dict is a config, or a line of a trainer's log."""
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Dict)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


class _Salvager:
    def __init__(self, text: str) -> None:
        self._rest = [_MARGIN.sub("", line) for line in text.translate(_TYPOGRAPHY).split("\n")]
        self._lines = [_ELISION.sub("", line.expandtabs(4)) for line in self._rest]
        self._budget = min(_FREE_PARSING, _SHORT_TEXT_PASSES * len(text)) + _MOST_PASSES * len(text)
        for index, line in enumerate(self._rest):
            if line.lstrip().startswith("#") and not line.startswith("#SBATCH"):
                self._rest[index] = ""
            elif line.lstrip().startswith(("!", "%")) and not line.lstrip().startswith(("!=", "% ")):
                # A magic may be the only statement in its block.
                self._lines[index] = " " * _indent(self._lines[index]) + "pass"
            elif index and _FRAME.match(self._rest[index - 1]) and line.startswith("    "):
                # A traceback quotes other people's code.
                self._lines[index] = ""

    def run(self) -> Salvage:
        statements: list[ast.stmt] = []
        start = 0
        while start < len(self._lines) and self._budget > 0:
            found, end = self._statement(start) if self._lines[start].strip() else ([], start + 1)
            prose = ""
            if not found and (inline := _INLINE.search(self._lines[start][:_LONGEST_PROSE])):
                prose = self._rest[start]
                self._lines[start] = self._lines[start][inline.end() :].partition("`")[0]
                found, end = self._statement(start)
            statements += [ast.increment_lineno(statement, start) for statement in found]
            for index in range(start, end) if not all(map(_is_record, found)) else ():
                if self._lines[index].strip() != "pass":
                    self._rest[index] = prose if index == start else ""
            start = end
        return Salvage(statements, "\n".join(self._rest))

    def _statement(self, start: int) -> tuple[list[ast.stmt], int]:
        """The statements that start on this line, if any, and the line after them."""
        end, unclosed = self._logical_line(start, len(self._lines))
        head = "\n".join(self._lines[start:end]).strip().strip("`")
        if not unclosed and (found := self._code(head)):
            return found, end
        if not unclosed and (head.startswith("@") or re.search(r":\s*(?:#.*)?$", head[-200:])):
            return self._compound(start, end, head)
        if not re.match(r"(?:[\w.]{1,80} ?= ?)?[\w.]{0,200}[({]", head):
            return [], start + 1
        if not unclosed and end - start > 2:
            # A slip in one line of a call, or a placeholder, leaves the other lines readable.
            first, *inner, last = self._lines[start:end]
            mended = [first.strip(), *map(self._argument, inner), last]
            if found := self._code("\n".join(mended)):
                return found, end
        # A call that was cut off still shows the arguments before that.
        best: tuple[list[ast.stmt], int] = [], start + 1
        for stop in range(start + 1, end + 1):
            closers = self._logical_line(start, stop)[1]
            if found := self._code("\n".join(self._lines[start:stop]).strip() + "\n" + closers):
                best = found, stop
            elif stop - best[1] > 3 or self._budget <= 0:
                break
        return best

    def _argument(self, line: str) -> str:
        if not (keyword := re.match(r"\s*(\w+) ?=", line)):
            return ""
        text = line.partition(" #")[0].strip().rstrip(",")
        return f"{text}," if self._code(f"f({text})") else f"{keyword[1]}=unreadable,"

    def _compound(self, start: int, end: int, head: str) -> tuple[list[ast.stmt], int]:
        margin, stop = _indent(self._lines[start]), end
        while stop < len(self._lines) and self._budget > 0:
            line = self._lines[stop]
            follows_decorator = self._lines[stop - 1].lstrip().startswith("@")
            is_inside = _indent(line) > margin or not line.strip() or line.lstrip().startswith("#")
            if not (is_inside or follows_decorator or _CLAUSE.match(line, margin)):
                break
            stop = self._logical_line(stop, len(self._lines))[0]
        block = "\n".join(line[min(margin, _indent(line)) :] for line in self._lines[start:stop])
        if found := self._code(block):
            return found, stop
        # The body has lost its indentation, and is followed as it comes. Only the defaults are worth keeping.
        match self._code(f"{head}\n pass"):
            case [ast.FunctionDef(args=parameters)]:
                pairs = zip(parameters.args[::-1], parameters.defaults[::-1], strict=False)
                return [
                    ast.copy_location(ast.Assign([ast.Name(name.arg)], default), default)
                    for name, default in pairs
                ], end
        return [], start + 1

    def _code(self, text: str) -> list[ast.stmt]:
        self._budget -= len(text) + 20
        found = _parse(text) or []
        return [] if all(map(_is_prose, found)) else found

    def _logical_line(self, start: int, limit: int) -> tuple[int, str]:
        """The line after the one on which this line's brackets close, and what would close them if none does."""
        opened: list[str] = []
        quote = ""
        limit = min(limit, start + _MOST_STATEMENT_LINES)
        for index in range(start, limit):
            line, position = self._lines[index], 0
            self._budget -= len(line) // 4 + 1
            while position >= 0:
                if quote:
                    position = line.find(quote, position)
                    position, quote = (position + 3, "") if position >= 0 else (position, quote)
                elif token := _TOKEN.search(line, position):
                    position = token.end()
                    quote = token[0] if token[0] in ("'''", '"""') else ""
                    if token[0] in _CLOSERS:
                        opened.append(_CLOSERS[token[0]])
                    elif opened and token[0] in _CLOSERS.values():
                        opened.pop()
                else:
                    break
            if not (opened or quote or line.endswith("\\")):
                return index + 1, ""
        return limit, quote + "".join(reversed(opened))
