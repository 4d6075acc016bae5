"""Tell a file's format from its contents. The extension only settles what the contents leave open."""

from collections.abc import Sequence
from pathlib import Path

from snugtune.data.reading.arrow_files import ArrowFile
from snugtune.data.reading.container import Container
from snugtune.data.reading.delimited import Delimited
from snugtune.data.reading.json_files import looks_like_json, open_json
from snugtune.data.reading.plain_files import SOURCE_OF, TARGET_OF, AlignedFiles, Document
from snugtune.data.reading.rows import shown_name
from snugtune.data.reading.text_file import FORMATS, TextFile, format_suffix, open_bytes
from snugtune.data.reading.workbook import Sheet
from snugtune.spec.errors import InputError

JSON_SUFFIXES = {".jsonl", ".json", ".ndjson", ".jsonlines"}
TABLE_SUFFIXES = {".csv", ".tsv"}
BINARY_SUFFIXES = {".parquet", ".pq", ".arrow", ".feather", ".xlsx", ".xlsm"}
TEXT_SUFFIXES = {".txt", ".text", ".md", ".rst"}
DATA_SUFFIXES = JSON_SUFFIXES | TABLE_SUFFIXES | BINARY_SUFFIXES | TEXT_SUFFIXES | set(TARGET_OF)

_ARROW_MARKS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_REFUSED = {
    b"\xd0\xcf\x11\xe0": ("an old or password-protected Office file", "Save it as xlsx or CSV, unprotected."),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", "Unpack it first: zstd -d FILE"),
    b"version https://git-lfs": ("a Git LFS pointer, not the data", "Fetch the data: git lfs pull"),
}


def open_file(path: Path, wanted: Sequence[str], encoding: str | None) -> Container:
    """`wanted` holds the columns that templates ask for, which helps to find a table's header."""
    with open_bytes(path) as stream:
        magic = stream.read(32)
    for mark, (what, fix) in _REFUSED.items():
        if magic.startswith(mark):
            raise InputError(f"{path} is {what}.", fix)
    if magic.startswith((*_ARROW_MARKS, b"PK\x03\x04")):
        with path.open("rb") as stored:
            if stored.read(32) != magic:
                raise InputError(
                    f"{path} is a binary data file that was compressed again.", "Unpack it first."
                )
        return ArrowFile(path) if magic.startswith(_ARROW_MARKS) else Sheet(path, wanted)

    suffix = format_suffix(path)
    if suffix in TARGET_OF or suffix in SOURCE_OF:
        return AlignedFiles(path, encoding)
    file = TextFile(path, encoding)
    if looks_like_json(file):
        rows = open_json(file)
        if (shown := shown_name(rows.name)) != rows.name:
            rows.name, rows.unit = shown, "row"
        return rows
    if suffix not in TEXT_SUFFIXES and file.head.lstrip()[:14].lower().startswith(
        ("<!doctype html", "<html")
    ):
        raise InputError(f"{path} is a web page, as a failed download leaves.", "Download the raw file.")
    table = Delimited(file, wanted)
    header = table.header
    is_regular = len(header.columns) > 1 and header.agreement >= 0.8
    if suffix in TABLE_SUFFIXES or (header.familiar >= 2 and is_regular and suffix != ".md"):
        return table
    if suffix in JSON_SUFFIXES:
        return table if header.familiar and header.line == 1 else open_json(file)
    is_tabbed = table.separator == "\t" and not header.titles and "\n\t" not in file.head
    if is_regular and (is_tabbed or any(name != "text" for name in wanted)):
        return table
    if suffix in BINARY_SUFFIXES:
        raise InputError(f"{path} is not the kind of file that its extension says.", FORMATS)
    return Document(file)
