"""Bring OpenAI, ShareGPT and Anthropic conversations to the form that chat templates take."""

import json
import re
from typing import Any

from snugtune.data.reading.json_values import as_json, unpacked
from snugtune.data.reading.limits import BadRow
from snugtune.data.reading.names import MISSING, first_of, fold, listed, lookup
from snugtune.data.reading.tally import Tally, check_text
from snugtune.data.records import Message, is_trained, joined, merged

_ROLE_NAMES = {
    "system": "system developer",
    "user": "user human prompter customer",
    "assistant": "assistant gpt chatgpt bot chatbot model ai bard bing agent",
    "tool": "tool function observation ipython functionresponse toolresponse toolresult",
    "call": "functioncall toolcall",
}
_ROLES = {name: role for role, known in _ROLE_NAMES.items() for name in known.split()}
_SPEAKER_KEYS = ("role", "from", "speaker", "author")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message", "refusal")
_CALL_KEYS = ("tool_calls", "function_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TOOL_KEYS = ("tools", "functions")
# Whether a turn is trained, as OpenAI, ms-swift, LLaMA-Factory and Axolotl say it.
_MARK_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "train", "training")
_SPAN_KEYS = ("train_detail", "training_detail")
_READ_KEYS = {
    *map(
        fold,
        (
            *_SPEAKER_KEYS,
            *_CONTENT_KEYS,
            *_CALL_KEYS,
            *_REASONING_KEYS,
            *_TOOL_KEYS,
            *_MARK_KEYS,
            *_SPAN_KEYS,
        ),
    ),
    *("toolcallid", "name", "masked", "id", "type"),
}
# Also as PostgreSQL exports them, and as spreadsheets do in some other languages.
_TRUTHS = {
    **dict.fromkeys(("true", "yes", "t", "y", "wahr", "vrai", "verdadero", "verdadeiro", "vero"), True),
    **dict.fromkeys(("false", "no", "f", "n", "falsch", "faux", "falso"), False),
}
_LIST_START = re.compile(r"""\[\s*\{|\{\s*["']messages["']""")
_SPEAKING = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](?:system|user|human|assistant|gpt)["']""")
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
        has_content = any(lookup(turns[0], key) is not MISSING for key in (*_CONTENT_KEYS, *_CALL_KEYS))
        if isinstance(speaker, str) and fold(speaker) in _ROLES and has_content:
            return turns
    return None


def require_whole(value: Any) -> None:
    """Messages that were cut short or mistyped in a cell must not be trained on as if they were text."""
    is_messages = isinstance(value, str) and _LIST_START.match(value) and _SPEAKING.search(value)
    if is_messages and isinstance(unpacked(value), str):
        raise BadRow(f"it holds messages that are not valid JSON: {value[:40]!r}")


def read_turns(turns: Any, tally: Tally) -> list[Message]:
    turns = unpacked(turns)
    if not isinstance(turns, list):
        raise turns if isinstance(turns, BadRow) else BadRow("its conversation is not a list of turns")
    messages: list[Message] = []
    for turn in turns:
        if isinstance(turn, dict) and first_of(turn, *_SPEAKER_KEYS) is not None:
            for message in _read_turn(turn, tally):
                is_more = "tool_calls" in message and messages and messages[-1]["role"] == "assistant"
                messages.append(merged(messages.pop(), message) if is_more else message)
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
    """The conversation up to its last trained answer, checked."""
    messages = [message for message in messages if message["role"] != "system" or message["content"].strip()]
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        raise BadRow("it has no assistant turn to train on")
    kept = messages[
        : next((index for index in reversed(answers) if is_trained(messages[index])), answers[-1]) + 1
    ]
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
    message: Message = {"role": "assistant" if role == "call" else role, "content": ""}
    results: list[Message] = []
    parts = [content] if _is_text_part(content) else content if isinstance(content, list) else []
    if role == "call":
        # LLaMA-Factory lets reasoning stand before the call, and tags around it.
        before, call = _split_call(content) if isinstance(content, str) else ("", content)
        message |= {"content": tally.text(before), "tool_calls": _read_calls(call)}
    elif parts and (role != "tool" or all(map(_is_text_part, parts))):
        for part in parts:
            _read_part(part, message, results, tally)
    else:
        message["content"] = tally.text(content)
    if len(turn) > 2 or content is None:
        _read_extras(turn, message, tally)
    if (
        role in ("assistant", "call")
        and (parts or len(turn) > 2)
        and not _is_marked_to_train(turn, parts, tally)
    ):
        message["weight"] = 0
    return results if results and not message["content"] else [*results, message]


