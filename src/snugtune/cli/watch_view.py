"""What `watch` and `report` print."""

from rich.console import Console
from rich.table import Table

from snugtune.cli.text import finding_text, plain
from snugtune.spec.readings import WatchResult
from snugtune.spec.results import Event, ReportResult
from snugtune.spec.text import setting_text
from snugtune.spec.units import format_duration, format_size


def show_event(console: Console, event: Event) -> None:
    if event.finding:
        console.print(finding_text(event.finding))


def show_watch_result(console: Console, result: WatchResult) -> None:
    # They were printed as they came, and the command's own output has buried them since.
    for finding in result.findings:
        console.print(finding_text(finding))
    ram = format_size(result.peak_ram_bytes) if result.peak_ram_bytes else "too brief to read"
    gpu = f", peak GPU memory {format_size(result.peak_gpu_bytes)}" if result.peak_gpu_bytes else ""
    console.print(
        f"Measured: {format_duration(result.seconds)}, peak RAM of all processes {ram}{gpu}, "
        f"exit code {result.exit_code}."
    )


def show_report_result(console: Console, runs: list[str], result: ReportResult) -> None:
    if result.differences:
        table = Table(box=None)
        for title in ("Setting", *runs):
            table.add_column(plain(title), overflow="fold")
        for key, values in result.differences.items():
            table.add_row(key, *(plain(setting_text(value)) for value in values))
        console.print(table, soft_wrap=False)
    console.print(plain(f"The report is {result.out}"))
