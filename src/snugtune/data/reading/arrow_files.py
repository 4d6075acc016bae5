"""Parquet files, and the Arrow files that `Dataset.save_to_disk` writes."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from snugtune.data.reading.container import Container, Fields, Rows
from snugtune.data.reading.json_values import without_nulls
from snugtune.spec.errors import InputError, import_extra

_BATCH_ROWS = 512


def from_arrow(row: Fields) -> Fields:
    return {column: without_nulls(value) for column, value in row.items()}


class ArrowFile(Container):
    unit = "row"

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), [path])

    def rows(self) -> Rows:
        number = 0
        try:
            with self.paths[0].open("rb") as stream:
                for batch in self._batches(stream):
                    for start in range(0, len(batch), _BATCH_ROWS):
                        for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                            number += 1
                            yield number, from_arrow(row)
        except InputError:
            raise
        except Exception as error:  # pyarrow reports damage under many types.
            message = f"{self.name} is damaged or cut short, and cannot be read: {error}"
            raise InputError(message, "Export or download it again.") from error

    def _batches(self, stream: IO[bytes]) -> Iterator[Any]:
        magic = stream.read(4)
        stream.seek(0)
        if magic == b"PAR1":
            parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {self.name}")
            file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            yield from file.iter_batches(_BATCH_ROWS, use_threads=False)
            return
        ipc = import_extra("pyarrow.ipc", "parquet", f"Reading {self.name}")
        if magic == b"ARRO":
            file = ipc.open_file(stream)
            yield from map(file.get_batch, range(file.num_record_batches))
        else:
            yield from ipc.open_stream(stream)
