"""Work out the shape of the data from a sample of its rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from snugtune.data.reading import advice, names
from snugtune.data.reading.container import Container, Fields
from snugtune.data.reading.feedback import Pairs, Prompts
from snugtune.data.reading.json_values import unpacked
from snugtune.data.reading.languages import language, task_prefix
from snugtune.data.reading.messages import as_turns, truth
from snugtune.data.reading.shapes import Chat, Exchange, Shape, Text
from snugtune.data.reading.template import Field, Template
from snugtune.data.reading.trees import FlatTrees, NestedTrees
from snugtune.spec.errors import InputError, did_you_mean


class Sample:
    def __init__(self, container: Container, rows: list[Fields]) -> None:
        self.container, self.rows = container, rows
        # Rival columns that are equal in these rows, and must be in all.
        self.twins: list[list[str]] = []
        spellings: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for row in rows:
            # Spellings of one name are one column, unless a single row holds both.
            keys = Counter(map(names.fold, row))
            for column in row:
                counts[
                    spellings.setdefault(names.fold(column), column)
                    if keys[names.fold(column)] == 1
                    else column
                ] += 1
        self.columns = list(counts)
        # A stray key in a few rows must not decide the shape.
        self.usual = [column for column in counts if 2 * counts[column] >= len(rows)] or self.columns

    def values(self, field: Field) -> list[Any]:
        found = (field.find(row) for row in self.rows)
        return [value for value in found if value is not names.MISSING and value is not None and value != ""]

    def mostly(self, column: str | Field, test: Callable[[Any], Any]) -> bool:
        values = self.values(Field.column(column) if isinstance(column, str) else column)
        return bool(values) and 2 * sum(bool(test(value)) for value in values) >= len(values)

    def one_of(self, columns: list[str]) -> str | None:
        if len(columns) > 1 and all(are_equal(row, columns) for row in self.rows):
            self.twins.append(columns)
        return columns[0] if len(columns) == 1 or columns in self.twins else None

    def has(self, *meanings: str) -> bool:
        return all(names.named(self.columns, {meaning}) for meaning in meanings)


def are_equal(row: Fields, columns: list[str]) -> bool:
    return all(names.lookup(row, each) == names.lookup(row, columns[0]) for each in columns[1:])


def detect(sample: Sample, prompt: Template | None, response: Template | None, objective: str) -> Shape:
    shape = None if response else _pairs(sample, prompt) or (objective == "grpo" and _prompts(sample, prompt))
    shape = shape or (_from_templates(sample, prompt, response) if prompt or response else _detected(sample))
    shape.objective = objective
    for column in names.named(sample.columns, names.LABEL) if isinstance(shape, Chat | Exchange) else ():
        is_verdict = _are_verdicts(sample.values(Field.column(column)), bool(prompt or response))
        if is_verdict and shape.used and names.fold(column) not in map(names.fold, shape.used):
            shape.label, shape.used = column, [*shape.used, column]
    return shape


def _are_verdicts(labels: list[Any], has_templates: bool) -> bool:
    """A few mistyped labels are broken rows. Were the column ignored for them, the bad answers would be imitated."""
    others = [each for each in labels if truth(each) is None]
    # A 2 makes classes of 0 and 1. Beside columns that the user chose, those may well be classes anyway.
    are_classes = any(str(each)[0].isdigit() for each in (labels if has_templates else others))
    return not are_classes and 4 * len(others) <= len(labels)


def _detected(sample: Sample) -> Shape:
    shape = _trees(sample) or _chat(sample) or _translation(sample) or _exchange(sample) or _text(sample)
    if shape is None:
        raise advice.ambiguous(sample.container.name, sample.columns, sample.rows)
    return shape


def _pairs(sample: Sample, prompt: Template | None) -> Shape | None:
    found = [names.named(sample.usual, side)[:1] for side in (names.CHOSEN, names.REJECTED)]
    if not all(found):
        return None
    sides = [Field.column(column) for (column,) in found]
    is_whole = sample.mostly(
        sides[0], lambda value: len(turns := as_turns(value) or []) > 1 and _asks(turns[0])
    )
    asking, add_context = _asking(sample, prompt, [each for each in sample.usual if [each] not in found])
    # Whole conversations hold their own prompt, which a column of text only repeats.
    return Pairs(None if is_whole and add_context else asking, sides, sample.columns, add_context=add_context)


def _prompts(sample: Sample, prompt: Template | None) -> Shape | None:
    """Only where no column holds an answer."""
    asking, add_context = _asking(sample, prompt, sample.usual)
    if asking is None or _answer(sample, sample.usual) or _trees(sample) or _translation(sample):
        return None
    turns = asking.only_field
    if turns and sample.mostly(turns, lambda value: as_turns(value) and _ends_in_answer(value)):
        return None
    return Prompts(asking, sample.columns, add_context=add_context)


def _asking(sample: Sample, prompt: Template | None, columns: list[str]) -> tuple[Template | None, bool]:
    """The prompt, and whether it is a column of text that context columns are added to."""
    for field in prompt.fields if prompt else ():
        _check_field(sample, "--prompt", field)
    # OpenAI's form has its messages inside `input`.
    fields = (
        field
        for each in columns
        for field in (Field.column(each), Field(f"{each}.messages", (each, "messages")))
    )
    turns = next(
        (each for each in fields if sample.mostly(each, lambda v: as_turns(v) and not _ends_in_answer(v))),
        None,
    )
    if given := prompt or (turns and Template(turns)):
        return given, False
    return _prompt(sample, columns), True


def _trees(sample: Sample) -> Shape | None:
    if sample.has("role", "replies") or sample.mostly(
        "prompt", lambda v: isinstance(v, dict) and "replies" in v
    ):
        return NestedTrees()
    if sample.has("role") and names.named(sample.usual, {"text", "content"}):
        if sample.has("parentid") or sample.has("messagetreeid"):
            return FlatTrees()
        raise InputError(
            f"{sample.container.name} has one turn in each row, and nothing that links them.",
            'Put each conversation in one row, as {"messages": [...]}, or add message_id and parent_id.',
        )
    return None


def _chat(sample: Sample) -> Shape | None:
    usual = names.named(sample.usual, names.CHAT)
    found = [column for column in usual if sample.mostly(column, lambda v: isinstance(unpacked(v), list))]
    if not found and not names.named(sample.usual, names.ANSWER | names.WEAK_ANSWER):
        others = (column for column in sample.usual if names.meaning(column) not in names.REJECTED)
        found = [column for column in others if sample.mostly(column, as_turns)]
        found = found or names.named(usual, {"messages", "conversations"})
    if not sample.one_of(found):
        return None
    turns = Field.column(found[0])
    answer = _answer(sample, sample.usual)
    if answer and not sample.mostly(turns, _ends_in_answer):
        return Exchange(Template(turns), answer, sample.columns, add_context=False)
    is_sharegpt = sample.mostly(turns, lambda value: "from" in (as_turns(value) or [{}])[0])
    return Chat(turns, sample.columns, "ShareGPT conversations" if is_sharegpt else "chat messages")


def _ends_in_answer(value: Any) -> bool:
    return not _asks((as_turns(value) or [None])[-1])


def _asks(turn: Any) -> bool:
    speaker = names.first_of(turn, "role", "from") if isinstance(turn, dict) else None
    return names.fold(str(speaker)) in ("user", "human", "system")


def _translation(sample: Sample) -> Shape | None:
    if sample.container.languages:
        return _translating(
            sample.container.languages, Field.column("source"), Field.column("target"), sample
        )
    above = [c for c in names.named(sample.usual, {"translation"}) if sample.mostly(c, _is_object)][:1]
    if above:
        objects = filter(_is_object, sample.values(Field.column(above[0])))
        counts = Counter(key for value in objects for key in unpacked(value))
        sides = [key for key, count in counts.items() if 2 * count >= max(counts.values())]
    else:
        sides = [
            column for column in sample.usual if language(column) and names.fold(column) not in ("id", "no")
        ]
    if len(sides) != 2 or (not above and names.named(sample.usual, names.ANSWER | names.TEXT)):
        return None
    # The order of keys is an accident of saving, so it does not set the direction.
    sides.sort(key=lambda side: (language(side) != "English", side.lower()))
    source, target = (Field(".".join([*above, side]), (*above, side)) for side in sides)
    fix = f"For the other way: --source-lang {advice.spelled(sides[1], sides)}"
    sample.container.note("translation", f"the direction is {sides[0]!r} to {sides[1]!r}.", fix)
    return _translating(sides, source, target, sample)


def _translating(languages: Sequence[str], source: Field, target: Field, sample: Sample) -> Shape:
    shape = Exchange(
        Template(task_prefix(*languages), source), Template(target), sample.columns, add_context=False
    )
    shape.description = f"translation pairs: {shape.description}"
    shape.sides = (languages[0], source.name), (languages[1], target.name)
    return shape


def _is_object(value: Any) -> bool:
    return isinstance(unpacked(value), dict)


def _exchange(sample: Sample) -> Shape | None:
    # A broken row or two may lack the answer, even where they are half of a small file.
    for columns in (sample.usual, sample.columns):
        prompt, answer = _prompt(sample, columns), _answer(sample, columns)
        if prompt and answer and not names.named(columns, names.CHOICES):
            return Exchange(prompt, answer, sample.columns, add_context=True)
    return None


def _only(sample: Sample, columns: list[str], *tiers: frozenset[str]) -> str | None:
    """The column in the first tier that has any, unless there are several that differ."""
    return sample.one_of(next(filter(None, (names.named(columns, tier) for tier in tiers)), []))


def _prompt(sample: Sample, columns: list[str]) -> Template | None:
    inputs = frozenset({"input", "inputs", "inputtext"})
    column = _only(
        sample,
        columns,
        names.PROMPT,
        inputs,
        names.WEAK_PROMPT - {"source"},
        names.WEAK_PROMPT,
        names.CONTEXT,
    )
    if column and names.meaning(column) == "source" and names.named(columns, {"article", "document"}):
        return None
    return Template(Field.column(column)) if column else None


def _answer(sample: Sample, columns: list[str]) -> Template | None:
    column = _only(sample, columns, names.ANSWER, names.WEAK_ANSWER)
    if column is None or (names.meaning(column) == "a" and names.named(columns, {"b"})):
        return None
    if names.meaning(column) in ("answers", "responses", "targets", "outputs"):
        # Several answers are alternatives, as in SQuAD.
        for steps in (("text", "0"), ("0", "text"), ("0",)):
            field = Field(column + "".join("[0]" if s == "0" else f".{s}" for s in steps), (column, *steps))
            if sample.mostly(column, lambda v: isinstance(v, dict | list)) and sample.values(field):
                return Template(field)
    return Template(Field.column(column))


def _text(sample: Sample) -> Shape | None:
    column = _only(sample, sample.usual, frozenset({"text"}), names.TEXT)
    if column is None or names.named(sample.usual, names.PROMPT | names.ANSWER):
        return None
    return Text(Template(Field.column(column)))


def _from_templates(sample: Sample, prompt: Template | None, response: Template | None) -> Shape:
    taken = set()
    for flag, template in (("--prompt", prompt), ("--response", response)):
        for field in template.fields if template else ():
            _check_field(sample, flag, field)
            taken.add(names.fold(field.steps[0]))
    free = [column for column in sample.usual if not {names.fold(column), names.meaning(column)} & taken]
    answer = response or _answer(sample, free)
    if answer is None:
        error = advice.ambiguous(sample.container.name, sample.columns, sample.rows)
        raise InputError(f"--prompt needs --response here. {error.message}", error.fix)
    if prompt:
        return Exchange(prompt, answer, sample.columns, add_context=False)
    if answer.only_field and sample.mostly(answer.only_field, lambda value: len(as_turns(value) or ()) > 1):
        return Chat(answer.only_field, sample.columns)
    # Several fields in one response make a document, as does a text beside the name of its source.
    is_document = len(answer.fields) > 1 or taken <= names.TEXT
    found = None if is_document else _prompt(sample, free)
    if found is None and not is_document and len(names.named(free, names.PROMPT)) > 1:
        raise advice.ambiguous(sample.container.name, sample.columns, sample.rows)
    return Exchange(found, answer, sample.columns, add_context=True) if found else Text(answer)


def _check_field(sample: Sample, flag: str, field: Field) -> None:
    if any(field.find(row) is not names.MISSING for row in sample.rows):
        return
    inner = next(
        (v for v in map(unpacked, sample.values(Field.column(field.steps[0]))) if isinstance(v, dict)), {}
    )
    inside = f" Inside {field.steps[0]!r}: {names.listed(inner)}." if inner else ""
    raise InputError(
        f"{flag} asks for {{{field.name}}}, which {sample.container.name} does not have. "
        f"The columns: {names.listed(sample.columns, 40)}.{inside}",
        f"{did_you_mean(field.steps[-1], list(inner) or sample.columns)}"
        "Reach inside a column with {a.b} or {a[0]}, and write a literal brace twice: {{ or }}.",
    )
