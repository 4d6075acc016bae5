"""Records to examples of any length, a small batch at a time."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from snugtune.data.corpus import Tokens
from snugtune.data.records import Record, trained_from
from snugtune.data.tokens.chat_format import ChatFormat, Notice
from snugtune.data.tokens.encoder import Encoder, Ids, MarkedText, Span
from snugtune.data.tokens.forking import forked
from snugtune.data.tokens.notices import Notices
from snugtune.data.tokens.source_format import SourceFormat, TextPair, framed
from snugtune.data.tokens.store import ROW, Kind, Writer
from snugtune.data.tokens.survey import LossSurvey
from snugtune.data.tokens.template_traits import TemplateRefusal
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job

# Enough to keep the tokenizer's threads busy, and a few tens of megabytes while it works.
_BATCH_CHARACTERS = 100_000
_SPACES = bytes.maketrans(b"\t\n\r\v\f", b"     ")

# A record as text, ready to tokenize. A string is a document.
Text = MarkedText | TextPair | str
# One text, or those of a preference pair's two sides.
Draft = list[Text]


class Example(NamedTuple):
    kind: Kind
    ids: Ids
    trained: list[Span]
    source_length: int = 0

    @property
    def tokens(self) -> Tokens:
        trained = np.zeros(len(self.ids), np.bool_)
        for start, end in self.trained:
            trained[start:end] = True
        return np.asarray(self.ids, np.int32), trained


class ExampleMaker:
    """Tokenizes one file's records, and remembers what the user should hear about them."""

    def __init__(self, encoder: Encoder, job: Job, *, is_seq2seq: bool) -> None:
        self._encoder = encoder
        self._skip_bad_rows, self._objective = job.skip_bad_rows, job.objective
        self.chat, self._pairs = None if is_seq2seq else ChatFormat(encoder), SourceFormat(encoder)
        self._document_frame = encoder.frame()[0], [encoder.tokenizer.eos_token_id]
        self._unknown_id = _unknown_id(encoder)
        self.notices = Notices()
        self.survey = LossSurvey(encoder)

    def write(self, records: Iterable[Record], writer: Writer) -> None:
        for batch in self._batches(records):
            self._write_batch(self._tokenized(batch), writer)

    def _batches(self, records: Iterable[Record]) -> Iterator[list[tuple[Record, Draft]]]:
        batch: list[tuple[Record, Draft]] = []
        characters = 0
        for record in records:
            self.survey.observe(record)
            for draft in self._drafts(record):
                batch.append((record, draft))
                characters += sum(map(_size, draft))
                if characters >= _BATCH_CHARACTERS:
                    yield batch
                    batch, characters = [], 0
        yield batch

    def _drafts(self, record: Record) -> list[Draft]:
        if record.text is not None:
            if self._objective == "grpo":
                raise InputError(
                    f"{record.file} line {record.line} is plain text, but GRPO needs a prompt to answer.",
                    'Name its column, as in --prompt "{question}".',
                )
            if self.chat is None:
                raise InputError(
                    f"{record.file} line {record.line} is plain text, but an encoder-decoder model learns to "
                    "turn a prompt into an answer.",
                    'Name both columns, as in --prompt "{question}" --response "{answer}", or tune a causal '
                    "model, such as HuggingFaceTB/SmolLM2-135M, on the text.",
                )
            return [[record.text]]
        notice = partial(self.notices.add, record)
        if record.is_rejected and self._objective != "kto":
            notice("rejected-rows")
            return []
        try:
            drafts = self._conversation_drafts(record, notice)
        except TemplateRefusal as refusal:
            self._refuse(record, f"the model's chat template refuses it: {refusal}")
            return []
        if not drafts:
            notice("nothing-to-train")
        return drafts

    def _conversation_drafts(self, record: Record, notice: Notice) -> list[Draft]:
        messages, tools = record.messages, record.tools
        as_text = self.chat.marked_texts if self.chat else self._pairs.pairs
        if self._objective in ("auto", "sft"):
            return [[each] for each in as_text(messages, tools, notice)]
        if self._objective == "grpo" and self.chat:
            return [[self.chat.as_asked(messages, tools)]]
        # A label judges the answer to the last question.
        asked = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=0)
        sides = (messages, record.rival) if record.rival else (trained_from(messages, asked),)
        texts = [as_text(side, tools, notice) for side in sides]
        # Of several, an encoder-decoder's first has the same source in both sides, and a chat's last has every turn.
        which = 0 if record.rival and not self.chat else -1
        return [[each[which] for each in texts]] if all(texts) else []

    def _refuse(self, record: Record, reason: str) -> None:
        if not self._skip_bad_rows:
            raise InputError(
                f"{record.file} line {record.line}: {reason}", "Mend the row, or pass --skip-bad-rows."
            )
        self.notices.add(record, "untokenizable-rows")

    def _tokenized(self, batch: list[tuple[Record, Draft]]) -> list[tuple[Record, list[Example]]]:
        try:
            examples = iter(self._examples([text for _, draft in batch for text in draft]))
        except Exception as error:  # The Rust tokenizer raises a bare Exception, which names no row.
            if type(error) not in (Exception, TypeError, UnicodeEncodeError):
                raise
            if len(batch) > 1:
                return [each for entry in batch for each in self._tokenized([entry])]
            self._refuse(batch[0][0], f"the tokenizer cannot read it: {error}")
            return []
        return [(record, [next(examples) for _ in draft]) for record, draft in batch]

    def _examples(self, drafts: list[Text]) -> list[Example]:
        encoder = self._encoder
        pairs = [draft for draft in drafts if isinstance(draft, TextPair)]
        sources = iter(encoder.encode_texts([pair.source for pair in pairs]))
        targets = iter(encoder.encode_texts([pair.target for pair in pairs], as_target=True))
        chats = iter(encoder.encode_marked([draft for draft in drafts if isinstance(draft, MarkedText)]))
        documents = iter(encoder.encode_texts([draft for draft in drafts if isinstance(draft, str)]))
        examples = []
        for draft in drafts:
            if isinstance(draft, TextPair):
                cut = len(ids := self._pairs.framed(next(sources)))
                ids.extend(self._pairs.framed(next(targets), as_target=True))
                kind = Kind.PAIR_WITH_HISTORY if draft.has_history else Kind.PAIR
                examples.append(Example(kind, ids, [(cut, len(ids))], cut))
            elif isinstance(draft, MarkedText):
                ids, spans = next(chats)
                # Nothing comes before the first token to predict it from.
                examples.append(
                    Example(Kind.CONVERSATION, ids, [(max(start, 1), end) for start, end in spans])
                )
            else:
                ids = framed(next(documents), *self._document_frame)
                examples.append(Example(Kind.DOCUMENT, ids, [(1, len(ids))]))
        return examples

    def _write_batch(self, batch: list[tuple[Record, list[Example]]], writer: Writer) -> None:
        kept, rows = [], []
        latest, marks = None, (0, 0, 0)
        for record, sides in batch:
            if not all(any(end > start for start, end in side.trained) for side in sides):
                self.notices.add(record, "nothing-to-train")
                continue
            tokens = [side.tokens for side in sides]
            if (made := forked(*tokens) if record.rival else (tokens[0], 0, 0)) is None:
                self.notices.add(record, "same-answers")
                continue
            if self._unknown_id is not None and any(self._unknown_id in side.ids for side in sides):
                self._notice_unknown(record)
            if record is not latest:
                latest, marks = record, hashes(record)
            (ids, trained), *fork = made
            kept.append((ids, trained))
            sizes = len(ids), sides[0].source_length, np.count_nonzero(trained), *fork
            rows.append((*sizes, sides[0].kind, record.is_rejected, record.line, *marks))
        if kept:
            all_ids, all_trained = map(np.concatenate, zip(*kept, strict=True))
            writer.add(all_ids, all_trained, np.array(rows, dtype=ROW))

    def _notice_unknown(self, record: Record) -> None:
        texts = [record.text or "", *(message["content"] for message in record.messages)]
        if not any(self._encoder.tokenizer.unk_token in text for text in texts):
            self.notices.add(record, "unknown-tokens")


