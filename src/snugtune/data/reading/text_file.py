"""From stored bytes to lines of text: compression, byte-order marks and encodings."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from snugtune.data.reading.code_pages import guess_code_page
from snugtune.data.reading.limits import MAX_EXPANSION, MAX_RECORD_CHARACTERS, TOO_LONG, BadRow, is_bomb
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding

FORMATS = "Give JSON Lines, JSON, CSV, TSV, Parquet, xlsx or plain text."
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz")
_HEAD_CHARACTERS = 2**18
_COMPRESSIONS: dict[bytes, Any] = {rb"\x1f\x8b": gzip, rb"BZh\d1AY": bz2, rb"\xfd7zXZ": lzma}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def format_suffix(path: Path) -> str:
    """The extension that names the format: ".csv" for "Rows.CSV.gz"."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSED_SUFFIXES else suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's contents, unpacked if its first bytes show that it is compressed."""
    try:
        with path.open("rb") as stored:
            magic = stored.read(8)
            stored.seek(0)
            module = next((module for mark, module in _COMPRESSIONS.items() if re.match(mark, magic)), None)
            with module.open(stored) if module else stored as stream:
                yield stream
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        message = f"{path} is compressed, but damaged or cut short: {error}."
        raise InputError(message, "Copy or download it again.") from error
    except OSError as error:
        message = f"{path} cannot be read: {error.strerror or error}."
        raise InputError(
            message, "Check its permissions, and that no other program has locked it."
        ) from error


def chunks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as stream:
        stored_bytes, expanded_bytes = path.stat().st_size, 0
        while chunk := stream.read(2**20):
            expanded_bytes += len(chunk)
            refuse_bomb(path, stored_bytes, expanded_bytes)
            yield chunk


def refuse_bomb(path: Path, stored_bytes: int, expanded_bytes: int) -> None:
    if is_bomb(stored_bytes, expanded_bytes):
        raise InputError(
            f"{path} expands to over {MAX_EXPANSION} times its size, which real data does not.",
            "If you trust the file, unpack it and give the data in it as a plain file.",
        )


class TextFile:
    """Bytes that its encoding cannot read become lone surrogates, so that they break only their own row."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.findings: list[Finding] = []
        self.encoding = self._detect_encoding()
        with self.open() as stream:
            self.head = stream.read(_HEAD_CHARACTERS).lstrip("\ufeff")
            self.head_is_whole = not stream.read(1)
        if self.head_is_whole and not self.head.strip():
            raise InputError(f"{path} is empty.", "Export or download it again.")

    @contextmanager
    def open(self, newline: str | None = None) -> Iterator[IO[str]]:
        errors = "surrogatepass" if self.encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        try:
            with (
                open_bytes(self.path) as stream,
                io.TextIOWrapper(stream, self.encoding, errors, newline) as text,
            ):
                yield text
        except UnicodeError as error:
            message = f"{self.path} starts as {self.encoding} text, but is damaged or cut short."
            raise InputError(message, "Save it again as UTF-8.") from error

    def lines(self, newline: str | None = None) -> Iterator[tuple[int, str | BadRow]]:
        """Numbered lines with their ends. One over the size limit is never held whole."""
        with self.open(newline) as stream:
            number = 0
            while line := stream.readline(MAX_RECORD_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_RECORD_CHARACTERS and line[-1] != "\n":
                    yield number, BadRow(TOO_LONG)
                    while line and line[-1] != "\n":
                        line = stream.readline(2**20)
                else:
                    # Joining files leaves their byte-order marks at the starts of lines.
                    yield number, line.lstrip("\ufeff")

    def _detect_encoding(self) -> str:
        with open_bytes(self.path) as stream:
            start = stream.read(8192)
        encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)
        encoding = encoding or _unmarked_utf16(start)
        controls = re.findall(
            r"[\x00-\x08\x0e-\x19\x1c-\x1f]", start.decode(encoding or "latin-1", "replace")
        )
        if start.startswith(b"%PDF") or len(controls) > max(2, len(start) // 25):
            raise InputError(f"{self.path} holds binary data, not text.", FORMATS)
        # The whole file is checked, since its first accent may come late, and a bomb must be found early.
        decoder = codecs.getincrementaldecoder("utf-8")()
        for chunk in chunks(self.path):
            if encoding is None:
                try:
                    decoder.decode(chunk)
                except UnicodeDecodeError:
                    encoding = self._code_page()
        return encoding or (self._code_page() if decoder.getstate()[0] else "utf-8-sig")

    def _code_page(self) -> str:
        words = bytearray()
        for chunk in chunks(self.path):
            if not chunk.isascii():
                words += b" ".join(word for word in chunk.split() if not word.isascii()) + b" "
            if len(words) > 20_000:
                break
        # The sample is cut between words, so as not to halve a two-byte character.
        sample = bytes(words[: words.find(b" ", 20_000) + 1] or words)[:200_000]
        as_utf8 = sample.decode("utf-8", "replace")
        damaged = as_utf8.count("\ufffd")
        if len(re.findall(r"[^\x00-\x7f]", as_utf8)) >= 2 * damaged:
            return "utf-8-sig"
        page = guess_code_page(sample)
        example = " ".join(sample.decode(page, "replace").split()[:3])[:60]
        message = f"{self.path} is not UTF-8, and was read in the code page {page}, which gives {example!r}."
        fix = 'If that looks wrong, save the file as UTF-8 (in Excel: "CSV UTF-8").'
        self.findings.append(Finding(code="code-page", severity="warning", message=message, fix=fix))
        return page


def _unmarked_utf16(start: bytes) -> str | None:
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(3, len(start) // 40) and min(even, odd) * 5 < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
