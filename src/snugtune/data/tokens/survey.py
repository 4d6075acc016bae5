"""Which of the data's characters a tokenizer cannot give back."""

import re
from collections import Counter
from collections.abc import Iterator

from snugtune.data.records import Record
from snugtune.data.tokens import turns
from snugtune.data.tokens.encoder import SENTINEL, Encoder
from snugtune.data.tokens.shield import CUT, Shield

SPACE_RUN = "  "
# Doubled spaces and blank lines in a prompt only separate its parts, which one space does as well.
_PROMPT_SEPARATORS = re.compile(r"(?<=\S)(?: +| *\n\n)(?=\S)")
_NAMES = {SPACE_RUN: "runs of spaces", "\n": "newlines", "\t": "tabs", "\r": "carriage returns"}


class LossSurvey:
    """Each distinct character is round-tripped once, so a pass costs far less than tokenizing."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._kept = {" "}
        self._keeps_space_runs = encoder.round_trips(f"{encoder.word}{SPACE_RUN}{encoder.word}")
        # A vocabulary of whole words has no answer for one character. Its unknown tokens are counted instead.
        self._knows_characters = type(getattr(encoder.backend, "model", None)).__name__ != "WordLevel"
        self._ends, self._shield = (encoder.tokenizer.eos_token,), Shield(encoder.control_tokens)
        whole = [re.escape(str(token)) for token in encoder.tokenizer.added_tokens_decoder.values()]
        whole = [token for token in whole if not SENTINEL.fullmatch(token) and token.strip("\\ \t\n")]
        if encoder.round_trips("<extra_id_0>"):
            whole.append(SENTINEL.pattern)
        self._whole_tokens = re.compile("|".join(sorted(whole, key=len, reverse=True)) or "(?!)")
        self.lost: Counter[str] = Counter()
        self.rows = 0
        self.first: Record | None = None
        self.last_sentinel = -1

    def observe(self, record: Record) -> None:
        if not self._knows_characters:
            return
        lost: set[str] = set()
        for text, is_trained in self._texts(record):
            if "<extra_id_" in text:
                self.last_sentinel = max([self.last_sentinel, *map(int, SENTINEL.findall(text))])
            if not self._is_known_to_survive(text if is_trained else text.replace("\n\n", " ")):
                lost |= self._lost_in(text if record.text else self._shield(text), is_trained)
        if lost:
            self.lost.update(sorted(lost))
            self.rows += 1
            self.first = self.first or record

    def _is_known_to_survive(self, text: str) -> bool:
        return self._kept.issuperset(text) and (self._keeps_space_runs or SPACE_RUN not in text)

    def _texts(self, record: Record) -> Iterator[tuple[str, bool]]:
        if record.text is not None:
            yield record.text, True
        for message in turns.as_plain_turns((*record.messages, *record.rival), record.tools):
            is_answer = message["role"] == "assistant"
            markers = self._ends + turns.END_MARKERS * is_answer
            yield turns.without_end_marker(message["content"], markers), is_answer

    def _lost_in(self, text: str, is_trained: bool) -> set[str]:
        text = self._whole_tokens.sub(self._encoder.word, text).replace(CUT, "").strip()
        if not is_trained:
            text = _PROMPT_SEPARATORS.sub(" ", text)
        lost = {character for character in set(text) - self._kept if not self._keeps(character)}
        return lost | {SPACE_RUN} if SPACE_RUN in text and not self._keeps_space_runs else lost

    def _keeps(self, character: str) -> bool:
        if character in self.lost:
            return False
        word = self._encoder.word
        between_words = self._encoder.round_trips(word + character + word)
        # WordPiece gives punctuation back with spaces around it, which loses no character.
        if between_words or (not character.isspace() and self._encoder.round_trips(character)):
            self._kept.add(character)
        return character in self._kept

    def description(self, most: int = 12) -> str:
        names = [
            _NAMES.get(each) or (each if each.isprintable() else f"U+{ord(each):04X}")
            for each, _ in self.lost.most_common(most)
        ]
        more = f" and {len(self.lost) - most:,} more" if len(self.lost) > most else ""
        return ", ".join(names) + more
