"""From a grid of cells to named rows: find the header among titles and notes, and tidy the cells."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from snugtune.data.reading import names
from snugtune.data.reading.container import Container, Rows
from snugtune.data.reading.languages import language
from snugtune.data.reading.limits import BadRow

Grid = Iterable[tuple[int, list[Any] | BadRow]]
_SAMPLE_ROWS = 60
_LOOKS_LIKE_DATA = re.compile(r".{60}|\n|\S+ \S+ \S.*[.?!]$|^[-+]?[\d.,]+$")


@dataclass(frozen=True)
class Header:
    columns: list[str]
    # The last line before the data, which is 0 where there is no header.
    line: int
    titles: int
    # How many of its names are usual ones or are asked for by a template.
    familiar: int
    # The share of the sampled rows that have as many cells as it has.
    agreement: float


def tidy(cell: Any) -> Any:
    """Drop the stray spaces that nobody sees in a spreadsheet, but keep indentation."""
    if not isinstance(cell, str):
        return cell
    cell = cell.rstrip(" \t\xa0")
    return cell if cell.startswith(("  ", "\t")) else cell.lstrip(" \xa0")


def _filled(cells: list[Any]) -> int:
    return sum(not isinstance(cell, str) or bool(cell.strip()) for cell in cells)


def find_header(grid: Grid, wanted: Sequence[str]) -> Header | None:
    good = ((line, cells) for line, cells in islice(grid, 5000) if isinstance(cells, list) and _filled(cells))
    sample = [(line, [str(cell).strip() for cell in cells]) for line, cells in islice(good, _SAMPLE_ROWS)]
    if not sample:
        return None
    asked = {names.fold(name) for name in wanted}

    def familiar(cells: list[str]) -> int:
        short = {names.fold(cell): cell for cell in cells if 0 < len(cell) < 80}
        return sum(
            key in asked or names.meaning(cell) in names.KNOWN or (len(key) > 2 and bool(language(cell)))
            for key, cell in short.items()
        )

    filled = [_filled(cells) for _, cells in sample]
    usual = max(Counter(filled).items(), key=lambda pair: (pair[1], pair[0]))[0]
    # An index column, as pandas writes it, has no name.
    widths = [
        count + (not cells[0] and (count > 1 or familiar(cells) > 0))
        for count, (_, cells) in zip(filled, sample, strict=True)
    ]
    index = _past_title(sample, next(index for index, width in enumerate(widths) if width >= usual))
    # Export details can be as wide as the table, so usual names a little further down outrank them.
    near = [familiar(cells) for _, cells in sample[: index + 8]]
    if max(near) >= 2:
        index = next(index for index, count in enumerate(near) if count >= 2)
    elif near[0] and not near[index] and len(sample[0][1]) == 1:
        index = 0
    line, cells = sample[index]
    agreement = sum(len(other) == len(cells) for _, other in sample[index:]) / len(sample[index:])
    by_position = bool(asked) and all(re.fullmatch(r"column\d+", name) for name in asked) and all(cells)
    numbered = cells == [str(number) for number in range(len(cells))]
    if not near[index] and not numbered and (by_position or any(map(_LOOKS_LIKE_DATA.search, cells))):
        return Header([""] * len(cells), 0, 0, 0, agreement)
    return Header(cells, line, index, near[index], agreement)


def _past_title(sample: list[tuple[int, list[str]]], first_full: int) -> int:
    """A title block ends at an empty row, even if one of its lines happens to be as wide as the table."""
    for index in range(1, min(first_full + 2, len(sample)) if first_full else 0):
        line, cells = sample[index - 1]
        if sample[index][0] > line + 1 + "".join(cells).count("\n"):
            return max(index, first_full)
    return first_full


def announce(container: Container, header: Header) -> None:
    if header.titles:
        message = (
            f"the column names are on {container.unit} {header.line}; what is above is taken as a title."
        )
        container.note("title-rows", message, line=header.line)
    if not header.line:
        message = "the first row does not look like column names, so it is read as data."
        container.note("no-header", message, "To name the columns, add a row above it.")


def named_rows(container: Container, grid: Grid, header: Header, *, ragged: bool) -> Rows:
    """In a sheet, rows are `ragged`. In text, a cell too many means that a separator was not quoted."""
    columns = _distinct(header.columns)
    unnamed = [
        column for column, name in zip(columns, header.columns, strict=True) if header.line and not name
    ]
    for line, cells in grid:
        if line <= header.line:
            continue
        if isinstance(cells, BadRow):
            yield line, cells
            continue
        cells = [tidy(cell) for cell in cells]
        if not any(not isinstance(cell, str) or cell.strip() for cell in cells):
            continue
        if cells == header.columns:
            container.note("repeated-header", "rows that repeat the column names are not read as data.")
        elif not ragged and len(cells) > len(columns) and _filled(cells[len(columns) :]):
            reason = (
                f"it has {len(cells)} cells for {len(columns)} columns; a separator in a text needs quotes"
            )
            yield line, BadRow(reason)
        else:
            cells += [""] * (len(columns) - len(cells))
            row = dict(zip(columns, cells, strict=False))
            for column in unnamed:
                if row.get(column) == "":
                    del row[column]
            yield line, row


def _distinct(header: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    columns = []
    for number, name in enumerate(header, 1):
        seen[name] += 1
        columns.append(
            f"column {number}" if not name else name if seen[name] == 1 else f"{name} ({seen[name]})"
        )
    return columns
