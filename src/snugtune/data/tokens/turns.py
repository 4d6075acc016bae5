"""Rewriting turns as ordinary text, for templates that have no place for them. Inputs are never changed."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from snugtune.data.records import Message

Tools = Sequence[dict[str, Any]]

# Data prepared for one model often carries that model's end marker to another.
_COMMON_END_MARKERS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "</s>",
)


def end_markers(own: Iterable[str | None]) -> tuple[str, ...]:
    return (*filter(None, own), *_COMMON_END_MARKERS)


def without_end_marker(answer: str, markers: tuple[str, ...] = _COMMON_END_MARKERS) -> str:
    while (trimmed := answer.rstrip()).endswith(markers):
        marker = next(each for each in markers if trimmed.endswith(each))
        closes_html = marker == "</s>" and not trimmed.startswith("<s>") and "<s>" in trimmed
        if closes_html and trimmed.count("<s>") >= trimmed.count("</s>"):
            break
        answer = trimmed.removesuffix(marker).rstrip()
    return answer


def without_end_markers(messages: Sequence[Message], markers: tuple[str, ...]) -> list[Message]:
    return [
        {**message, "content": without_end_marker(message.get("content") or "", markers)}
        if message["role"] == "assistant"
        else message
        for message in messages
    ]


def cuts_through(text: str, start: int, end: int, tokens: Iterable[str]) -> list[int]:
    """A position inside each of these tokens in `text[start:end]`. Cut there, they are spelled as text."""
    cuts = []
    for token in tokens:
        at = text.find(token, start, end)
        while at >= 0:
            cuts.append(at + 1)
            at = text.find(token, at + len(token), end)
    return cuts


def with_tools_as_text(messages: Sequence[Message], tools: Tools) -> list[Message]:
    if not tools:
        return list(messages)
    listing = "\n".join(["Tools:", *map(_json, tools)])
    if messages and messages[0]["role"] == "system":
        return [{**messages[0], "content": _joined(messages[0]["content"], listing)}, *messages[1:]]
    return [{"role": "system", "content": listing}, *messages]


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    rewritten = []
    for message in messages:
        if message.get("tool_calls"):
            calls = [f"<tool_call>{_json(call)}</tool_call>" for call in calls_of(message)]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            message = {**rest, "content": "\n".join(filter(None, [message.get("content"), *calls]))}
        rewritten.append(message)
    return rewritten


def with_arguments_as_json(messages: Sequence[Message]) -> list[Message]:
    """Calls as OpenAI's API gives them, which is the only form that some templates can write."""

    def rewritten(message: Message) -> Message:
        calls = [
            {**call, "function": {**function, "arguments": _json(function["arguments"])}}
            if not isinstance(function["arguments"], str)
            else call
            for call, function in zip(message["tool_calls"], calls_of(message), strict=True)
        ]
        return {**message, "tool_calls": calls}

    return [rewritten(message) if message.get("tool_calls") else message for message in messages]


def calls_of(message: Message) -> list[dict[str, Any]]:
    functions = [call.get("function") or call for call in message.get("tool_calls") or ()]
    return [{"name": each.get("name", ""), "arguments": each.get("arguments") or {}} for each in functions]


def with_reasoning_as_text(messages: Sequence[Message]) -> list[Message]:
    return [
        {
            "role": each["role"],
            "content": f"<think>\n{each['reasoning_content']}\n</think>\n\n{each['content']}",
        }
        if each.get("reasoning_content")
        else each
        for each in messages
    ]


def with_results_as_user(messages: Sequence[Message]) -> list[Message]:
    if all(message["role"] != "tool" for message in messages):
        return list(messages)
    return _with_users_merged(
        {"role": "user", "content": f"<tool_response>{each['content']}</tool_response>"}
        if each["role"] == "tool"
        else each
        for each in messages
    )


def with_system_as_user(messages: Sequence[Message]) -> list[Message]:
    if all(message["role"] != "system" for message in messages):
        return list(messages)
    return _with_users_merged(
        {**each, "role": "user"} if each["role"] == "system" else each for each in messages
    )


def as_plain_turns(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """The same roles, with everything that they carry written into their content."""
    if not tools and all(len(message) == 2 for message in messages):
        return list(messages)
    return with_reasoning_as_text(with_calls_as_text(with_tools_as_text(messages, tools)))


def alternating(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """User and assistant in strict turns, starting with the user: the form that every template takes."""
    turns: list[Message] = []
    for message in with_system_as_user(with_results_as_user(as_plain_turns(messages, tools))):
        if turns and turns[-1]["role"] == message["role"]:
            turns[-1]["content"] = _joined(turns[-1]["content"], message["content"])
        else:
            turns.append({"role": message["role"], "content": message["content"]})
    return [{"role": "user", "content": ""}, *turns] if turns and turns[0]["role"] != "user" else turns


def _with_users_merged(messages: Iterable[Message]) -> list[Message]:
    turns: list[Message] = []
    for message in messages:
        if turns and turns[-1]["role"] == message["role"] == "user":
            turns[-1] = {"role": "user", "content": _joined(turns[-1]["content"], message["content"])}
        else:
            turns.append(message)
    return turns


def _joined(first: str, second: str) -> str:
    return "\n\n".join(filter(None, (first, second)))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
