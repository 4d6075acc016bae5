"""Prompts and answers at generation, in the very form that training gave them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from snugtune.data.records import Message
from snugtune.data.tokens.chat_format import ChatFormat, TemplateRefusal
from snugtune.data.tokens.encoder import Encoder
from snugtune.data.tokens.source_format import SourceFormat
from snugtune.spec.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def prompt_ids(
    tokenizer: PreTrainedTokenizerBase,
    messages: Sequence[Message],
    *,
    is_seq2seq: bool,
    tools: Sequence[dict[str, Any]] = (),
) -> list[int]:
    """The ids that ask for the next assistant turn. A tokenizer with no template gets the plain one."""
    encoder = Encoder(tokenizer)
    if is_seq2seq:
        source_format = SourceFormat(encoder)
        return source_format.framed_source(encoder.encode([source_format.prompt(messages, tools)])[0])
    try:
        return encoder.encode_prompt(ChatFormat(encoder).prompt(messages, tools))
    except TemplateRefusal as refusal:
        raise InputError(f"The model's chat template refuses this conversation: {refusal}") from refusal


def answer_text(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], *, is_seq2seq: bool) -> str:
    """Generated ids as text, without the end token or what the template writes around an answer."""
    encoder = Encoder(tokenizer)
    # Sentinels are special tokens too, but they are part of an answer.
    structure = {token for token, text in encoder.special_tokens.items() if "<extra_id_" not in text}
    text = encoder.decode([token for token in ids if token not in structure])
    return text if is_seq2seq else ChatFormat(encoder).bare_answer(text)
