"""Bring OpenAI, ShareGPT and Anthropic conversations to the form that chat templates take."""

import json
from typing import Any

from snugtune.data.reading.json_values import as_json, unpacked
from snugtune.data.reading.limits import BadRow
from snugtune.data.reading.names import MISSING, first_of, fold, lookup
from snugtune.data.reading.tally import Tally, check_text
from snugtune.data.records import Message

_ROLE_NAMES = {
    "system": "system developer",
    "user": "user human prompter customer",
    "assistant": "assistant gpt chatgpt bot chatbot model ai bard bing agent",
    "tool": "tool function observation ipython functionresponse toolresponse toolresult",
    "call": "functioncall toolcall",
}
_ROLES = {name: role for role, known in _ROLE_NAMES.items() for name in known.split()}
_SPEAKER_KEYS = ("role", "from", "speaker", "author")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message")
_EXCHANGE_KEYS = (
    ("user", "human", "input", "question", "prompt"),
    ("assistant", "output", "answer", "response"),
)


def role_of(name: Any) -> str:
    role = _ROLES.get(fold(name)) if isinstance(name, str) else None
    if role is None:
        raise BadRow(f"a turn has the role {str(name)[:40]!r}, not system, user, assistant or tool")
    return role


def as_turns(value: Any) -> list[Any] | None:
    """The turns that a value holds, or None if it is anything else."""
    value = unpacked(value)
    turns = value if isinstance(value, list) else [value]
    if turns and isinstance(turns[0], dict):
        speaker = first_of(turns[0], *_SPEAKER_KEYS)
        has_content = any(lookup(turns[0], key) is not MISSING for key in (*_CONTENT_KEYS, "tool_calls"))
        if isinstance(speaker, str) and fold(speaker) in _ROLES and has_content:
            return turns
    return None


def read_turns(turns: Any, tally: Tally) -> list[Message]:
    turns = unpacked(turns)
    if not isinstance(turns, list):
        raise turns if isinstance(turns, BadRow) else BadRow("its conversation is not a list of turns")
    messages: list[Message] = []
    for turn in turns:
        if isinstance(turn, dict) and first_of(turn, *_SPEAKER_KEYS) is not None:
            messages += _read_turn(turn, tally)
            continue
        # Alpaca's history and some chat sets hold whole exchanges.
        pair = [first_of(turn, *keys) for keys in _EXCHANGE_KEYS] if isinstance(turn, dict) else turn
        if not isinstance(pair, list) or len(pair) != 2 or pair == [None, None]:
            raise BadRow("a turn has no role")
        if isinstance(turn, dict) and (system := tally.text(first_of(turn, "system"))):
            messages.append({"role": "system", "content": system})
        messages.append({"role": "user", "content": tally.text(pair[0])})
        messages.append({"role": "assistant", "content": tally.text(pair[1])})
    return messages


def finished(messages: list[Message], tally: Tally) -> tuple[Message, ...]:
    """The conversation up to its last answer, checked."""
    messages = [message for message in messages if message["role"] != "system" or message["content"].strip()]
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        raise BadRow("it has no assistant turn to train on")
    kept = messages[: answers[-1] + 1]
    for number, message in enumerate(kept, 1):
        if message["role"] != "tool" and not message["content"].strip() and "tool_calls" not in message:
            raise BadRow(f"turn {number}, by the {message['role']}, is empty")
    if len(kept) < len(messages):
        tally.count("unanswered-turns")
    return tuple(kept)


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    value = unpacked(value)
    if _is_blank(value):
        return ()
    tools = []
    for tool in map(unpacked, value if isinstance(value, list) else [value]):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow("its tools are not a list of named functions")
        if function is tool:
            renamed = {"parameters" if key == "input_schema" else key: item for key, item in tool.items()}
            renamed.pop("type", None)
            tool = {"type": "function", "function": renamed}
        tools.append(_plain(tool))
    return tuple(tools)


def _read_turn(turn: dict[str, Any], tally: Tally) -> list[Message]:
    role, content = role_of(first_of(turn, *_SPEAKER_KEYS)), first_of(turn, *_CONTENT_KEYS)
    if role == "call":
        return [{"role": "assistant", "content": "", "tool_calls": _read_calls(content)}]
    message: Message = {"role": role, "content": ""}
    results: list[Message] = []
    if isinstance(content, list) and (role != "tool" or all(map(_is_text_part, content))):
        _read_parts(content, message, results, tally)
    else:
        message["content"] = tally.text(content["text"] if _is_text_part(content) else content)
    if len(turn) > 2 or content is None:
        if not _is_blank(calls := first_of(turn, "tool_calls", "function_call")):
            message["tool_calls"] = _read_calls(calls)
        for key in ("tool_call_id", "name"):
            if text := tally.text(turn.get(key)):
                message[key] = text
        if reasoning := tally.text(first_of(turn, "reasoning_content", "reasoning", "thinking")):
            message["reasoning_content"] = reasoning
        if role == "assistant" and turn.get("weight") == 0:
            tally.count("turn-weights")
    return results if results and not message["content"] else [*results, message]


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and "text" in part and str(part.get("type", "")).endswith("text")


def _read_parts(parts: list[Any], message: Message, results: list[Message], tally: Tally) -> None:
    for part in parts:
        kind = (
            str(part.get("type", "text" if "text" in part else "unknown")) if isinstance(part, dict) else ""
        )
        if not kind or kind.endswith("text"):
            # Chat templates that take parts also join them with nothing between.
            message["content"] += tally.text(first_of(part, "text", "content", "value") if kind else part)
        elif kind in ("thinking", "reasoning"):
            message["reasoning_content"] = tally.text(first_of(part, kind, "text"))
        elif kind == "tool_use":
            message.setdefault("tool_calls", []).extend(_read_calls(part))
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            results += _read_turn(result, tally)
        else:
            raise BadRow(f"a turn has a part of the type {kind[:40]!r}, and only text can be trained on")


def _read_calls(value: Any) -> list[dict[str, Any]]:
    value = unpacked(value)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow("a tool call is not a JSON object with a name")
        arguments = unpacked(first_of(function, "arguments", "parameters", "input", "args") or {})
        if not isinstance(arguments, dict):
            raise BadRow(f"the arguments of the call to {function['name'][:40]!r} are not a JSON object")
        identity = {"id": call["id"]} if call.get("id") else {}
        function = {"name": function["name"], "arguments": arguments}
        calls.append(_plain({**identity, "type": "function", "function": function}))
    return calls


def _is_blank(value: Any) -> bool:
    return not (value.strip() if isinstance(value, str) else value)


def _plain(value: Any) -> Any:
    """A checked copy that holds only JSON's own types."""
    text = as_json(value)
    check_text(text)
    return json.loads(text)
