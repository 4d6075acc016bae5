"""Excel workbooks. A cell's text is what the sheet shows, apart from dates, which are ISO 8601."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snugtune.data.reading import names
from snugtune.data.reading.container import Container, Rows
from snugtune.data.reading.limits import BadRow
from snugtune.data.reading.tables import Grid, announce, find_header, named_rows
from snugtune.data.reading.text_file import FORMATS, refuse_bomb
from snugtune.spec.errors import InputError, import_extra


class Sheet(Container):
    unit = "row"

    def __init__(self, path: Path, wanted: Sequence[str], title: str | None = None) -> None:
        super().__init__(str(path), [path])
        self._path, self._wanted = path, wanted
        with _open_workbook(path) as book:
            shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            found = {sheet.title: find_header(_grid(sheet), wanted) for sheet in shown}
        headers = {name: header for name, header in found.items() if header}
        if not headers:
            raise InputError(f"{path} has no rows in any visible sheet.", "Export it again.")

        def promise(name: str) -> tuple[int, bool, bool, bool]:
            split, header = names.split_of(name), headers[name]
            return min(header.familiar, 2), split == "train", split is None, len(header.columns) > 1

        self._titles = list(headers)
        self._title = title or max(headers, key=promise)
        self._header = headers[self._title]
        others = [name for name in headers if name != self._title]
        if others and not title:
            message = f"the rows are those of the sheet {self._title!r}, not {names.listed(others)}."
            self.note("other-sheets", message, "To train on another sheet, save it as a file of its own.")
        if others:
            self.name = f"{path} [{self._title}]"
        announce(self, self._header)

    def rows(self) -> Rows:
        with _open_workbook(self._path) as book:
            yield from named_rows(self, _grid(book[self._title]), self._header, ragged=True)

    def part(self, split: str) -> Container | None:
        title = next((name for name in self._titles if names.split_of(name) == split), None)
        return Sheet(self._path, self._wanted, title) if title and title != self._title else None

    def version(self) -> str:
        return self._title


@contextmanager
def _open_workbook(path: Path) -> Iterator[Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            refuse_bomb(path, path.stat().st_size, sum(member.file_size for member in archive.infolist()))
            if not any(name.startswith("xl/") for name in archive.namelist()):
                raise InputError(f"{path} is a zip archive, not an xlsx workbook.", f"Unpack it. {FORMATS}")
        openpyxl = import_extra("openpyxl", "xlsx", f"Reading {path}")
        # Given a name, openpyxl would judge the file by its extension.
        with path.open("rb") as stream:
            with warnings.catch_warnings(action="ignore"):
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            try:
                yield book
            finally:
                book.close()
    except InputError:
        raise
    except Exception as error:  # Damage surfaces as any error of the zip, XML and workbook layers.
        message = f"{path} cannot be read as a workbook: {error}."
        raise InputError(message, "Open it in a spreadsheet program and save it again.") from error


def _grid(sheet: Any) -> Grid:
    # Some programs record a wrong size, and rows beyond it would be lost.
    sheet.reset_dimensions()
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if cells:
            yield number, [_shown(cell) for cell in cells]


def _shown(cell: Any) -> str | BadRow:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return BadRow(f"the cell {cell.coordinate} holds the error {value}")
    if isinstance(value, str):
        return re.sub(r"(_x000D_|\r)\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)


def _number(value: float, number_format: str) -> str:
    match = re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", number_format)
    if not match:
        # A spreadsheet shows 15 digits, which hides the noise in 0.1 + 0.2.
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    grouped, whole, decimals, percent = match.groups("")
    width = len(whole) + (len(decimals) + 1 if decimals else 0) + (value < 0)
    return f"{value * (100 if percent else 1):0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}"
