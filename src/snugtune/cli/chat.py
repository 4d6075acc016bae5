"""`generate` on a terminal or in a pipe: one prompt, a prompt on each line, or a chat."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from snugtune.api.generation import Conversation, Prompt
from snugtune.cli.streams import open_console, stdout_kept_clean
from snugtune.cli.text import finding_text, plain
from snugtune.data.prompting import needed_fields
from snugtune.data.records import Message
from snugtune.spec.encodings import decoded
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.options import validated

_COMMAND = re.compile(r"/([A-Za-z]+|\?)")
_LEAVING, _RESTARTING = ("/quit", "/exit", "/bye", "/q"), ("/new", "/clear", "/reset")
_HELP = """/new    forget the chat so far
/exit   leave, as /quit and Ctrl-D do
/help   show this
Ctrl-C stops an answer. To send a lone word that begins with a slash, double the slash."""


def converse(model: str, prompt: Prompt | None, options: dict[str, Any], as_json: bool) -> None:
    output, is_terminal = sys.stdout, sys.stdin is not None and sys.stdin.isatty()
    encoding = validated(
        Job, {"model": model, "encoding": options.pop("encoding")}, "--{}".format, "generate"
    ).encoding
    if prompt is None and as_json and is_terminal:
        raise InputError("--json needs a PROMPT, or prompts from a pipe.", "Leave it out to chat.")

    def show(conversation: Conversation, turns: list[Message], on_one_line: bool = False) -> str:
        is_reasoning = False

        def think(text: str) -> None:
            nonlocal is_reasoning
            is_reasoning = True
            _say(text, end="")

        def write(text: str) -> None:
            nonlocal is_reasoning
            if is_reasoning:
                is_reasoning = False
                _say("")
            safe = plain(text).plain
            print(safe.replace("\n", "\\n") if on_one_line else safe, end="", file=output, flush=True)

        try:
            result = conversation.answer([turns], write, think)
        except KeyboardInterrupt:
            print(file=output, flush=True)
            raise
        print(file=output, flush=True)
        for finding in result.findings:
            open_console(stderr=True).print(finding_text(finding))
        if result.hit_limit:
            _say("note: The answer was cut at the limit. --max-new-tokens raises it.")
        return result.text

    with (
        stdout_kept_clean(),
        Conversation(
            model, options, spare_rows=int(prompt is None and not as_json), say=_say
        ) as conversation,
    ):
        fields = needed_fields(conversation.saved.usage.prompt)
        if as_json:
            prompts = [_as_fields(prompt, fields)] if prompt is not None else list(_piped(fields, encoding))
            result = conversation.answer([conversation.turns(each) for each in prompts])
            print(result.model_dump_json(), file=output)
        elif prompt is not None:
            show(conversation, conversation.turns(_as_fields(prompt, fields)))
        elif not is_terminal:
            for each in _piped(fields, encoding):
                show(conversation, conversation.turns(each), on_one_line=True)
        else:
            _chat(conversation, fields, show)


def _chat(conversation: Conversation, fields: list[str], show: Any) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  Importing it gives `input` its editing keys. Windows has them without.
    remembers = conversation.remembers
    _say(f"{'/new starts again. ' if remembers else 'Each prompt stands alone. '}/help lists the commands.")
    history: list[Message] = []
    while True:
        try:
            command, typed = _typed(fields if len(fields) > 1 else [""])
        except (EOFError, KeyboardInterrupt):
            _say("")
            return
        if command in _LEAVING:
            return
        if command in _RESTARTING:
            history = []
            _say("The chat starts again.")
        elif command:
            _say(_HELP if command in ("/help", "/?") else f"There is no command {command}.\n{_HELP}")
        elif any(text.strip() for text in typed.values()):
            try:
                turns = conversation.turns(typed.get("", typed), history)
                answer = show(conversation, turns)
            except InputError as error:
                _say(f"error: {error}")
            except KeyboardInterrupt:
                pass
            else:
                history = [*turns, {"role": "assistant", "content": answer}] if remembers else []


def _typed(names: list[str]) -> tuple[str | None, dict[str, str]]:
    """A command, or else each field's text."""
    typed = {}
    for name in names:
        with contextlib.redirect_stdout(sys.__stdout__):
            text = input(f"{plain(name).plain}> ")
        if _COMMAND.fullmatch(text.strip()):
            return text.strip().lower(), {}
        typed[name] = (
            text.strip()[1:] if _COMMAND.fullmatch(text.strip()[1:]) and text.strip()[0] == "/" else text
        )
    return None, typed


def _piped(fields: list[str], encoding: str | None) -> Iterator[Prompt]:
    """Whole lines are decoded as they arrive, so that a program can wait for each answer."""
    pipe: Any = sys.stdin and sys.stdin.buffer
    while pipe and (block := pipe.read1(2**24)):
        block += b"" if block.endswith((b"\n", b"\n\0")) else pipe.readline()
        text = decoded(block, "The piped input", "Name its encoding with --encoding.", encoding)
        yield from (_as_fields(line.rstrip("\r"), fields) for line in text.split("\n") if line.strip())


def _as_fields(prompt: Prompt, fields: list[str]) -> Prompt:
    """A JSON object that has the template's fields, or messages, is a row of data and not text."""
    if isinstance(prompt, str) and prompt.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            row = json.loads(prompt)
            if isinstance(row.get("messages"), list) or any(
                name.split(".")[0].split("[")[0] in row for name in fields
            ):
                return row
    return prompt


def _say(text: str, end: str = "\n") -> None:
    open_console(stderr=True).print(plain(text, "dim"), end=end)