def _unknown_id(encoder: Encoder) -> int | None:
    """Byte-level tokenizers have no unknown text, and name their end token as the unknown one."""
    tokenizer = encoder.tokenizer
    others = (tokenizer.eos_token_id, tokenizer.bos_token_id)
    return None if tokenizer.unk_token_id in others or encoder.round_trips("𐀀") else tokenizer.unk_token_id


def _size(draft: Text) -> int:
    if isinstance(draft, TextPair):
        return len(draft.source) + len(draft.target) + 1
    return len(draft if isinstance(draft, str) else draft.text) + 1


def hashes(record: Record) -> tuple[int, int, int]:
    """Of the first question, the whole record and its group. Letter case and spacing make no difference."""
    group = 0 if record.group is None else _hash(record.group)
    if record.text is not None:
        return (content := _hash(record.text)), content, group
    opening = next((message["content"] for message in record.messages if message["role"] == "user"), "")
    parts = [each["content"] for each in record.messages]
    parts += [json.dumps(each["tool_calls"], default=str) for each in record.messages if "tool_calls" in each]
    if record.row is not None and not parts[-1]:
        # With no answer, it is the other columns that tell two rows with one prompt apart.
        parts.append(json.dumps(record.row, default=str))
    return _hash(opening), _hash(" \0 ".join(parts)), group


def _hash(text: str) -> int:
    data = text.casefold().encode("utf-8", "surrogatepass").translate(_SPACES).strip()
    # Splitting it would make an object of every word.
    while b"  " in data:
        data = data.replace(b"  ", b" ")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)
