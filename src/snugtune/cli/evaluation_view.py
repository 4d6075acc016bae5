"""An evaluation on a terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from snugtune.cli.text import plain
from snugtune.reports import scores
from snugtune.reports.record import Comparison
from snugtune.spec.results import Evaluation

_SHOWN_CHARACTERS = 300
VERDICT_STYLES = {"better": "bold green", "worse": "bold red"}


def show_evaluation(console: Console, result: Evaluation) -> None:
    for sample in result.samples:
        console.print()
        for label, text in sample:
            short = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
            console.print(Text(f"{label:>9}  ", "bold") + plain(" ".join(short.splitlines())))
    kind = "trained on" if result.scored_on == "trained" else "held out"
    found = Comparison.model_validate(result.model_dump())
    for table in scores.details(found):
        show_table(console, table)
    for part in *found.sources, found:
        rows = f"{part.name}: " * bool(part.name) + f"{part.examples:,} {kind}, {part.answered:,} answered"
        show_table(console, scores.Table((rows, "base", "tuned"), list(scores.score_rows(part))))
    console.print(plain(result.verdict_text, VERDICT_STYLES.get(result.verdict or "", "bold yellow")))
    if result.trained_examples and result.scored_on == "held-out":
        console.print(f"Left out, since the model was trained on them: {result.trained_examples:,}.")
    if result.predictions:
        console.print(plain(f"The answers are saved in {result.predictions}."))


def show_table(console: Console, content: scores.Table) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column(plain(content.heads[0]), overflow="fold")
    for head in content.heads[1:]:
        table.add_column(plain(head), justify="right")
    for row in content.rows:
        table.add_row(*map(plain, row))
    console.print()
    console.print(table)
