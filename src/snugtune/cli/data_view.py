"""`snugtune data` on a terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from snugtune.cli.text import finding_text, plain
from snugtune.spec.data_report import DataReport, LengthBin, ShownExample

_BAR_WIDTH = 40


def show_data_report(console: Console, report: DataReport) -> None:
    console.print(_summary(report))
    if report.histogram:
        console.print()
        console.print(_histogram(report.histogram, "█" if _can_print(console, "█") else "#"))
    if report.findings:
        console.print()
    for finding in report.findings:
        console.print(_printable(console, finding_text(finding)))
    marks = ("⟦", "⟧") if _can_print(console, "⟦⟧") else ("[[", "]]")
    for number, example in enumerate(report.shown, start=1):
        heading = Text.assemble((f"\nExample {number}", "bold"))
        if number == 1:
            heading.append(f"  (the trained part is between {marks[0]} and {marks[1]})", style="dim")
        console.print(heading)
        # Left to the terminal to wrap, so that every line break on the screen is one in the data.
        console.print(_printable(console, _marked(example, marks)), soft_wrap=True)


def _summary(report: DataReport) -> Table:
    examples = f"{report.examples:,}"
    if report.held_out_is_split:
        examples += f" ({report.examples - report.held_out:,} to train on, {report.held_out:,} held out)"
    elif report.held_out:
        examples += f", and {report.held_out:,} held out in a file of their own"
    limit = f"{report.max_length:,} tokens"
    if report.max_target_length is not None:
        limit += f" for the source, {report.max_target_length:,} for the target"
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_row("Shape", plain(report.shape))
    if report.objective != "sft":
        table.add_row("Objective", report.objective.upper())
    table.add_row("Examples", examples)
    table.add_row("Tokens", f"{report.tokens:,}, of which {report.trained_tokens:,} are trained")
    table.add_row("Limit", limit)
    table.add_row("Truncated", f"{report.truncated:,}")
    table.add_row("Dropped", f"{report.dropped:,}")
    return table


def _histogram(bins: tuple[LengthBin, ...], block: str) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("Tokens", justify="right", no_wrap=True)
    table.add_column("Examples", justify="right", no_wrap=True)
    table.add_column(no_wrap=True, overflow="crop")
    tallest = max(each.examples for each in bins)
    for each in bins:
        lengths = f"{each.shortest:,}" + (f"-{each.longest:,}" if each.longest > each.shortest else "")
        # Rounded up, so that a single outlier still shows.
        bar = block * -(-each.examples * _BAR_WIDTH // tallest)
        table.add_row(lengths, f"{each.examples:,}", Text(bar, style="cyan"))
    return table


def _marked(example: ShownExample, marks: tuple[str, str]) -> Text:
    # A report read back from JSON has no segments.
    parts = [(each.text, each.trained, each.is_rejected) for each in example.segments]
    whole = [
        (example.context, False, False),
        (example.trained, True, False),
        (example.rejected or "", True, True),
    ]
    text = Text()
    for part, trained, is_rejected in parts or [each for each in whole if each[0]]:
        if trained:
            text.append("\nrejected: " * is_rejected + marks[0], "bold")
            text.append_text(plain(part, "bold red" if is_rejected else "bold green")).append(
                marks[1], "bold"
            )
        else:
            text.append_text(plain(part))
    return text


def _can_print(console: Console, text: str) -> bool:
    return text.encode(console.encoding, "ignore").decode(console.encoding) == text


def _printable(console: Console, text: Text) -> Text:
    """The text with `?` for what the output's code page lacks, as when Windows redirects it to a file."""
    text.plain = text.plain.encode(console.encoding, "replace").decode(console.encoding)
    return text
