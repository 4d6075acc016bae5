"""The rewards that compare an answer with the data's own. Each gives 1 or 0."""

import re
from collections.abc import Sequence
from decimal import Decimal

from snugtune.data.records import Record
from snugtune.data.rewards.sql_process import Case, agreements
from snugtune.data.tokens import turns
from snugtune.spec.errors import InputError

# A minus sign counts unless it stands between two things, as in "3-4". Commas must group by three.
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-−]\$?)?(?:\d{1,3}(?:,\d{3}(?!\d))+(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
)
_ROWS_TRIED = 20


def expected_of(record: Record) -> str:
    last = turns.with_reasoning_apart(record.messages[-1])
    return turns.without_end_marker(last["content"], turns.END_MARKERS)


def last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text)
    return Decimal(re.sub("[,$]", "", found[-1]).replace("−", "-")) if found else None


class Exact:
    """The same words, whatever the spaces around and between them."""

    def check(self, records: Sequence[Record]) -> None:
        for record in (each for each in records if not expected_of(each).strip()):
            raise InputError(
                f"{record.file} line {record.line} has no answer for the reward to compare with.",
                'Name its column, as in --response "{solution}", or give --reward a function of your own.',
            )

    def score(self, record: Record, answer: str) -> bool:
        return answer.split() == expected_of(record).split()

    def scores(self, records: Sequence[Record], answers: Sequence[str]) -> list[bool]:
        return list(map(self.score, records, answers))


class Number(Exact):
    """The same last number."""

    def check(self, records: Sequence[Record]) -> None:
        super().check(records)
        for record in (each for each in records if last_number(expected_of(each)) is None):
            raise InputError(
                f"{record.file} line {record.line} has no number in its answer, which --reward number needs.",
                "Mend or remove the row, or use --reward exact.",
            )

    def score(self, record: Record, answer: str) -> bool:
        return last_number(answer) == last_number(expected_of(record))


class Sql(Exact):
    """The same rows from the same tables. Where the data's own query finds none, only the same text will do."""

    def check(self, records: Sequence[Record]) -> None:
        super().check(records)
        tried = records[:_ROWS_TRIED]
        if not any(agreements([_case(each, expected_of(each)) for each in tried])):
            raise InputError(
                f"--reward sql cannot run the answers in {tried[0].file}: "
                f"none of the first {len(tried)} finds a row in SQLite.",
                "Each row needs its tables, as CREATE TABLE statements in its prompt or in any column.",
            )

    def scores(self, records: Sequence[Record], answers: Sequence[str]) -> list[bool]:
        are_same = super().scores(records, answers)
        rest = zip(records, answers, are_same, strict=True)
        found = iter(agreements([_case(record, answer) for record, answer, is_same in rest if not is_same]))
        return [is_same or next(found) for is_same in are_same]


def _case(record: Record, query: str) -> Case:
    columns = (value for value in (record.row or {}).values() if isinstance(value, str))
    texts = [text for text in columns if text != record.messages[-1]["content"]]
    return Case((*texts, *(each["content"] for each in record.messages[:-1])), expected_of(record), query)


BUILT_IN = {"exact": Exact(), "number": Number(), "sql": Sql()}
