"""One example as text, whatever file and shape it came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# {"role": system | user | assistant | tool, "content": str}, plus "tool_calls", "tool_call_id", "name" or
# "reasoning_content" where the data has them: the form that transformers' chat templates take. An assistant's
# turn that is only context has "weight": 0.
Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Record:
    """A conversation, trained on its assistant turns, or a document, trained on all of it.

    A prompt with its answer is a conversation of one user turn and one assistant turn.
    """

    file: str
    line: int
    messages: tuple[Message, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()
    text: str | None = None
    # Records with the same group, such as paths through one message tree, are never split apart.
    group: str | None = None
    # Labelled as a bad answer, as in KTO's data.
    is_rejected: bool = False
    # Of a preference pair, the whole conversation with the worse answer.
    rival: tuple[Message, ...] = ()
    # Under GRPO, the columns of its row, for the reward. Its answer is empty if the row has none.
    row: dict[str, Any] | None = None


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def trained_from(messages: Sequence[Message], start: int) -> tuple[Message, ...]:
    """With the answers before this turn as context only."""
    earlier = ({**each, "weight": 0} if each["role"] == "assistant" else each for each in messages[:start])
    return (*earlier, *messages[start:])


def joined(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def merged(first: Message, second: Message) -> Message:
    """One turn with all that both hold. It is trained only if both are."""
    both = first | second
    both |= {
        key: joined(first.get(key), second.get(key))
        for key in ("content", "reasoning_content")
        if key in both
    }
    if "tool_calls" in both:
        both["tool_calls"] = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    return both
