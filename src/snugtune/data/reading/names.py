"""The usual names of columns and parts, matched whatever their case and spacing."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


PROMPT = _words(
    "instruction instructions prompt question questions query problem request user human q prompttext "
    "questiontext userprompt userinput usermessage userquery userquestion sqlprompt"
)
ANSWER = _words(
    "output outputs completion response responses answer answers target targets tgt assistant reply solution "
    "expectedanswer expectedoutput expectedresponse correctanswer idealanswer outputtext targettext "
    "answertext responsetext assistantresponse assistantmessage gpt bot"
)
CONTEXT = _words("input inputs inputtext context passage paragraph schema sqlcontext document article")
# These are the prompt or the answer only when no column has a plainer name.
WEAK_PROMPT = _words("source src sourcetext text sentence dialogue")
WEAK_ANSWER = _words(
    "summary highlights sql label sentiment intent translation ideal reference groundtruth a"
)
SYSTEM = _words("system systemprompt systemmessage")
HISTORY = _words("history")
TOOLS = _words("tools functions")
LABEL = _words("label ktotag")
CHAT = _words("messages conversations conversation chat dialog dialogue turns")
TEXT = _words("text content document body")
CHOICES = _words("choices options")
CHOSEN = _words("chosen preferred preferredoutput chosenresponse responsechosen accepted")
REJECTED = _words("rejected nonpreferredoutput rejectedresponse responserejected dispreferred")
TREE = _words("messageid parentid messagetreeid role")
KNOWN = (
    PROMPT | ANSWER | CONTEXT | WEAK_PROMPT | WEAK_ANSWER | SYSTEM | CHAT | TEXT | CHOSEN | REJECTED | TREE
)

_SPLITS = {
    "train": _words("train training"),
    "validation": _words("validation valid val dev eval evaluation"),
    "test": _words("test testing"),
}

MISSING: Any = object()


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Only the letters and digits, in lower case: "Expected Answer " is "expected_answer"."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


@lru_cache(maxsize=4096)
def meaning(name: str) -> str:
    """The folded name without remarks in brackets: "Context (optional)" is a context."""
    return fold(re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", name)) or fold(name)


def named(columns: Iterable[str], names: Collection[str]) -> list[str]:
    return [column for column in columns if meaning(column) in names]


def lookup(fields: dict[str, Any], name: str) -> Any:
    """The value under the nearest spelling of a name, or MISSING."""
    if name in fields:
        return fields[name]
    if wanted := fold(name):
        for simplify in (fold, meaning):
            for key, value in fields.items():
                if simplify(key) == wanted:
                    return value
    return MISSING


def first_of(fields: dict[str, Any], *names: str) -> Any:
    """The first value that is not null under any of these names, or None."""
    for name in names:
        value = lookup(fields, name)
        if value is not MISSING and value is not None:
            return value
    return None


def split_of(name: str) -> str | None:
    """The part that a file, folder or sheet is named after: "train", "validation" or "test"."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    # The last word decides, so that "training_data_test" is a test part.
    return next((split for word in reversed(words) for split in _SPLITS if word in _SPLITS[split]), None)


def listed(names: Iterable[str], most: int = 12) -> str:
    shown = [repr(name[:60]) for name in names]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more