def _split_call(text: str) -> tuple[str, str]:
    reasoning, tag, call = (
        text.partition("</think>") if text.lstrip().startswith("<think>") else ("", "", text)
    )
    return reasoning + tag, call.strip().removeprefix("<tool_call>").removesuffix("</tool_call>")


def _read_extras(turn: dict[str, Any], message: Message, tally: Tally) -> None:
    for key in _CALL_KEYS:
        if not _is_blank(calls := first_of(turn, key)):
            message["tool_calls"] = [*message.get("tool_calls", ()), *_read_calls(calls)]
    for key in ("tool_call_id", "name"):
        if text := tally.text(turn.get(key)):
            message[key] = text
    thoughts = [
        message.get("reasoning_content"),
        *(tally.text(first_of(turn, key)) for key in _REASONING_KEYS),
    ]
    if reasoning := joined(*dict.fromkeys(thoughts)):
        message["reasoning_content"] = reasoning
    if tools := [tool for key in _TOOL_KEYS for tool in read_tools(first_of(turn, key))]:
        message["tools"] = tools
    if unread := [key for key, value in turn.items() if fold(key) not in _READ_KEYS and not _is_blank(value)]:
        tally.count("unused-fields", f": {listed(unread)}")


def _is_marked_to_train(turn: dict[str, Any], parts: list[Any], tally: Tally) -> bool:
    """A turn is trained whole or not at all, so a mark on a part or a span of it counts for all."""
    spans = unpacked(first_of(turn, *_SPAN_KEYS))
    marked = [
        each for each in (turn, *parts, *(spans if isinstance(spans, list) else ())) if isinstance(each, dict)
    ]
    marks = [mark for each in marked for key in _MARK_KEYS if (mark := first_of(each, key)) not in (None, "")]
    truths = {truth(mark) for mark in marks} | ({False} if truth(turn.get("masked")) else set())
    if None in truths or len(truths) > 1:
        tally.count("turn-weights")
    if False in truths:
        tally.count("untrained-turns")
    return False not in truths


def truth(value: Any) -> bool | None:
    """None for anything but a yes or a no."""
    try:
        return {1.0: True, 0.0: False}.get(float(str(value)))
    except ValueError:
        return _TRUTHS.get(str(value).strip().lower())


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, dict) and str(part.get("type", "")).endswith("text")
    return is_text and ("text" in part or "value" in part)


def _read_part(part: Any, message: Message, results: list[Message], tally: Tally) -> None:
    part = part if isinstance(part, dict) else {"text": part}
    kind = str(part.get("type") or ("text" if "text" in part else "unknown"))
    value = first_of(part, kind, *_CONTENT_KEYS)
    if kind.endswith("text") or kind == "refusal":
        # Chat templates that take parts also join them with nothing between.
        message["content"] += tally.text(value)
    elif kind in ("thinking", "reasoning"):
        message["reasoning_content"] = joined(message.get("reasoning_content"), tally.text(value))
    elif kind in ("tool_use", "tool_call", "function_call"):
        message.setdefault("tool_calls", []).extend(_read_calls(value or part))
    elif kind in ("tool_result", "tool_response"):
        results += _read_turn(
            {"role": "tool", "content": value, "tool_call_id": part.get("tool_use_id")}, tally
        )
    elif kind == "tools":
        message["tools"] = list(read_tools(value))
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
