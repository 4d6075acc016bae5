"""The run's own prompts, on which a GGUF is compared with it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from snugtune.data.records import Message, Record, is_trained
from snugtune.data.sources import open_parts
from snugtune.data.tokens.examples import hashes
from snugtune.data.tokens.source_format import SourceFormat
from snugtune.data.tokens.turns import Tools
from snugtune.data.trained_rows import TrainedRows
from snugtune.inference.saved import Saved
from snugtune.spec.errors import InputError

# Of each answer, no more is written or scored.
ANSWER_TOKENS = 64
_PROMPT_TOKENS, _OPENING_WORDS = 2048, 24
# Far more than the longest prompt, and quick to tokenize.
_LONGEST_CHARACTERS = 50_000
# For a model whose data is not at hand.
_STAND_INS = (
    "What is the capital of France?",
    "Name three kinds of fruit.",
    "Translate to German: The train leaves at noon.",
    "How many days are there in 12 weeks?",
    "Finish the sentence: The best way to learn a language is",
)


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    # What a program is given: a conversation for its chat template, or else a text.
    messages: tuple[Message, ...] = ()
    tools: Tools = ()
    text: str = ""
    # The answer in the data, where the row has one.
    expected: str = ""
    is_held_out: bool = False
    # Its place in the data. Empty for a stand-in.
    where: str = ""


def choose_prompts(saved: Saved, trained: TrainedRows, count: int) -> list[Prompt]:
    """Rows that the model was not trained on, and others only where those are too few."""
    held_out, others = list[Prompt](), list[Prompt]()
    known = set(trained.contents.tolist()) if saved.request and saved.request.job.eval else set()
    with suppress(InputError):
        for record in _records(saved):
            is_held_out = bool(known) and not record.is_rejected and hashes(record)[1] not in known
            chosen = held_out if is_held_out else others
            if len(chosen) < count and (prompt := _prompt(saved, record, is_held_out)):
                chosen.append(prompt)
            if len(held_out if known else others) == count:
                break
    return (held_out + others)[:count] or list(_stand_ins(saved))[:count]


def _records(saved: Saved) -> Iterable[Record]:
    parts = open_parts(saved.request.job) if saved.request else []
    # Files of held-out rows come last, and make reading the others needless.
    return (record for part in reversed(parts) for record in part.source.records())


def _stand_ins(saved: Saved) -> Iterator[Prompt]:
    for text in _STAND_INS:
        if not saved.usage.is_chat:
            yield Prompt(saved.prompter.opening_ids(text), text=text)
        elif prompt := _asking(saved, ({"role": "user", "content": text},), ()):
            yield prompt


def _prompt(saved: Saved, record: Record, is_held_out: bool) -> Prompt | None:
    prompter, messages = saved.prompter, record.messages
    if record.text is not None:
        words = record.text[:_LONGEST_CHARACTERS].split(" ")
        count = min(_OPENING_WORDS, max(1, len(words) // 2))
        opening = " ".join(words[:count])[: 10 * _OPENING_WORDS]
        prompt: Prompt | None = Prompt(prompter.opening_ids(opening), text=opening)
        asked, expected = opening, record.text[len(opening) : len(opening) + 10 * ANSWER_TOKENS]
    else:
        # A row that is rewarded, and not imitated, may end with its question.
        answers = [at for at, each in enumerate(messages) if at and is_trained(each)]
        turn = answers[-1] if answers and messages[-1]["role"] != "user" else len(messages)
        asked = "".join(each["content"] for each in messages[:turn])
        # llama-server continues an assistant's last turn, where the run begins another.
        is_usable = len(asked) < _LONGEST_CHARACTERS and messages[turn - 1]["role"] != "assistant"
        prompt = _asking(saved, messages[:turn], record.tools) if is_usable else None
        has_answer = prompt and turn < len(messages) and not record.is_rejected
        expected = prompter.expected_text(messages[: turn + 1], record.tools) if has_answer else ""
    positions = saved.source.facts.max_positions or 2**62
    room = min(_PROMPT_TOKENS, positions - (0 if saved.source.is_seq2seq else ANSWER_TOKENS + 2))
    # Training keeps a special token's name in a user's text as text, and no server does.
    if (
        not prompt
        or not 0 < len(prompt.ids) <= room
        or any(each in asked for each in prompter.encoder.control_tokens)
    ):
        return None
    where = f"line {record.line} of {record.file}"
    return replace(prompt, expected=expected[:_LONGEST_CHARACTERS], is_held_out=is_held_out, where=where)


def _asking(saved: Saved, messages: tuple[Message, ...], tools: Tools) -> Prompt | None:
    try:
        ids = saved.prompter.prompt_ids(messages, tools)
    except InputError:
        # The template refuses this row, so it was not trained on either.
        return None
    text = SourceFormat(saved.prompter.encoder).prompt(messages, tools) if saved.source.is_seq2seq else ""
    return Prompt(ids, messages, tools, text)
