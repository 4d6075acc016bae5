"""A conversation as a causal model reads it, with each answer's place in the text.

An answer is what the template adds to the generation prompt of its turn. Nothing is searched for, so
markers that are quoted in a question, or that tokenize differently in context, cannot mislead the mask.
"""

import json
from collections.abc import Callable, Sequence
from functools import cached_property

from snugtune.data.records import Message
from snugtune.data.tokens import turns
from snugtune.data.tokens.encoder import Encoder, MarkedText
from snugtune.data.tokens.template_traits import ANSWER, TemplateRefusal, TemplateTraits
from snugtune.data.tokens.turns import Tools

# Takes the code of a finding that applies to the conversation at hand.
Notice = Callable[[str], object]


class ChatFormat:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.traits = TemplateTraits(encoder)

    @cached_property
    def end_token(self) -> str:
        """The token that closes an answer: the template's, or else the tokenizer's."""
        return self.traits.end_of_turn or self._encoder.tokenizer.eos_token

    @cached_property
    def _stop_tokens(self) -> set[str]:
        return {self.end_token, self._encoder.tokenizer.eos_token} - {None}

    @cached_property
    def _end_markers(self) -> tuple[str, ...]:
        return turns.end_markers(sorted(self._stop_tokens))

    def prompt(self, messages: Sequence[Message], tools: Tools) -> str:
        messages = turns.without_end_markers(messages, self._end_markers)
        try:
            return self._prompt(*self._adapted(messages, tools, lambda _: None))
        except TemplateRefusal:
            return self._prompt(turns.alternating(messages, tools), ())

    def bare_answer(self, generated: str) -> str:
        """Generated text, special tokens already removed, without the template's words around it."""
        opening, closing = self.traits.opening, self.traits.closing
        closing = closing.partition(self.end_token)[0]
        for token in self._encoder.special_tokens.values():
            opening, closing = opening.replace(token, ""), closing.replace(token, "")
        return generated.removeprefix(opening).removesuffix(closing)

    def marked_texts(self, messages: Sequence[Message], tools: Tools, notice: Notice) -> list[MarkedText]:
        """One text, or one for each answer where the template rewrites earlier turns."""
        cleaned = turns.without_end_markers(messages, self._end_markers)
        if cleaned != list(messages):
            notice("end-marker-removed")
        noticed: list[str] = []
        try:
            texts = self._marked_texts(*self._adapted(cleaned, tools, noticed.append), noticed.append)
        except TemplateRefusal:
            noticed = ["turns-merged"]
            texts = self._marked_texts(turns.alternating(cleaned, tools), (), noticed.append)
        for code in noticed:
            notice(code)
        return texts

    def _adapted(self, messages: list[Message], tools: Tools, notice: Notice) -> tuple[list[Message], Tools]:
        """The conversation with whatever the template would refuse or ignore moved into ordinary turns."""
        traits = self.traits
        if tools and not traits.writes_tools:
            messages, tools = turns.with_tools_as_text(messages, tools), ()
            notice("tools-as-text")
        if any(message.get("tool_calls") for message in messages):
            if not traits.writes_calls:
                messages = turns.with_calls_as_text(messages)
                notice("tools-as-text")
            elif traits.wants_arguments_as_json:
                messages = turns.with_arguments_as_json(messages)
        roles = {message["role"] for message in messages}
        if "tool" in roles and not traits.writes_results:
            messages = turns.with_results_as_user(messages)
            notice("tools-as-text")
        if "system" in roles and not traits.writes_system:
            messages = turns.with_system_as_user(messages)
            notice("system-as-user")
        return messages, tools

    def _prompt(self, messages: Sequence[Message], tools: Tools) -> str:
        prompt = self.traits.render(messages, tools, as_prompt=True)
        # The space after "Assistant:" is part of the answer's first token, so the model must write it.
        return prompt.rstrip(" ") if prompt.endswith(" ") and self._encoder.joins_space_to_word else prompt

    def _marked_texts(self, messages: list[Message], tools: Tools, notice: Notice) -> list[MarkedText]:
        texts: list[MarkedText] = []
        unchecked = 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            if index == 0:
                notice("no-prompt")
                continue
            prompt = self._prompt(messages[:index], tools)
            answer, tail = self._answer(prompt, messages[: index + 1], tools)
            # The prompt's last line may already hold the answer's opening tag.
            is_whole = _is_written(message, prompt[prompt.rstrip().rfind("\n") + 1 :] + answer)
            if not (is_whole and all(_is_written(each, prompt) for each in messages[unchecked:index])):
                notice("template-drops-text")
            unchecked = index + 1

            text, span = prompt + answer + tail, (len(prompt), len(prompt) + len(answer))
            quoted = [token for token in self._stop_tokens if token in (message.get("content") or "")]
            cuts = tuple(turns.cuts_through(text, span[0], span[1] - 1, quoted))
            if cuts:
                notice("end-token-in-answer")
            last = texts[-1] if texts else None
            if last and prompt.startswith(last.text[: last.answers[-1][1]]):
                texts[-1] = MarkedText(text, (*last.answers, span), last.cuts + cuts)
            else:
                texts.append(MarkedText(text, (span,), cuts))
        if len(texts) > 1:
            notice("one-example-per-turn")
        return texts

    def _answer(self, prompt: str, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """What the model must write after the prompt, through its end token, and what follows."""
        whole = self.traits.render(messages, tools)
        if whole.startswith(prompt):
            written = whole[len(prompt) :]
        else:
            written = self._answer_after_other_prompt(prompt, whole, messages, tools)
        closing, end_of_turn = self.traits.closing, self.traits.end_of_turn
        if end_of_turn and written.endswith(closing):
            end = len(written) - len(closing.partition(end_of_turn)[2])
            return written[:end], written[end:]
        # Tool calls may close with a token of their own, or with none.
        special_tokens = self._encoder.special_tokens.values()
        if messages[-1].get("tool_calls") and written.rstrip().endswith(tuple(special_tokens)):
            return written.rstrip(), written[len(written.rstrip()) :]
        if end_of_turn and end_of_turn in written[-len(closing) - 1 :]:
            end = written.rindex(end_of_turn) + len(end_of_turn)
            return written[:end], written[end:]
        return written + self.end_token, ""

    def _answer_after_other_prompt(
        self, prompt: str, whole: str, messages: list[Message], tools: Tools
    ) -> str:
        """For templates whose generation prompt is not how they write the same turn once it is answered."""
        probed = self.traits.render([*messages[:-1], {"role": "assistant", "content": ANSWER}], tools)
        header = probed.rpartition(ANSWER)[0]
        if messages[-1].get("tool_calls"):
            written = whole[_shared_length(whole, header) :]
        else:
            # Such templates tend to strip reasoning from answers, so the record's own text is used.
            written = turns.with_reasoning_as_text(messages[-1:])[0]["content"] + self.traits.closing
        # What the prompt has opened is not written again, but must be closed.
        opened = prompt[_shared_length(prompt, header) :].strip()
        if opened and written.lstrip().startswith(opened):
            return written.lstrip().removeprefix(opened).lstrip("\n")
        is_left_thinking = prompt.rstrip().endswith("<think>") and "</think>" not in written
        return f"</think>\n\n{written}" if is_left_thinking else written


def _shared_length(first: str, second: str) -> int:
    differing = (at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))


def _is_written(message: Message, text: str) -> bool:
    parts = [message.get("content") or "", message.get("reasoning_content") or ""]
    parts += [call["name"] for call in turns.calls_of(message)]
    return all(part in text or _is_written_loosely(part, text) for part in parts)


def _is_written_loosely(part: str, text: str) -> bool:
    """Templates may change spacing and letter case, or write a text as a JSON string."""
    text = text.lower()
    forms = (part, json.dumps(part, ensure_ascii=False)[1:-1], part.replace("<", " <").replace(">", "> "))
    return any(all(word in text for word in form.lower().split()) for form in forms)
