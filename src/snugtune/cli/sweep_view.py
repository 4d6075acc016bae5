"""A sweep's result on a terminal."""

from rich.console import Console
from rich.table import Table

from snugtune.cli.run_view import show_result
from snugtune.cli.text import plain
from snugtune.spec.sweep import SweepResult, settings_text


def show_sweep(console: Console, result: SweepResult) -> None:
    show_result(console, result.run)
    table = Table("Settings", "Steps", "Loss", "Outcome", box=None)
    for trial in result.trials:
        figures = ("", "") if trial.loss is None else (f"{trial.steps:,}", f"{trial.loss:.4f}")
        table.add_row(plain(settings_text(trial.settings)), *figures, plain(trial.outcome))
    console.print()
    console.print(table, soft_wrap=False)
    console.print(plain(result.verdict_text, "bold"))
    console.print(plain(f"All the trials are compared in {result.report}."))
