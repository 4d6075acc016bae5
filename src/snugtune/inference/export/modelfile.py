"""Ollama's Modelfile. Ollama takes a Go template, so one is made from what the run's Jinja writes around each turn."""

import re
from contextlib import suppress
from dataclasses import dataclass

from snugtune.data.records import Message
from snugtune.data.sources import open_parts
from snugtune.data.tokens.chat_format import ChatFormat
from snugtune.data.tokens.shield import CUT
from snugtune.data.tokens.template_traits import TemplateRefusal
from snugtune.data.tokens.turns import Tools
from snugtune.inference.export.gguf.converting import adds_start_token
from snugtune.inference.export.gguf.prompts import Prompt
from snugtune.inference.saved import Saved
from snugtune.spec.errors import InputError

_MARK = "Qzturn{}zQ"
_USUAL_CONTEXT = 4096
WITHOUT_OLLAMA = "Leave out --ollama. llama-server runs the GGUF with the template as it is."


@dataclass(frozen=True)
class Layout:
    """The text that a chat template writes between the contents of turns."""

    opening: str
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    asking: str

    @classmethod
    def of(cls, saved: Saved) -> "Layout":
        opening, asking = _between(saved, "user")
        before_system, after_system, _ = _between(saved, "system", "user")
        _, before_answer, after_answer, _ = _between(saved, "user", "assistant", "user")
        return cls(opening, before_system, after_system, before_answer, after_answer, asking)

    def go_template(self, system: str | None) -> str:
        """`system` is for a conversation that has none."""
        opening = self.opening if system is None else self.before_system + system + self.after_system
        return (
            f"{{{{- if .System }}}}{_go(self.before_system)}{{{{ .System }}}}{_go(self.after_system)}\n"
            f"{{{{- else }}}}{_go(opening)}{{{{ end }}}}\n"
            "{{- $answering := false }}\n"
            "{{- range .Messages }}\n"
            f'{{{{- if eq .Role "assistant" }}}}{_go(self.before_answer)}'
            "{{ .Content }}{{ $answering = true }}\n"
            f'{{{{- else if ne .Role "system" }}}}{{{{ if $answering }}}}{_go(self.after_answer)}{{{{ end }}}}'
            "{{ .Content }}{{ $answering = false }}\n"
            "{{- end }}{{ end }}\n"
            f"{{{{- if not $answering }}}}{_go(self.asking)}{{{{ end }}}}"
        )

    def text(self, messages: tuple[Message, ...]) -> str:
        """What the Go template makes of a conversation that ends with a question."""
        has_system = messages[0]["role"] == "system"
        text = self.before_system + messages[0]["content"] + self.after_system if has_system else self.opening
        for each in messages[has_system:]:
            is_answer = each["role"] == "assistant"
            text += self.before_answer + each["content"] + self.after_answer if is_answer else each["content"]
        return text + self.asking


def modelfile(saved: Saved, gguf_name: str) -> str:
    if saved.source.is_seq2seq:
        raise InputError("Ollama does not run encoder-decoder models such as T5.", "Leave out --ollama.")
    lines = [f'FROM "./{gguf_name}"']
    if saved.usage.is_chat:
        system = _shared_system(saved)
        is_quotable = bool(system and _is_quotable(system))
        lines += [f'TEMPLATE """{Layout.of(saved).go_template(None if is_quotable else system)}"""']
        lines += [f'SYSTEM """{system}"""'] * is_quotable
    else:
        lines += ['TEMPLATE "{{ .Prompt }}"']
    ends = saved.prompter.encoder.tokenizer.convert_ids_to_tokens(list(saved.stop_ids))
    lines += [f'PARAMETER stop "{end}"' for end in ends if end and end.isprintable() and '"' not in end]
    # Left to itself, Ollama samples and punishes repeats, and the run did neither.
    penalty = float(saved.generation.get("repetition_penalty") or 1)
    lines += ["PARAMETER temperature 0", f"PARAMETER repeat_penalty {penalty:g}"]
    if (length := (saved.request and saved.request.job.max_length) or 0) > _USUAL_CONTEXT:
        lines += [f"PARAMETER num_ctx {length}"]
    return "\n".join(lines) + "\n"


def differing_prompts(saved: Saved, prompts: list[Prompt]) -> int:
    """Those that the Go template writes otherwise than the run's, as it does any with tools."""
    layout = Layout.of(saved) if saved.usage.is_chat else None
    return sum(
        layout.text(each.messages) != _rendered(saved, each.messages, each.tools)
        for each in prompts
        if layout and each.messages
    )


def _shared_system(saved: Saved) -> str | None:
    """That of every trained row. The first few may share one that is only for their task, or their customer."""
    systems: set[str | None] = set()
    with suppress(InputError):
        parts = open_parts(saved.request.job) if saved.request else []
        records = (each for part in parts if part.role != "held_out" for each in part.source.records())
        for first in (each.messages[0] for each in records if each.messages):
            systems.add(first["content"] if first["role"] == "system" else None)
            if None in systems or len(systems) > 1:
                return None
        return next(iter(systems), None)
    return None


def _is_quotable(text: str) -> bool:
    """A Modelfile has no escapes, and Ollama drops what is not printable, such as a no-break space or a joiner."""
    is_kept = all(each.isprintable() or each in "\t\r\n" for each in text)
    return is_kept and '"""' not in text and '"' not in text[0] + text[-1]


def _between(saved: Saved, *roles: str) -> list[str]:
    marks = [_MARK.format(at) for at in range(len(roles))]
    text = _rendered(
        saved, tuple({"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True))
    )
    if re.findall(_MARK.format(r"\d"), text) != marks:
        message = "This model's chat template does not write each turn once and in order, as Ollama's must."
        raise InputError(message, WITHOUT_OLLAMA)
    return re.split(_MARK.format(r"\d"), text)


def _rendered(saved: Saved, messages: tuple[Message, ...], tools: Tools = ()) -> str:
    encoder = saved.prompter.encoder
    try:
        text = ChatFormat(encoder).prompt(messages, tools).replace(CUT, "")
    except TemplateRefusal as refusal:
        raise InputError(
            f"The model's chat template refuses a plain conversation: {refusal}", WITHOUT_OLLAMA
        ) from refusal
    # Ollama puts the start token there itself.
    return text.removeprefix(encoder.tokenizer.bos_token) if adds_start_token(saved) else text


def _go(text: str) -> str:
    """As a Go string, so that nothing in it is read as template or ends the Modelfile's quotes."""
    return f'{{{{ "{"".join(map(_in_go, text))}" }}}}' if text else ""


def _in_go(character: str) -> str:
    if character.isprintable() and character not in '"\\':
        return character
    code = ord(character)
    return "\\n" if character == "\n" else f"\\u{code:04x}" if code < 2**16 else f"\\U{code:08x}"
