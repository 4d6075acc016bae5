"""One example as text, whatever file and shape it came from."""

from dataclasses import dataclass
from typing import Any

# {"role": system | user | assistant | tool, "content": str}, plus "tool_calls", "tool_call_id", "name" or
# "reasoning_content" where the data has them: the form that transformers' chat templates take.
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
