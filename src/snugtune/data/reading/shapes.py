"""The ways in which a row becomes a record."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from snugtune.data.reading import names
from snugtune.data.reading.container import Fields
from snugtune.data.reading.json_values import unpacked
from snugtune.data.reading.languages import language
from snugtune.data.reading.limits import BadRow
from snugtune.data.reading.messages import as_turns, finished, read_tools, read_turns, require_whole, truth
from snugtune.data.reading.tally import Tally
from snugtune.data.reading.template import Field, Template
from snugtune.data.records import Message, Record, trained_from
from snugtune.spec.using import PromptForm


class Shape(ABC):
    description: str
    # The columns that it reads, or None where the others are only the format's own bookkeeping.
    used: list[str] | None = None
    prompt_form: PromptForm | None = None
    # Of a translation: the source's language and field, and the target's.
    sides: tuple[tuple[str, str], ...] = ()
    # The column that says whether a row's answer is a good one.
    label: str | None = None
    has_pairs = False
    # What the records are for.
    objective = "auto"

    @abstractmethod
    def records(self, rows: Iterable[Fields], tally: Tally) -> Iterator[Record]:
        """`tally` points at each row while it is being read."""


class RowShape(Shape):
    """One record from each row."""

    def records(self, rows: Iterable[Fields], tally: Tally) -> Iterator[Record]:
        for row in rows:
            try:
                record = self.record(row, tally)
                is_good = truth(names.lookup(row, self.label)) if self.label else True
                if is_good is None and self.objective == "kto":
                    raise BadRow(f"its {self.label!r} is neither true nor false")
                record = replace(record, row=row) if self.objective == "grpo" else record
                yield replace(record, is_rejected=True) if is_good is False else record
            except BadRow as reason:
                tally.broken(reason)

    @abstractmethod
    def record(self, row: Fields, tally: Tally) -> Record: ...


class Text(RowShape):
    def __init__(self, text: Template) -> None:
        self._text = text
        self.description = f"plain text from {text}"
        self.used = [field.steps[0] for field in text.fields]

    def record(self, row: Fields, tally: Tally) -> Record:
        text = self._text.render(row, tally)
        if not text.strip():
            raise BadRow(f"the text {self._text} is empty")
        return Record(tally.container.name, tally.line, text=text)


class Chat(RowShape):
    def __init__(self, turns: Field, columns: list[str], style: str = "chat messages") -> None:
        self._turns = turns
        extras = names.named(columns, names.SYSTEM | names.TOOLS)
        self.description = f"{style} from {turns.name!r}" + _with(extras)
        self.used = [turns.steps[0], *extras]

    def record(self, row: Fields, tally: Tally) -> Record:
        turns = self._turns.get(row)
        if not turns:
            raise BadRow(f"the conversation {self._turns.name!r} is empty")
        return _conversation(row, read_turns(turns, tally), tuple(row), self._turns, tally)


class Exchange(RowShape):
    """A prompt and its answer, either of which may be messages, after any system text and history."""

    def __init__(self, prompt: Template, answer: Template, columns: list[str], *, add_context: bool) -> None:
        self._prompt, self._answer, self._add_context = prompt, answer, add_context
        main = [field.steps[0] for field in prompt.fields + answer.fields]
        self._taken = {names.fold(name) for name in main}
        # Optional columns are looked for in every row, since the first rows may all lack them.
        self._optional = lru_cache(maxsize=256)(self._find_optional)
        context, others = self._optional(tuple(columns))
        joined = "".join(f" + {column!r}" for column in context)
        self.description = f"prompt {prompt}{joined} and answer {answer}" + _with(others)
        self.used = [*main, *context, *others]
        self.prompt_form = PromptForm(template=prompt.text, context=tuple(context))
        sides = tuple((field.steps[-1], field.name) for field in prompt.fields + answer.fields)
        self.sides = sides if len(sides) == 2 and all(language(name) for name, _ in sides) else ()

    def record(self, row: Fields, tally: Tally) -> Record:
        context, others = self._optional(tuple(row))
        prompt = _side(self._prompt, row, tally)
        if isinstance(prompt, str):
            for column in context:
                if (text := tally.text(row[column])).strip():
                    prompt = f"{prompt}\n\n{text}" if prompt.strip() else text
            if not prompt.strip():
                raise BadRow(f"the prompt {self._prompt} is empty")
        answer = _side(self._answer, row, tally)
        if isinstance(answer, str) and not answer.strip():
            raise BadRow(f"the answer {self._answer} is empty")
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        answered = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        if isinstance(prompt, str) and isinstance(answer, str) and not others:
            return Record(tally.container.name, tally.line, (asked[0], answered[0]))
        # The chosen side of a preference pair often repeats the prompt.
        if answered[0]["role"] in ("system", "user") and (ends := _repeats(answered, asked[-1])):
            said = [each["content"] for each in answered[:ends]]
            asked, answered = (
                [each for each in asked if each["content"] not in said] + answered[:ends],
                answered[ends:],
            )
        messages = [*trained_from(asked, len(asked)), *answered]
        for column in names.named(others, names.HISTORY):
            if _is_filled(history := unpacked(row[column])):
                messages = read_turns(history, tally) + messages
        return _conversation(row, messages, others, self._prompt.only_field, tally)

    def _find_optional(self, columns: tuple[str, ...]) -> tuple[list[str], list[str]]:
        free = [
            c for c in columns if names.fold(c) not in self._taken and names.meaning(c) not in self._taken
        ]
        context = names.named(free, names.CONTEXT) if self._add_context else []
        # Sorted, so that the order of a file's columns does not change its examples.
        return sorted(context, key=names.fold), names.named(free, names.SYSTEM | names.HISTORY | names.TOOLS)


def _repeats(messages: list[Message], question: Message) -> int:
    """How many turns it takes to reach this question, or 0."""
    asked = (
        at
        for at, each in enumerate(messages, 1)
        if each["role"] == "user" and each["content"].strip() == question["content"].strip()
    )
    return max(asked, default=0)


def _side(template: Template, row: Fields, tally: Tally) -> str | list[Message]:
    if template.only_field is None:
        return template.render(row, tally)
    require_whole(value := template.only_field.get(row))
    # Text that holds one JSON object is an answer in JSON, even if that object has a role.
    turns = None if isinstance(value, str) and not value.startswith("[") else as_turns(value)
    return read_turns(turns, tally) if turns else tally.text(value)


def _conversation(
    row: Fields, messages: list[Message], columns: Iterable[str], turns: Field | None, tally: Tally
) -> Record:
    for column in names.named(columns, names.SYSTEM):
        text = tally.text(row[column])
        if not messages or messages[0]["role"] != "system":
            messages = [{"role": "system", "content": text}, *messages]
        elif text.strip() not in messages[0]["content"]:
            tally.count("unused-fields", f": {column!r}, since the conversation has a system turn of its own")
    # Schemas may be in columns, in turns, or beside turns that lie inside a column.
    given = [row[column] for column in names.named(columns, names.TOOLS)]
    given += [message.pop("tools") for message in messages if "tools" in message]
    if turns and len(turns.steps) > 1:
        given += [Field("", (*turns.steps[:-1], name)).find(row) for name in sorted(names.TOOLS)]
    tools = [
        tool
        for value in given
        if value is not names.MISSING and _is_filled(value)
        for tool in read_tools(value)
    ]
    distinct = tuple({repr(tool): tool for tool in tools}.values())
    return Record(tally.container.name, tally.line, finished(messages, tally), distinct)


def _is_filled(value: Any) -> bool:
    # NaN, which differs from itself, is how pandas leaves a cell empty.
    return bool(value) and value == value


def _with(columns: list[str]) -> str:
    return f", with {names.listed(columns)}" if columns else ""
