"""CSV and TSV, whatever their separator."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from snugtune.data.reading.container import Container, Rows
from snugtune.data.reading.limits import MAX_RECORD_CHARACTERS, TOO_LONG, BadRow
from snugtune.data.reading.tables import Grid, Header, announce, find_header, named_rows
from snugtune.data.reading.text_file import TextFile, format_suffix

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)


class Delimited(Container):
    def __init__(self, file: TextFile, wanted: Sequence[str]) -> None:
        super().__init__(str(file.path), [file.path], list(file.findings))
        self._file = file
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
        stated = _SEPARATOR_LINE.match(file.head)
        self._has_separator_line = bool(stated)
        usual = "\t,;|" if format_suffix(file.path) == ".tsv" else ",;\t|"
        head = list(enumerate(io.StringIO(file.head), 1))
        headers = {
            separator: find_header(self._grid(head, separator, padded=True), wanted) or Header([], 0, 0, 0, 0)
            for separator in (stated[1] if stated and stated[1] != '"' else usual)
        }

        def promise(separator: str) -> tuple[int, float, bool, float]:
            header = headers[separator]
            as_table = header.agreement * (len(header.columns) > 1)
            return header.familiar, as_table, bool(header.line), header.agreement

        self.separator = max(headers, key=promise)
        self.header = headers[self.separator]
        header_text = head[self.header.line - 1][1] if self.header.line else ""
        # Only where the header has spaces after its separators can a quote follow such a space.
        self._padded = self.separator != "\t" and f"{self.separator} " in header_text
        announce(self, self.header)

    def rows(self) -> Rows:
        grid = self._grid(self._file.lines(), self.separator, self._padded, len(self.header.columns))
        return named_rows(self, grid, self.header, ragged=False)

    def _grid(
        self, lines: Iterable[tuple[int, str | BadRow]], separator: str, padded: bool, width: int = 0
    ) -> Grid:
        feed = _Feed(lines)
        reader = csv.reader(feed, delimiter=separator, skipinitialspace=padded, strict=True)
        fenced = self._file.head.lstrip().startswith("```")
        while True:
            feed.start_row()
            cells: list[str] | BadRow
            try:
                cells = next(reader)
            except StopIteration:
                return
            except BadRow as error:
                cells = error
            except csv.Error:
                cells = BadRow("a quote is not closed, or is not doubled inside a quoted cell")
            number, first = feed.taken[0]
            if isinstance(first, str) and (isinstance(cells, BadRow) or 0 < width != len(cells)):
                cells = _second_look(feed, first, cells, separator, width)
            if isinstance(first, str) and (
                (number == 1 and self._has_separator_line) or (fenced and first.startswith("```"))
            ):
                continue
            if first != "\x1a":
                yield number, cells


def _second_look(
    feed: "_Feed", first: str, cells: list[str] | BadRow, separator: str, width: int
) -> list[str] | BadRow:
    """Read a row that does not fit again, allowing for the ways in which people misquote."""
    line = first.rstrip("\n")
    plain = line.split(separator)
    # Many TSV files have no quoting, so their quotes are text.
    other = plain if separator == "\t" else _spaced_cells(line, separator)
    if other and width in (0, len(other)) and feed.return_all_but_first():
        return other
    # An open quote must not take the rows after it along.
    if isinstance(cells, BadRow) and not feed.return_all_but_first():
        return BadRow(f"{cells}, and it runs on to line {feed.taken[-1][0]}")
    return cells


def _spaced_cells(line: str, separator: str) -> list[str] | None:
    """The cells of a line that has spaces outside its quotes."""
    mark = re.escape(separator)
    cell = re.compile(rf' *+"((?:[^"]|"")*+)" *+{mark}|([^"{mark}]*+){mark}')
    cells, at, line = [], 0, line + separator
    while match := cell.match(line, at):
        cells.append(match[2] if match[1] is None else match[1].replace('""', '"'))
        at = match.end()
    return cells if at == len(line) else None


class _Feed:
    """Lines for the CSV reader, which remembers those of the current row so that they can be read again."""

    def __init__(self, lines: Iterable[tuple[int, str | BadRow]]) -> None:
        self.taken: list[tuple[int, str | BadRow]] = []
        self._lines = iter(lines)
        self._returned: deque[tuple[int, str | BadRow]] = deque()
        self._size = self._returns = 0

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        numbered = self._returned.popleft() if self._returned else next(self._lines)
        self.taken.append(numbered)
        line = numbered[1]
        if isinstance(line, BadRow):
            raise line
        self._size += len(line)
        if self._size > MAX_RECORD_CHARACTERS:
            raise BadRow(f"a quote is not closed, or {TOO_LONG}")
        return line

    def start_row(self) -> None:
        self.taken, self._size = [], 0

    def return_all_but_first(self) -> bool:
        """Refused after many returns, which would take quadratic time in a file full of open quotes."""
        if len(self.taken) > 1 and self._returns > 100_000 + 10 * self.taken[0][0]:
            return False
        self._returns += len(self.taken) - 1
        self._returned.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]
        return True
