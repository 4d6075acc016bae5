"""Open a user's data as a stream of records."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from snugtune.data.records import Record
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding


class Source:
    def __init__(self, path: Path, prompt: str | None, response: str | None, skip_bad_rows: bool) -> None:
        self.shape = "JSON Lines"
        self.skipped = 0
        self.findings: list[Finding] = []
        self.held_out: Source | None = None
        self._path, self._prompt, self._response, self._skip = path, prompt, response, skip_bad_rows

    def records(self) -> Iterator[Record]:
        skipped = 0
        with self._path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if not line.strip():
                    continue
                try:
                    record = self._record(json.loads(line), number)
                except (ValueError, KeyError) as error:
                    if not self._skip:
                        raise InputError(
                            f"{self._path}, line {number}: {error!r}", "Mend it, or pass --skip-bad-rows."
                        ) from error
                    skipped += 1
                else:
                    yield record
        self.skipped = skipped

    def fingerprint(self) -> str:
        options = repr((self._prompt, self._response, self._skip)).encode()
        return hashlib.sha256(self._path.read_bytes() + options).hexdigest()

    def _record(self, row: dict[str, Any], line: int) -> Record:
        file = str(self._path)
        if self._prompt and self._response:
            prompt, answer = (
                re.sub(r"\{(\w+)\}", lambda match: str(row[match[1]]), template)
                for template in (self._prompt, self._response)
            )
        elif "messages" in row:
            return Record(file, line, tuple(row["messages"]), tuple(row.get("tools", ())))
        elif "text" in row:
            return Record(file, line, text=row["text"])
        elif "question" in row:
            prompt = "\n\n".join(filter(None, (row["question"], row.get("context"))))
            answer = row["answer"]
        else:
            prompt, answer = row["prompt"], row["completion"]
        turns = ({"role": "user", "content": prompt}, {"role": "assistant", "content": answer})
        return Record(file, line, turns)


def open_source(
    data: str,
    *,
    prompt: str | None = None,
    response: str | None = None,
    skip_bad_rows: bool = False,
    part: Literal["train", "held_out"] = "train",
) -> Source:
    if not Path(data).is_file():
        raise InputError(f"There is no file {data}.", "Check the path.")
    return Source(Path(data), prompt, response, skip_bad_rows)
