"""What a chat template can write and how it ends a turn, found by rendering made-up conversations."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from snugtune.data.records import Message
from snugtune.data.tokens.encoder import Encoder
from snugtune.data.tokens.templates import plain_chat_template
from snugtune.data.tokens.turns import Tools, with_arguments_as_json

# Digits, so that a template that changes letter case still shows them.
_QUESTION, ANSWER, _PROBE = "7310000137", "7320000237", "7330000337"
_ASKED: Message = {"role": "user", "content": _QUESTION}
_ANSWERED: Message = {"role": "assistant", "content": ANSWER}
# Mistral's templates refuse a call id that is not nine characters long.
_CALL_ID = "call00001"
_RESULT: Message = {"role": "tool", "content": _PROBE, "name": "look_up", "tool_call_id": _CALL_ID}


def _tool(description: str) -> dict[str, Any]:
    key = {"type": "string", "description": "What to look up."}
    parameters = {"type": "object", "properties": {"key": key}, "required": ["key"]}
    function = {"name": "look_up", "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _called(key: str) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "look_up", "arguments": {"key": key}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class TemplateRefusal(Exception):
    """The chat template raised an error for a conversation."""


class TemplateTraits:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._stand_in = None if encoder.tokenizer.chat_template else plain_chat_template(encoder)

    def render(self, messages: Sequence[Message], tools: Tools = (), *, as_prompt: bool = False) -> str:
        try:
            return self._encoder.tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                chat_template=self._stand_in,
                add_generation_prompt=as_prompt,
                tokenize=False,
            )
        except Exception as error:  # A template is someone else's program, and may raise anything.
            raise TemplateRefusal(str(error) or type(error).__name__) from error

    def _shows_probe(self, messages: list[Message], tools: Tools = ()) -> bool:
        try:
            return _PROBE in self.render(messages, tools, as_prompt=messages[-1]["role"] != "assistant")
        except TemplateRefusal:
            return False

    @cached_property
    def _asked(self) -> list[Message]:
        """The shortest prompt that the template takes: some insist on a system turn."""
        try:
            self.render([_ASKED], as_prompt=True)
        except TemplateRefusal:
            return [{"role": "system", "content": _QUESTION}, _ASKED]
        return [_ASKED]

    @cached_property
    def writes_system(self) -> bool:
        return self._shows_probe([{"role": "system", "content": _PROBE}, _ASKED])

    @cached_property
    def writes_tools(self) -> bool:
        return self._shows_probe(self._asked, [_tool(_PROBE)])

    @cached_property
    def writes_calls(self) -> bool:
        return self._writes_call(_called(_PROBE)) or self.wants_arguments_as_json

    @cached_property
    def wants_arguments_as_json(self) -> bool:
        called = _called(_PROBE)
        return not self._writes_call(called) and self._writes_call(*with_arguments_as_json([called]))

    def _writes_call(self, called: Message) -> bool:
        return self._shows_probe([*self._asked, called], self._bare_tools)

    @cached_property
    def writes_results(self) -> bool:
        called = _called("a key") if self.writes_calls else _ANSWERED
        if self.wants_arguments_as_json:
            [called] = with_arguments_as_json([called])
        return self._shows_probe([*self._asked, called, _RESULT], self._bare_tools)

    @cached_property
    def _bare_tools(self) -> Tools:
        """A tool with no probe in it. Some tokenizers switch to another template when given tools."""
        return [_tool("Looks a key up.")] if self.writes_tools else []

    @cached_property
    def closing(self) -> str:
        """All that the template writes after the last answer."""
        _, answer, closing = self.render([*self._asked, _ANSWERED]).rpartition(ANSWER)
        if not answer:
            raise TemplateRefusal("it does not write the assistant's turn")
        return closing

    @cached_property
    def opening(self) -> str:
        """What the template writes between the generation prompt and an answer."""
        prompt = self.render(self._asked, as_prompt=True)
        before = self.render([*self._asked, _ANSWERED]).rpartition(ANSWER)[0]
        prompt = prompt.rstrip(" ") if self._encoder.joins_space_to_word else prompt
        return before.removeprefix(prompt) if before.startswith(prompt) else ""

    @cached_property
    def end_of_turn(self) -> str | None:
        """The token of `closing` at which generation stops, if it has one."""
        end = self._encoder.tokenizer.eos_token
        # The end token may follow another tag in every turn, or close only the whole conversation.
        if (
            end
            and end in self.closing
            and self._follows_every_answer("".join(self.closing.partition(end)[:2]))
        ):
            return end
        added = map(str, self._encoder.tokenizer.added_tokens_decoder.values())
        for tokens in (self._encoder.special_tokens.values(), added):
            found = [token for token in tokens if token.strip() and token in self.closing]
            if found:
                return min(found, key=lambda token: (self.closing.index(token), -len(token)))
        return None

    def _follows_every_answer(self, text: str) -> bool:
        try:
            return ANSWER + text in self.render([*self._asked, _ANSWERED, _ASKED], as_prompt=True)
        except TemplateRefusal:
            return False
