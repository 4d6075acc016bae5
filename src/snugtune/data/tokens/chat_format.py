"""A conversation as a causal model reads it, with each answer's place in the text.

The text is the template's own, and an answer is what it adds to the generation prompt of its turn. Nothing is
searched for, so markers that are quoted in a question cannot mislead the mask.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from snugtune.data.records import Message, is_trained
from snugtune.data.tokens import turns
from snugtune.data.tokens.encoder import Encoder, MarkedText
from snugtune.data.tokens.shield import Shield, as_cuts
from snugtune.data.tokens.template_traits import ANSWER, ANSWERED, TemplateRefusal, TemplateTraits
from snugtune.data.tokens.turns import END_THINK, THINK, Tools

# Takes the code of a finding that applies to the conversation at hand, and perhaps what it is about.
Notice = Callable[..., object]
Result = TypeVar("Result")


class ChatFormat:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.traits = TemplateTraits(encoder)
        # The token that closes an answer: the template's, or else the tokenizer's.
        self.end_token: str = self.traits.end_of_turn or encoder.tokenizer.eos_token
        self._stop_tokens = (self.end_token, encoder.tokenizer.eos_token)
        control = encoder.control_tokens | set(self.traits.turn_markers) - {THINK, END_THINK}
        # For other turns, and for an answer, which may mark its reasoning.
        self._shields = Shield(control), Shield(control - {THINK, END_THINK})
        self._is_risky = self._shields[False].pattern.search
        # For the answers so far, the end of the generation prompt that each does not begin with.
        self.unwritten: set[str] = set()

    def prompt(self, messages: Sequence[Message], tools: Tools) -> str:
        def write(messages: list[Message], tools: Tools, _: Notice) -> str:
            return as_cuts(self.traits.render(messages, tools, as_prompt=True))

        return self._written(write, messages, tools, lambda *_: None)

    def marked_texts(self, messages: Sequence[Message], tools: Tools, notice: Notice) -> list[MarkedText]:
        """One text, or one for each answer where the template rewrites earlier turns."""
        return self._written(self._marked_texts, messages, tools, notice)

    def as_asked(self, messages: Sequence[Message], tools: Tools) -> MarkedText:
        """The prompt exactly as generation gives it, and after it the last turn's bare text."""
        prompt = self.prompt(messages[:-1], tools)
        text = prompt + as_cuts(self._shields[True](messages[-1]["content"])) + self.end_token
        return MarkedText(text, ((len(prompt), len(text)),))

    def read(self, generated: str) -> tuple[str, str]:
        """The reasoning and the answer in what a model wrote, which may not have ended yet."""
        opens, closes, leads_on = self.traits.around_reasoning or (None, "", "")
        if self.traits.opening.startswith(generated) or (opens or "").startswith(generated.lstrip()):
            return "", ""
        if opens is not None and generated.lstrip().startswith(opens):
            reasoning, closed, answer = generated.lstrip().removeprefix(opens).partition(closes)
            if closed or opens or not generated.endswith(self._stop_tokens):
                answer = "" if leads_on.startswith(answer) else answer.removeprefix(leads_on).lstrip("\n")
                return reasoning.strip(), self._unclosed(answer)
        return "", self._unclosed(generated.removeprefix(self.traits.opening))

    def _unclosed(self, answer: str) -> str:
        before_end = self.traits.closing.partition(self.end_token)[0]
        return answer.removesuffix(self.end_token).removesuffix(before_end)

    def _written(
        self,
        write: Callable[[list[Message], Tools, Notice], Result],
        messages: Sequence[Message],
        tools: Tools,
        notice: Notice,
    ) -> Result:
        """In the first form that the template takes."""
        ended = turns.without_end_markers(messages, self._stop_tokens)
        if ended != list(messages):
            notice("end-marker-removed")
        if self.traits.wants_reasoning_apart:
            ended = list(map(turns.with_reasoning_apart, ended))
        safe = [
            self._shields[each["role"] == "assistant"](each)
            if len(each) > 2 or self._is_risky(each["content"])
            else each
            for each in ended
        ]
        if safe != ended:
            notice("special-token-text")
        tools = self._shields[False](list(tools))
        for form in (safe, map(turns.with_one_remark, safe)):
            with suppress(TemplateRefusal):
                return write(*self._adapted(list(form), tools, notice), notice)
            notice("turns-merged")
        return write(turns.alternating(safe, tools), (), notice)

    def _adapted(self, messages: list[Message], tools: Tools, notice: Notice) -> tuple[list[Message], Tools]:
        """The conversation with whatever the template would refuse or ignore moved into ordinary turns."""
        traits = self.traits
        if tools and not traits.writes_tools:
            messages, tools = turns.with_tools_as_text(messages, tools), ()
            notice("tools-as-text")
        if any(message.get("tool_calls") for message in messages):
            if not traits.writes_calls:
                messages = list(map(turns.with_calls_as_text, messages))
                notice("tools-as-text")
            elif traits.wants_arguments_as_json:
                messages = list(map(turns.with_arguments_as_json, messages))
        roles = {message["role"] for message in messages}
        if "tool" in roles and not traits.writes_results:
            messages = turns.as_user(messages, "tool")
            notice("tools-as-text")
        if "system" in roles and not traits.writes_system:
            messages = turns.as_user(messages, "system")
            notice("system-as-user")
        return messages, tools

    def _marked_texts(self, messages: list[Message], tools: Tools, notice: Notice) -> list[MarkedText]:
        texts: list[MarkedText] = []
        # Told at the end, since the template may yet refuse this form of the conversation.
        lost: set[str] = set()
        unchecked = 0
        for index, message in enumerate(messages):
            if not is_trained(message):
                continue
            if index == 0:
                notice("no-prompt")
                continue
            text, start = self._turn(messages[: index + 1], tools, notice)
            text, end = self._ended(text, start, message)
            lost |= turns.left_out(messages[unchecked:index], () if texts else tools, text[:start])
            lost |= turns.left_out([message], (), text[start:end])
            unchecked = index + 1
            if (
                texts
                and start >= (ended := texts[-1].answers[-1][1])
                and text[:ended] == texts[-1].text[:ended]
            ):
                texts[-1] = MarkedText(text, (*texts[-1].answers, (start, end)))
            else:
                texts.append(MarkedText(text, ((start, end),)))
        for kind in sorted(lost):
            notice("template-drops-text", kind)
        if len(texts) > 1:
            notice("one-example-per-turn")
        return texts

    def _turn(self, messages: list[Message], tools: Tools, notice: Notice) -> tuple[str, int]:
        """The text up to this answer's end, and where the model starts to write."""
        traits, (*asked, answer) = self.traits, messages
        prompt = as_cuts(traits.render(asked, tools, as_prompt=True))
        text = as_cuts(traits.render(messages, tools))
        opened = prompt.removesuffix(traits.unwritten)
        # A template's own line breaks may make one token across the prompt's end.
        if text.startswith(prompt) and not (traits.unwritten.isspace() and text[len(prompt) :][:1].isspace()):
            start = len(prompt)
        elif traits.only_opens_reasoning and (apart := turns.with_reasoning_apart(answer)).get(
            "reasoning_content"
        ):
            # It would delete the very reasoning that its prompt asks for, so that is put back.
            bare, start = self._turn([*asked, {**apart, "reasoning_content": ""}], tools, lambda *_: None)
            text, start = f"{prompt}{apart['reasoning_content']}\n{END_THINK}\n\n{bare[start:]}", len(prompt)
        elif text.startswith(opened):
            start = len(opened)
        else:
            header = as_cuts(traits.render([*asked, ANSWERED], tools)).rpartition(ANSWER)[0]
            start = self._encoder.shared_start(text, header.removesuffix(traits.opening))
        if text[:start] != prompt:
            notice("prompt-differs")
        if asked[-1]["role"] == "user" and prompt.startswith(text[:start]):
            self.unwritten.add(prompt[start:])
        return text, start

    def _ended(self, text: str, start: int, answer: Message) -> tuple[str, int]:
        """The text, with an end token where the template has none, and the place just after that token."""
        closing, end_of_turn = self.traits.closing, self.traits.end_of_turn
        if end_of_turn and text.endswith(closing, start):
            return text, len(text) - len(closing.partition(end_of_turn)[2])
        # Tool calls may close with a token of their own.
        if answer.get("tool_calls") and text.rstrip().endswith(tuple(self._encoder.control_tokens), start):
            return text, len(text.rstrip())
        if end_of_turn and (at := text.rfind(end_of_turn, max(start, len(text) - len(closing) - 1))) >= 0:
            return text, at + len(end_of_turn)
        return text + self.end_token, len(text) + len(self.end_token)
