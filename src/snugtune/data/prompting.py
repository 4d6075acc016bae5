"""Prompts and answers at generation, in the very form that training gave them."""

from __future__ import annotations

import datetime
import itertools
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from snugtune.data.corpus import Corpus
from snugtune.data.reading.names import MISSING
from snugtune.data.reading.template import Field, Template
from snugtune.data.records import Message
from snugtune.data.tokens import turns
from snugtune.data.tokens.chat_format import ChatFormat
from snugtune.data.tokens.encoder import Encoder
from snugtune.data.tokens.shield import CUT, Shield
from snugtune.data.tokens.source_format import SourceFormat, framed
from snugtune.data.tokens.template_traits import TemplateRefusal
from snugtune.spec.errors import InputError
from snugtune.spec.using import PromptForm

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Answers up to this length are never outliers.
_ORDINARY_ANSWER_TOKENS = 256
_SAMPLED_EXAMPLES = 20_000


class Prompter:
    """A tokenizer with no template gets the plain one."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, *, is_seq2seq: bool, date: datetime.date | None = None
    ) -> None:
        self.encoder, self._is_seq2seq = Encoder(tokenizer, date), is_seq2seq
        self._size, self._shield = len(tokenizer), Shield(self.encoder.control_tokens)
        self._control = set(tokenizer.convert_tokens_to_ids(list(self.encoder.control_tokens)))

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self.encoder)

    @cached_property
    def _pairs(self) -> SourceFormat:
        return SourceFormat(self.encoder)

    def prompt_ids(self, messages: Sequence[Message], tools: turns.Tools = ()) -> list[int]:
        """The ids that ask for the next assistant turn."""
        if self._is_seq2seq:
            return list(
                self._pairs.framed(self.encoder.encode_texts([self._pairs.prompt(messages, tools)])[0])
            )
        try:
            return list(self.encoder.encode_prompt(self._chat.prompt(messages, tools)))
        except TemplateRefusal as refusal:
            raise InputError(f"The model's chat template refuses this conversation: {refusal}") from refusal

    def answer_ids(self, text: str) -> list[int]:
        """The ids that training would have the model write for this answer, with their end token."""
        messages = [{"role": "user", "content": self.encoder.word}, {"role": "assistant", "content": text}]
        if self._is_seq2seq:
            [pair] = self._pairs.pairs(messages, (), lambda *_: None)
            [ids] = self.encoder.encode_texts([pair.target], as_target=True)
            return list(self._pairs.framed(ids, as_target=True))
        [(ids, [span])] = self.encoder.encode_marked(self._chat.marked_texts(messages, (), lambda *_: None))
        return list(ids[slice(*span)])

    def opening_ids(self, text: str) -> list[int]:
        """The ids of a document that starts so."""
        return list(framed(self.encoder.encode_texts([text])[0], self.encoder.frame()[0], []))

    def read(self, ids: Sequence[int]) -> tuple[str, str]:
        """The reasoning and the answer in generated ids, without what the template writes around them."""
        if self._is_seq2seq:
            return "", self._decoded(ids)
        runs = itertools.groupby(ids, self._control.__contains__)
        return self._read(
            "".join(
                "".join(map(self.encoder.special_tokens.__getitem__, run))
                if is_control
                else self._shield(self._decoded(list(run)))
                for is_control, run in runs
            )
        )

    def _read(self, text: str) -> tuple[str, str]:
        reasoning, answer = (
            self._shield.pattern.sub("", each).replace(CUT, "") for each in self._chat.read(text)
        )
        return reasoning, answer

    def written(self, ids: Sequence[int]) -> str:
        """All that a model wrote, its reasoning included, with no control token."""
        return self._decoded(ids)

    def continuation_text(self, opening: Sequence[int], ids: Sequence[int]) -> str:
        # Decoded alone, it would lose the space before its first word.
        lead = list(opening[-8:])
        whole, before = self._decoded([*lead, *ids]), self._decoded(lead)
        return whole.removeprefix(before) if whole.startswith(before) else self._decoded(ids)

    def expected_text(self, messages: Sequence[Message], tools: turns.Tools) -> str:
        """The last turn's answer, as `read` gives it from a model that had learned it, with no tokenizer in between."""
        [last] = turns.without_end_markers(messages[-1:], [self.encoder.tokenizer.eos_token])
        if self._is_seq2seq:
            return turns.as_plain_turns([last], ())[0]["content"]
        if self._chat.traits.around_reasoning or self._chat.traits.wants_reasoning_apart:
            last = turns.with_reasoning_apart(last)
        if not last.get("tool_calls"):
            return last["content"]
        unreasoned = {key: value for key, value in last.items() if key != "reasoning_content"}
        marked = self._chat.marked_texts([*messages[:-1], unreasoned], tools, lambda *_: None)[-1]
        return self._read(marked.text[slice(*marked.answers[-1])])[1]

    def _decoded(self, ids: Sequence[int]) -> str:
        # An embedding may have spare rows that the tokenizer has no text for.
        return self.encoder.decode([each for each in ids if each < self._size and each not in self._control])


def filled_prompt(form: PromptForm | None, given: str | Mapping[str, Any]) -> str:
    """Fills the run's template. Plain text goes into its only field, unless it already has the template's words."""
    template = Template.parse(form.template, "The run's prompt template") if form else Template()
    names = list(dict.fromkeys(field.name for field in template.fields))
    if isinstance(given, str):
        words = [piece.strip() for piece in template.pieces if isinstance(piece, str)]
        if len(names) != 1 or all(word in given for word in words):
            return given
        given = {names[0]: given}
    if form is None:
        raise InputError(
            "This model has no prompt template, so it takes no fields.", "Give the prompt as text."
        )
    row = dict(given)
    for field in template.fields:
        if field.find(row) is MISSING:
            raise InputError(
                f"The prompt needs the field {field.name}. The run's template is {form.template!r}.",
                f"Give: {' '.join(f'--field {name}=TEXT' for name in names)}",
            )
    text = "".join(
        piece if isinstance(piece, str) else _as_text(piece.find(row)) for piece in template.pieces
    )
    context = (_as_text(Field.column(column).find(row)) for column in form.context)
    return "\n\n".join(part for part in (text, *context) if part.strip())


def needed_fields(form: PromptForm | None) -> list[str]:
    """The template's own, and then the optional ones."""
    fields = Template.parse(form.template, "The run's prompt template").fields if form else []
    return list(dict.fromkeys([*(field.name for field in fields), *(form.context if form else ())]))


def _as_text(value: Any) -> str:
    if value is None or value is MISSING:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def answer_lengths(corpus: Corpus) -> list[int]:
    """In tokens, of each turn by itself."""
    lengths: list[int] = []
    for index in range(0, len(corpus), 1 + len(corpus) // _SAMPLED_EXAMPLES):
        edges = np.flatnonzero(np.diff(corpus.sequences(index)[0][1], prepend=False, append=False))
        lengths += (edges[1::2] - edges[::2]).tolist()
    return lengths


def answer_limit(corpus: Corpus) -> int:
    """The longest answer plus 10%. Above 256 tokens the 95th percentile stands in for it, to leave outliers out."""
    lengths = answer_lengths(corpus)
    longest = min(max(lengths), max(_ORDINARY_ANSWER_TOKENS, int(np.quantile(lengths, 0.95))))
    return -(-int(1.1 * longest + 1) // 16) * 16
