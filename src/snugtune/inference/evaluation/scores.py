"""Generated answers against the file's own text."""

import logging
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

_SQL_START = re.compile(r"\s*\(*\s*(select|with|insert|update|delete|create)\b", re.IGNORECASE)
_SQL_SHARE, _LONGEST_SQL = 0.8, 20_000
# Scripts that are written without spaces count a character as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def answer_scores(answers: Sequence[str], expected: Sequence[str]) -> dict[str, float]:
    """By the names of `Scores`. Space at the ends of a text never counts."""
    import sacrebleu

    answers, expected = [each.strip() for each in answers], [each.strip() for each in expected]
    pairs, whole = list(zip(answers, expected, strict=True)), "".join(expected)
    is_unspaced = len(re.findall(f"[{_UNSPACED}]", whole)) > 0.3 * len(whole)
    bleu = sacrebleu.BLEU(tokenize="char" if is_unspaced else "13a", force=True)
    scores = {
        "exact_match": fmean(exact_match_of_each(answers, expected)),
        "rouge_l": fmean(rouge_l(*pair) for pair in pairs),
        "bleu": _corpus_score(bleu, pairs),
        "chrf": _corpus_score(sacrebleu.CHRF(), pairs),
    }
    if fmean(bool(_SQL_START.match(each)) for each in expected) < _SQL_SHARE:
        return scores
    queries = [(normal_sql(answer), normal_sql(right)) for answer, right in pairs]
    if fmean(right is not None for _, right in queries) < _SQL_SHARE / 2:
        return scores
    matches = (
        answer == right or (query is not None and query == wanted)
        for (answer, right), (query, wanted) in zip(pairs, queries, strict=True)
    )
    return scores | {
        "sql_parses": fmean(query is not None for query, _ in queries),
        "sql_match": fmean(matches),
    }


def _corpus_score(metric: Any, pairs: list[tuple[str, str]]) -> float:
    """`corpus_score` in its two steps, a pair at a time: given all at once, it keeps every n-gram of them all."""
    counts = [metric._extract_corpus_statistics([answer], [[right]])[0] for answer, right in pairs]
    return metric._aggregate_and_compute(counts).score


def exact_match_of_each(answers: Sequence[str], expected: Sequence[str]) -> list[bool]:
    return [answer.strip() == right.strip() for answer, right in zip(answers, expected, strict=True)]


def chrf_of_each(answers: Sequence[str], expected: Sequence[str]) -> list[float]:
    import sacrebleu

    chrf = sacrebleu.CHRF()
    return [
        chrf.sentence_score(answer, [right]).score for answer, right in zip(answers, expected, strict=True)
    ]


def rouge_l(answer: str, expected: str) -> float:
    """The F-measure of the longest common subsequence of words, in lower case and with no stemming.

    The rouge-score package would do, but it drops every letter outside ASCII.
    """
    ours, theirs = _WORD.findall(answer.casefold()), _WORD.findall(expected.casefold())
    if not ours or not theirs:
        return float(answer == expected)
    places: dict[str, int] = {}
    for place, word in enumerate(theirs):
        places[word] = places.get(word, 0) | 1 << place
    # A row of the usual table as the bits of one number, with a zero wherever the length steps up.
    row = full = (1 << len(theirs)) - 1
    for word in ours:
        hits = row & places.get(word, 0)
        row = ((row + hits) | (row - hits)) & full
    return 2 * (len(theirs) - row.bit_count()) / (len(ours) + len(theirs))


def normal_sql(text: str) -> str | None:
    """With spacing, comments and the case of keywords and bare names made uniform. None if it does not parse."""
    import sqlglot

    if not _SQL_START.match(text) or len(text) > _LONGEST_SQL:
        return None
    logger = logging.getLogger("sqlglot")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        # SQLite's dialect takes every common way of quoting a name.
        trees = [tree for tree in sqlglot.parse(text, read="sqlite") if tree is not None]
        for tree in trees:
            is_empty = isinstance(tree, sqlglot.exp.Select) and not tree.expressions
            if is_empty or isinstance(tree, sqlglot.exp.Command):
                return None
        return "; ".join(tree.sql(normalize=True, comments=False) for tree in trees)
    except Exception:  # A model's nonsense reaches the parser's own faults too, and its recursion limit.
        return None
    finally:
        logger.disabled = was_disabled
