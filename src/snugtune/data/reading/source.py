"""Open a user's data as a stream of records."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Literal

from snugtune.data.reading import names
from snugtune.data.reading.container import Container, Fields
from snugtune.data.reading.detect import Sample, are_equal, detect
from snugtune.data.reading.formats import open_file
from snugtune.data.reading.limits import BadRow
from snugtune.data.reading.locate import locate
from snugtune.data.reading.tally import Tally
from snugtune.data.reading.template import Template
from snugtune.data.records import Record
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding

_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 4_000_000


@dataclass(frozen=True)
class _Options:
    prompt: Template | None
    response: Template | None
    skip_bad_rows: bool
    encoding: str | None
    objective: str


class Source:
    """Data whose shape is known. `skipped` and `findings` are those of the last finished pass."""

    def __init__(
        self,
        containers: list[Container],
        options: _Options,
        open_held_out: Callable[[], list[Container]] = list,
    ) -> None:
        self._containers, self._options, self._open_held_out = containers, options, open_held_out
        self._twins: list[list[str]] = []
        sample = Sample(containers[0], self._sample_rows())
        self._shape = detect(sample, options.prompt, options.response, options.objective)
        self._twins = sample.twins
        self._note_unused(sample)
        self.shape: str = self._shape.description
        self.prompt_form, self.sides = self._shape.prompt_form, self._shape.sides
        self.has_pairs, self.has_labels = self._shape.has_pairs, self._shape.label is not None
        self.skipped: int = 0
        self.findings: list[Finding] = self._container_findings()

    @cached_property
    def held_out(self) -> "Source | None":
        """The validation part. It is opened on first use, so a run that evaluates nothing never reads it."""
        containers = self._open_held_out()
        return Source(containers, self._options) if containers else None

    def records(self) -> Iterator[Record]:
        """A new pass over the data, in file order."""
        tally = Tally(self._containers[0], self._options.skip_bad_rows)
        is_empty = True
        for record in self._shape.records(self._rows(tally), tally):
            is_empty = False
            yield record
        self.skipped = tally.counts["skipped-rows"]
        self.findings = self._container_findings() + tally.findings()
        if is_empty:
            raise self._nothing_usable(tally)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the files' contents and the options, and not with their dates."""
        options = self._options
        pieces = [template and template.pieces for template in (options.prompt, options.response)]
        digest = hashlib.sha256(ascii((self.shape, pieces, options.skip_bad_rows, options.encoding)).encode())
        for container in self._containers:
            digest.update(ascii((type(container).__name__, container.version())).encode())
            for path in container.paths:
                try:
                    with path.open("rb") as stream:
                        digest.update(hashlib.file_digest(stream, "sha256").digest())
                except OSError as error:
                    raise InputError(f"{path} can no longer be read: {error}", "Check the file.") from error
        return digest.hexdigest()

    def _rows(self, tally: Tally) -> Iterator[Fields]:
        for container in self._containers:
            for line, row in container.rows():
                tally.container, tally.line = container, line
                if isinstance(row, BadRow):
                    tally.broken(row)
                elif _is_blank(row):
                    tally.count("null-rows")
                elif self._twins and (
                    unlike := next((each for each in self._twins if not are_equal(row, each)), None)
                ):
                    message = f"{tally.place}: {names.listed(unlike)} differ, though they are equal in the first rows."
                    raise InputError(message, "Say which to train on, with --prompt and --response.")
                else:
                    yield row

    def _sample_rows(self) -> list[Fields]:
        # Broken rows wait for a full pass, so that the first of them is the one reported.
        tally = Tally(self._containers[0], skip_bad_rows=True)
        rows, size = [], 0
        for row in islice(self._rows(tally), _SAMPLE_ROWS):
            rows.append(row)
            size += sum(len(value) for value in row.values() if isinstance(value, str))
            if size > _SAMPLE_CHARACTERS:
                break
        if not rows:
            raise self._nothing_usable(tally)
        return rows

    def _nothing_usable(self, tally: Tally) -> InputError:
        name, reasons = self._containers[0].name, " ".join(finding.message for finding in tally.findings())
        if not reasons:
            return InputError(f"{name} has no rows of data.", "Check that it was exported whole.")
        return InputError(
            f"{name} has no usable row. {reasons.replace(' that were skipped', '')}",
            "Mend the rows, or check the file and the flags. --skip-bad-rows would leave nothing to train on.",
        )

    def _note_unused(self, sample: Sample) -> None:
        options = self._options
        if self._shape.used is None or options.prompt or options.response or options.objective == "grpo":
            return
        used = set(map(names.fold, self._shape.used))
        if unused := [column for column in sample.columns if names.fold(column) not in used]:
            fix = "To use them, name them in --prompt or --response."
            sample.container.note("unused-columns", f"columns not trained on: {names.listed(unused)}.", fix)

    def _container_findings(self) -> list[Finding]:
        return [finding for container in self._containers for finding in container.findings]


def _is_blank(row: Fields) -> bool:
    """A spreadsheet's empty row is still that after it has been exported as nulls."""
    for value in row.values():
        if value is not None and value == value:
            return False
    return len(row) > 1


def open_source(
    data: str,
    *,
    prompt: str | None = None,
    response: str | None = None,
    skip_bad_rows: bool = False,
    encoding: str | None = None,
    objective: str = "auto",
    part: Literal["train", "held_out"] = "train",
) -> Source:
    """Open a file, a folder or a hub data set, and detect its shape unless templates give it.

    With `part="held_out"`, divided data yields its validation part, or else its test part.
    """
    options = _Options(
        None if prompt is None else Template.parse(prompt, "--prompt"),
        None if response is None else Template.parse(response, "--response"),
        skip_bad_rows,
        encoding,
        objective,
    )
    for flag, template, column in (
        ("prompt", options.prompt, "question"),
        ("response", options.response, "answer"),
    ):
        if template and not template.fields:
            raise InputError(
                f"--{flag} {template.text!r} names no field, so every {flag} would be the same.",
                f'Put a column\'s name in braces, as in: --{flag} "{{{column}}}"',
            )
    templates = filter(None, (options.prompt, options.response))
    wanted = [field.steps[0] for template in templates for field in template.fields]
    parts = locate(data, lambda path: open_file(path, wanted, encoding))
    if part == "held_out":
        containers = parts.open("validation") or parts.open("test")
        if not containers and parts.is_divided:
            raise InputError(f"{data} has no validation or test part.", "Give the file to evaluate on.")
        return Source(containers or parts.open("train"), options)
    containers = parts.open("train")
    if not containers:
        raise InputError(
            f"{data} has a validation or test part, but no train part.", "Give the file to read."
        )
    if parts.ignored:
        containers[0].note(
            "other-files", f"files beside it that are not read: {names.listed(parts.ignored)}."
        )
    return Source(containers, options, lambda: parts.open("validation"))
