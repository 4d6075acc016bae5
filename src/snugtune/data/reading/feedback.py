"""Shapes that give feedback in place of an answer to imitate: preference pairs, and prompts for a reward."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from snugtune.data.reading.container import Fields
from snugtune.data.reading.limits import BadRow
from snugtune.data.reading.messages import as_turns, finished, require_whole
from snugtune.data.reading.shapes import Chat, Exchange, RowShape
from snugtune.data.reading.tally import Tally
from snugtune.data.reading.template import Field, Template
from snugtune.data.records import Message, Record, trained_from

# As Anthropic's HH-RLHF writes a conversation.
_SPEAKER = re.compile(r"(?:^\s*|\r?\n\r?\n)(Human|Assistant): ?")


class Pairs(RowShape):
    """A better and a worse answer. With no `prompt`, each side holds it, and it is what they have in common."""

    has_pairs = True

    def __init__(
        self, prompt: Template | None, sides: list[Field], columns: list[str], *, add_context: bool
    ) -> None:
        self._fields, self._has_prompt = sides, prompt is not None
        self._sides: list[RowShape] = [
            Exchange(prompt, Template(side), columns, add_context=add_context)
            if prompt
            else Chat(side, columns)
            for side in sides
        ]
        chosen, rejected = sides
        asked = self._sides[0].description if prompt else f"whole conversations in {chosen.name!r}"
        self.description = f"preference pairs: {asked}, against {rejected.name!r}"
        self.used = [*(self._sides[0].used or ()), rejected.steps[0]]
        self.prompt_form = self._sides[0].prompt_form

    def records(self, rows: Iterable[Fields], tally: Tally) -> Iterator[Record]:
        for pair in super().records(rows, tally):
            yield pair if self.objective in ("auto", "dpo") else replace(pair, rival=())
            if self.objective == "kto":
                yield replace(pair, messages=pair.rival, rival=(), is_rejected=True)

    def record(self, row: Fields, tally: Tally) -> Record:
        values = [field.get(row) for field in self._fields]
        for value in values:
            require_whole(value)
        if all(listed := [as_turns(value) for value in values]):
            # ShareGPT's sides are single turns, which in a CSV cell would otherwise pass for answers in JSON.
            row = row | {field.name: each for field, each in zip(self._fields, listed, strict=True)}
        if self._has_prompt or any(listed):
            chosen, rejected = (side.record(row, tally) for side in self._sides)
        else:
            conversations = _from_texts([tally.text(value) for value in values])
            chosen, rejected = (
                Record(tally.container.name, tally.line, finished(each, tally)) for each in conversations
            )
        turns = list(zip(chosen.messages, rejected.messages, strict=False))
        start = next((at for at, (ours, theirs) in enumerate(turns) if ours != theirs), len(turns) - 1)
        if not start or any(turn["role"] != "assistant" for turn in turns[start]):
            raise BadRow("its chosen and rejected sides do not answer the same prompt")
        return replace(
            chosen,
            messages=trained_from(chosen.messages, start),
            rival=trained_from(rejected.messages, start),
        )


def _from_texts(texts: list[str]) -> list[list[Message]]:
    if all(map(_SPEAKER.match, texts)):
        return [
            [
                {"role": "user" if speaker == "Human" else "assistant", "content": content}
                for speaker, content in zip(parts[1::2], parts[2::2], strict=True)
            ]
            for parts in map(_SPEAKER.split, texts)
        ]
    common = os.path.commonprefix(texts)  # noqa: RUF071
    # Back to the last whole word, in a script that has spaces.
    cut = max(common.rfind(" "), common.rfind("\n"))
    prompt = common[:cut] if cut >= 0 else "" if common.isascii() else common
    if not prompt.strip():
        raise BadRow("it has no prompt column, and its chosen and rejected texts do not begin alike")
    return [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": text[len(prompt) :].lstrip()}]
        for text in texts
    ]


class Prompts(Exchange):
    """Prompts alone, for a reward that needs no known answer."""

    def __init__(self, prompt: Template, columns: list[str], *, add_context: bool) -> None:
        super().__init__(prompt, Template("?"), columns, add_context=add_context)
        self.description = f"prompts {prompt}, with no answers"

    def record(self, row: Fields, tally: Tally) -> Record:
        record = super().record(row, tally)
        return replace(record, messages=(*record.messages[:-1], {"role": "assistant", "content": ""}))
